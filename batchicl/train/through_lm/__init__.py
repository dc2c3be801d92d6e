"""Training by backpropagation through the LM."""
