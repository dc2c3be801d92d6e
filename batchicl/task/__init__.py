"""A task: the checked examples, labels and wording."""
