"""The format of a saved model, and reading and writing its files in a folder or on the Hub. It needs no torch."""
