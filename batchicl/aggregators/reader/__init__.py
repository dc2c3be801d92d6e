"""The reader: latents become views of the classes, and a prefix-LM transformer weighs the views."""
