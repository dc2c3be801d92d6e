"""From files of checks to the `Checks` of a summary."""
