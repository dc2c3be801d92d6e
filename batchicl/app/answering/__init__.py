"""Answering whole files: the columns that are added, jobs that resume, and batches for Ray Data and `datasets`."""
