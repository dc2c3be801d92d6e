"""The saved format, which docs/saving.md describes."""
