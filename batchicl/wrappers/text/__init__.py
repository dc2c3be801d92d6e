"""Between text and tokens: prompts and labels."""
