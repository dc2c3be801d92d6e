"""The ways to use the LM without an aggregator, written as aggregators so that they share prompts and scoring."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from batchicl.aggregators.base import Aggregator
from batchicl.aggregators.holdout import balanced_turns
from batchicl.aggregators.reader.features import Featuriser
from batchicl.protocol import LM, Examples, Query


class _OwnLogits(Aggregator):
    """The LM's label scores in one context. The state lists the examples that it shows."""

    # A prompt shows the start of an overlong example, as prompts do. A query is the mean of its pieces.
    reads_whole_texts = True

    def forward(self, lm: LM, state: list[int], queries: Sequence[Query]) -> Tensor:
        if any(query.decode_states is not None for query in queries):  # they are being decoded, and so they fit
            return lm.run(queries, context=self.contexts[0], examples=state, score=True).scores
        pieces = [lm.pieces(query) for query in queries]
        flat = [piece for parts in pieces for piece in parts]
        scores = lm.run(flat, context=self.contexts[0], examples=state, score=True).scores
        return torch.stack([part.mean(0) for part in scores.split(list(map(len, pieces)))])


class ZeroShot(_OwnLogits):
    contexts = ("zero_shot",)

    def fit(self, lm: LM, examples: Examples) -> list[int]:
        lm.encode("zero_shot")
        return []


@dataclass(frozen=True)
class PromptConfig:
    order: int = 0
    """The seed of the examples' order."""


class Prompt(_OwnLogits):
    """All examples in one cached prompt, in random order. If they overflow the window, a balanced part of them."""

    config_class = PromptConfig
    contexts = ("sequential",)

    def fit(self, lm: LM, examples: Examples) -> list[int]:
        shown = lm.fitting(list(balanced_turns(examples)))
        random.Random(self.config.order).shuffle(shown)
        lm.encode("sequential", shown)
        return shown


class ParallelLogits(_OwnLogits):
    """The reader's context without the reader."""

    kinds = ("classification",)
    contexts = ("parallel",)

    def fit(self, lm: LM, examples: Examples) -> list[int]:
        return Featuriser.choose(lm, examples, "parallel").shown
