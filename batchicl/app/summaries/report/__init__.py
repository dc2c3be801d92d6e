"""A `Summary` as text, as a page and as a sheet."""
