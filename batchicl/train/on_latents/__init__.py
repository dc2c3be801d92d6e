"""Training the reader on cached latents of a frozen LM."""
