"""The only code that touches the language model and its tokenizer."""
