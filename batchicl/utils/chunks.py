"""The one rule by which queries are cut into chunks, which bounds memory. Routes then batch a chunk's tokens."""

# The results of this many prompts are in memory at once. It is a rough choice, not tuned.
PROMPTS_PER_CHUNK = 512


def chunks(queries: int, prompts_per_query: int = 1) -> list[slice]:
    """Cut this many queries into slices of at most `PROMPTS_PER_CHUNK` prompts, with at least one query in each."""
    size = max(1, PROMPTS_PER_CHUNK // prompts_per_query)
    return [slice(start, start + size) for start in range(0, queries, size)]
