"""The saved files, which docs/saving.md describes, as plain data and tensors."""
