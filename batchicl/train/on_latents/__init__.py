"""Training of the reader and the tagger on the cached latents of a frozen LM."""
