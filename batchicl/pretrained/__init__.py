"""Loading and saving a model that has an LM. The files' format is in `batchicl.saved`."""
