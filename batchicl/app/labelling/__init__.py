"""Labelling a file: the choice of rows, the page, the file of labels, and the report on the model's quality."""
