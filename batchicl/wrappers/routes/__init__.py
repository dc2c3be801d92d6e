"""Ways to run tokens through the LM, which all give the plain route's results."""
