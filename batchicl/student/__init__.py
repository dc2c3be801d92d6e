"""A small model that imitates a fitted one, and the cascade of the two. None of it imports torch."""
