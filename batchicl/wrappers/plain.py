"""The plain route: whole prompts, right-padded, with nothing cached. It serves every causal LM."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from batchicl.protocol import Output
from batchicl.wrappers.backbone import Backbone
from batchicl.wrappers.rows import Batches, Job, Row, batches_by_budget
from batchicl.wrappers.taps import TappedPass
from batchicl.wrappers.tokenizer import Tokens


class PlainRoute:
    name = "plain"

    def __init__(self, backbone: Backbone, min_width: int = 0) -> None:
        self.backbone, self.min_width = backbone, min_width

    def encode(self, rows: Sequence[Row]) -> None:
        """There is nothing to cache."""

    def reusing(self, rows: Sequence[Row]) -> "PlainRoute":
        return self

    def run(self, rows: Sequence[Row], job: Job) -> Batches:
        for batch in batches_by_budget(range(len(rows)), lambda i: job.length(rows[i]), self.backbone.batch_tokens):
            yield batch, self.run_batch([rows[index] for index in batch], job)

    def run_batch(self, rows: Sequence[Row], job: Job, cached: Tokens = ()) -> Output:
        """One pass for each unbranched path through the labels."""
        if job.labels is None:
            return self._forward(rows, job, cached)
        chains = job.labels.chains
        outputs = [self._forward(rows, replace(job, labels=chain), cached) for chain, _ in chains]
        scores = torch.cat([output.scores for output in outputs], 1)
        columns = torch.tensor([index for _, indices in chains for index in indices]).argsort()
        return replace(outputs[0], scores=scores[:, columns])

    def cache_for(self, prefix: Tokens, rows: int) -> Any:
        return None

    def _forward(self, rows: Sequence[Row], job: Job, cached: Tokens) -> Output:
        prompts = [(row.prefix + row.tokens)[len(cached) :] for row in rows]
        lanes = [prompt + job.label_tokens for prompt in prompts]
        width = max(self.min_width, *map(len, lanes))
        # The mask comes from the lengths, so any token will do as padding.
        input_ids = torch.tensor([lane + lane[-1:] * (width - len(lane)) for lane in lanes])
        lengths = torch.tensor([len(cached) + len(lane) for lane in lanes])
        mask = (torch.arange(len(cached) + width) < lengths[:, None]).long().to(self.backbone.device)
        ends = [lane * width + len(prompt) for lane, prompt in enumerate(prompts)]
        tapped = TappedPass(self.backbone, job, input_ids, ends, rows)
        return tapped.run(attention_mask=mask, cache=self.cache_for(cached, len(rows)))
