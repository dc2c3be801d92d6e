"""What every route does, and how rows are put into batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from batchicl.protocol import Output
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.text.rows import TokenRow

Batches = Iterator[tuple[list[int], Output]]
"""Yields each batch's row indices and its output."""


class Route(Protocol):
    """A way to run rows. Every route gives the plain route's results."""

    name: str

    def encode(self, rows: Sequence[TokenRow]) -> None:
        """Cache the rows' heads and blocks."""

    def reusing(self, rows: Sequence[TokenRow]) -> "Route":
        """A new route that starts with this one's caches for these rows, and no others."""

    def run(self, rows: Sequence[TokenRow], plan: Plan) -> Batches: ...


def batches_by_budget(indices: Sequence[int], cost: Callable[[int], int], budget: int) -> Iterator[list[int]]:
    """Batch rows that will be padded, longest first, so that padding is small and a lack of memory shows at once."""
    order, start = sorted(indices, key=cost, reverse=True), 0
    while start < len(order):
        size = max(1, budget // max(1, cost(order[start])))
        yield order[start : start + size]
        start += size


def batches_in_order(indices: Sequence[int], cost: Callable[[int], int], budget: int) -> Iterator[list[int]]:
    """Batch rows that will be packed, in order and about equally, because a small last batch would run slowly."""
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
