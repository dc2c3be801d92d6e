"""Between a live model and a saved one, in a folder or on the Hub."""
