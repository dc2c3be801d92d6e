"""Classifying a whole table, in a way that survives interruption and spreads over processes."""
