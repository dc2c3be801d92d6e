"""Scoring fitted models on labelled rows, and telling whether a new model beats an old one."""
