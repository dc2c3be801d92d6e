"""The plain route: whole prompts, right-padded, with nothing cached. It serves every causal LM."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from batchicl.protocol import Output
from batchicl.utils.tensors import placed
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes.hooks import HookedForward
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.routes.route import Batches, batches_by_budget
from batchicl.wrappers.text.rows import TokenRow
from batchicl.wrappers.text.tokenizer import Tokens


class PlainRoute:
    """Runs whole right-padded prompts without a cache. The other routes are checked against it."""

    name = "plain"

    def __init__(self, backbone: Backbone, min_width: int = 0) -> None:
        self.backbone, self.min_width = backbone, min_width

    def encode(self, rows: Sequence[TokenRow]) -> None:
        """There is nothing to cache."""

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
        return None

    def _forward(self, rows: Sequence[TokenRow], plan: Plan, cached: Tokens) -> Output:
        prompts = [(row.prefix + row.tokens)[len(cached) :] for row in rows]
        batch_rows = [prompt + plan.label_tokens for prompt in prompts]
        width = max(self.min_width, *map(len, batch_rows))
        # The mask comes from the lengths, so any token will do as padding.
        input_ids = torch.tensor([ids + ids[-1:] * (width - len(ids)) for ids in batch_rows])
        lengths = torch.tensor([len(cached) + len(ids) for ids in batch_rows])
        mask = placed((torch.arange(len(cached) + width) < lengths[:, None]).long(), self.backbone.device)
        ends = [index * width + len(prompt) for index, prompt in enumerate(prompts)]
        forward = HookedForward(self.backbone, plan, input_ids, ends, rows)
        return forward.run(attention_mask=mask, cache=self.cache_for(cached, len(rows)))
