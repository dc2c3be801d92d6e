"""The cached route: each prefix in the model's own kind of cache, followed by right-padded queries.

It asks no more of a model than `generate` does, so it serves ALiBi, local attention and some recurrent layers.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache

from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes.hooks import HookedForward
from batchicl.wrappers.routes.plain import PlainRoute
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.routes.route import Batches, batches_by_budget
from batchicl.wrappers.text.rows import TokenRow
from batchicl.wrappers.text.tokenizer import Tokens


class CachedRoute(PlainRoute):
    """Runs right-padded queries after a copy of their prefix's KV cache."""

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
        groups = defaultdict(list)
        for index, row in enumerate(rows):
            groups[row.prefix].append(index)
        for prefix, indices in groups.items():
            for batch in batches_by_budget(indices, lambda i: _cost(rows[i], plan), self.backbone.batch_tokens):
                yield batch, self.run_batch([rows[index] for index in batch], plan, prefix)

    def cache_for(self, prefix: Tokens, rows: int) -> Any:
        if not prefix:
            return None
        cache = copy.deepcopy(self._caches[prefix])  # a cache grows with every pass that uses it
        cache.reorder_cache(torch.zeros(rows, dtype=torch.long))  # type: ignore[arg-type]
        return cache


def _cost(row: TokenRow, plan: Plan) -> int:
    """A row's cost in tokens. A cached token is only copied, so it counts as an eighth."""
    return plan.length(row) - len(row.prefix) * 7 // 8
