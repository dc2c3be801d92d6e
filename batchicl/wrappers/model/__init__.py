"""The LM itself: loading, blocks, precision and adapters."""
