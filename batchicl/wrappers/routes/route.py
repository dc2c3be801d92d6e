"""What a route is, and the two that need nothing of a model but its own forward pass."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from transformers import DynamicCache

from batchicl.protocol import Output
from batchicl.utils.tensors import to_device
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes.hooks import HookedForward
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.text.rows import TokenRow
from batchicl.wrappers.text.tokenizer import Tokens

# The cached route only copies a cached token, so it counts this many of them as running one. It is a rough choice.
COPIED_TOKENS_PER_TOKEN = 8

Batches = Iterator[tuple[list[int], Output]]
"""A run yields each batch's row indices and its output."""


class Route(Protocol):
    """A route is a way to run rows. Every route gives the plain route's results."""

    name: str

    def encode(self, rows: Sequence[TokenRow]) -> None:
        """Cache the rows' heads and blocks."""

    def reusing(self, rows: Sequence[TokenRow]) -> "Route":
        """Return a new route that starts with this one's caches for these rows, and no others."""

    def run(self, rows: Sequence[TokenRow], plan: Plan) -> Batches:
        """Carry out the plan for every row, in batches that may come in any order."""


def batches_by_budget(indices: Sequence[int], cost: Callable[[int], int], budget: int) -> Iterator[list[int]]:
    """Batch rows that will be padded, longest first, so that padding is small and a lack of memory shows at once."""
    order = sorted(indices, key=cost, reverse=True)
    start = 0
    while start < len(order):
        size = max(1, budget // max(1, cost(order[start])))
        yield order[start : start + size]
        start += size


def batches_in_order(indices: Sequence[int], cost: Callable[[int], int], budget: int) -> Iterator[list[int]]:
    """Batch rows that will be packed, in order and about equally, because a small last batch would run slowly."""
    remaining = sum(map(cost, indices))  # this counts the present batch too
    batch: list[int] = []
    used = 0
    for index in indices:
        if batch and (used + cost(index) > budget or used >= _equal_share(remaining, budget)):
            yield batch
            remaining -= used
            batch = []
            used = 0
        batch.append(index)
        used += cost(index)
    if batch:
        yield batch


def _equal_share(total: int, budget: int) -> float:
    """Return the cost of each batch, if the total is shared equally among the fewest batches within the budget."""
    return total / math.ceil(total / budget)


def group_by_prefix(rows: Sequence[TokenRow]) -> dict[Tokens, list[int]]:
    """Return the indices of the rows that have each prefix."""
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        groups[row.prefix].append(index)
    return groups


def padded(tokens: Tokens, width: int) -> Tokens:
    """Pad tokens on the right by repeating the last. A mask hides the padding, so any token will do."""
    return tokens + tokens[-1:] * (width - len(tokens))


class PlainRoute:
    """This route runs whole right-padded prompts without a cache. The other routes are checked against it."""

    name = "plain"

    def __init__(self, backbone: Backbone, min_width: int = 0) -> None:
        self.backbone = backbone
        self.min_width = min_width

    def encode(self, rows: Sequence[TokenRow]) -> None:
        """Do nothing, since this route has no cache."""

    def reusing(self, rows: Sequence[TokenRow]) -> "PlainRoute":
        return self

    def run(self, rows: Sequence[TokenRow], plan: Plan) -> Batches:
        for batch in batches_by_budget(range(len(rows)), lambda i: plan.length(rows[i]), self.backbone.batch_tokens):
            yield batch, self.run_batch([rows[index] for index in batch], plan)

    def run_batch(self, rows: Sequence[TokenRow], plan: Plan, cached: Tokens = ()) -> Output:
        """Run one batch, with a pass for each unbranched path through the label trie."""
        if plan.labels is None:
            return self._forward(rows, plan, cached)
        chains = plan.labels.chains
        outputs = [self._forward(rows, replace(plan, labels=chain), cached) for chain, _ in chains]
        scores = torch.cat([output.scores for output in outputs], 1)
        columns = torch.tensor([index for _, indices in chains for index in indices]).argsort()
        return replace(outputs[0], scores=scores[:, columns])

    def cache_for(self, prefix: Tokens, rows: int) -> Any:
        """Return the cache with which a batch of this many rows starts. The plain route has none."""
        return None

    def _forward(self, rows: Sequence[TokenRow], plan: Plan, cached: Tokens) -> Output:
        prompts = [(row.prefix + row.tokens)[len(cached) :] for row in rows]
        batch_rows = [prompt + plan.label_tokens for prompt in prompts]
        width = max(self.min_width, *map(len, batch_rows))
        input_ids = torch.tensor([padded(ids, width) for ids in batch_rows])
        lengths = torch.tensor([len(cached) + len(ids) for ids in batch_rows])
        is_real = torch.arange(len(cached) + width) < lengths[:, None]
        mask = to_device(is_real.long(), self.backbone.device)
        ends = [index * width + len(prompt) for index, prompt in enumerate(prompts)]
        forward = HookedForward(self.backbone, plan, input_ids, ends, rows)
        return forward.run(attention_mask=mask, cache=self.cache_for(cached, len(rows)))


class CachedRoute(PlainRoute):
    """This route runs right-padded queries after a copy of their prefix's KV cache."""

    name = "cached"

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        self._caches: dict[Tokens, DynamicCache] = {}

    def encode(self, rows: Sequence[TokenRow]) -> None:
        if torch.is_grad_enabled():
            return
        for row in rows:
            if row.prefix and row.prefix not in self._caches:
                cache = DynamicCache(config=self.backbone.base.config)
                input_ids = torch.tensor([row.prefix], device=self.backbone.device)
                forward = HookedForward(self.backbone, Plan(), input_ids, [len(row.prefix)])
                forward.run(attention_mask=torch.ones_like(input_ids), cache=cache)
                self._caches[row.prefix] = cache

    def reusing(self, rows: Sequence[TokenRow]) -> "CachedRoute":
        route = CachedRoute(self.backbone)
        route._caches = {row.prefix: self._caches[row.prefix] for row in rows if row.prefix in self._caches}
        return route

    def run(self, rows: Sequence[TokenRow], plan: Plan) -> Batches:
        if torch.is_grad_enabled():  # these caches are updated in place, which autograd cannot follow
            yield from super().run(rows, plan)
            return
        self.encode(rows)
        for prefix, indices in group_by_prefix(rows).items():
            for batch in batches_by_budget(indices, lambda i: _cost(rows[i], plan), self.backbone.batch_tokens):
                yield batch, self.run_batch([rows[index] for index in batch], plan, prefix)

    def cache_for(self, prefix: Tokens, rows: int) -> Any:
        if not prefix:
            return None
        cache = copy.deepcopy(self._caches[prefix])  # a cache grows with every pass that uses it
        cache.reorder_cache(torch.zeros(rows, dtype=torch.long))  # type: ignore[arg-type]
        return cache


def _cost(row: TokenRow, plan: Plan) -> int:
    """Return a row's cost in tokens on the cached route, where its prefix is only copied."""
    new_tokens = plan.length(row) - len(row.prefix)
    return new_tokens + math.ceil(len(row.prefix) / COPIED_TOKENS_PER_TOKEN)
