"""The entry point of the `batchicl` command, the flags that commands share, and the commands that are no feature."""
