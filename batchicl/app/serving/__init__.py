"""The server behind `batchicl serve`."""
