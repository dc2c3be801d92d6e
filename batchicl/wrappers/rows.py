"""The unit of work that routes share: rows of tokens, and what to do with them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from batchicl.protocol import Output, Read, Write
from batchicl.wrappers.labels import LabelTrie
from batchicl.wrappers.tokenizer import Tokens


@dataclass
class Trail:
    """What a row left behind in earlier steps of decoding."""

    prompt: "Row | None" = None
    """Tokenised once, without the generated tokens."""
    length: int = 0
    spans: list[Any] = field(default_factory=list)
    latents: Tensor | None = None
    written: Tensor | None = None


@dataclass
class Row:
    """One prompt: `head`, then `block`, then `tokens`. Only the first two are shared between rows and cached."""

    head: Tokens
    block: Tokens
    tokens: Tokens
    query: int = 0
    """Which of a write's values belong to this row."""
    trail: Trail | None = None
    pooled: int = 1
    """How many of the prompt's final tokens are the query's own."""

    @property
    def prefix(self) -> Tokens:
        return self.head + self.block

    def __len__(self) -> int:
        return len(self.head) + len(self.block) + len(self.tokens)


@dataclass(frozen=True)
class Job:
    """What to read, write and score, for every row alike."""

    read: Read | None = None
    write: Write | None = None
    labels: LabelTrie | None = None
    next_token: bool = False
    generated: int = 0
    """How many of each row's final tokens were generated."""

    @property
    def scores(self) -> bool:
        return self.next_token or self.labels is not None

    @property
    def label_tokens(self) -> Tokens:
        return self.labels.tokens if self.labels else ()

    def length(self, row: Row) -> int:
        """The number of positions that the row reaches, with its longest label."""
        return len(row) + (self.labels.longest - 1 if self.labels else 0)


Batches = Iterator[tuple[list[int], Output]]
"""Row indices, each time with the results of those rows."""


class Route(Protocol):
    """A way to run rows. Every route gives the plain route's results."""

    name: str

    def encode(self, rows: Sequence[Row]) -> None:
        """Cache the rows' heads and blocks."""

    def reusing(self, rows: Sequence[Row]) -> "Route":
        """A new route that starts with this one's caches for these rows, and no others."""

    def run(self, rows: Sequence[Row], job: Job) -> Batches: ...


def batches_by_budget(indices: Sequence[int], cost: Callable[[int], int], budget: int) -> Iterator[list[int]]:
    """For padded rows. Longest first, so that padding is small and a lack of memory shows at once."""
    order, start = sorted(indices, key=cost, reverse=True), 0
    while start < len(order):
        size = max(1, budget // max(1, cost(order[start])))
        yield order[start : start + size]
        start += size


def batches_in_order(indices: Sequence[int], cost: Callable[[int], int], budget: int) -> Iterator[list[int]]:
    """For rows side by side. Batches are about equal, because a small last one would run slowly."""
    left = sum(map(cost, indices))
    batch: list[int] = []
    used = 0
    for index in indices:
        if batch and (used + cost(index) > budget or used >= left / -(-left // budget)):
            yield batch
            batch, used, left = [], 0, left - used
        batch.append(index)
        used += cost(index)
    if batch:
        yield batch
