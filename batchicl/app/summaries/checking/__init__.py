"""The reading of files of checks, which gives the `Checks` of a summary."""
