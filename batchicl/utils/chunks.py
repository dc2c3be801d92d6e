"""The one rule by which queries are cut into chunks, which bounds memory. Routes then batch a chunk's tokens."""

PROMPTS_PER_CHUNK = 512


def chunks(queries: int, prompts_per_query: int = 1) -> list[slice]:
    size = max(1, PROMPTS_PER_CHUNK // prompts_per_query)
    return [slice(start, start + size) for start in range(0, queries, size)]
