"""The baselines, which use the LM's own label scores. They are aggregators, so they share prompts and scoring."""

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
    """This base class answers with the LM's label scores in one context. Its state lists the examples shown there."""

    # An overlong example is cut short, as in any prompt. An overlong query gets the mean of its pieces' scores.
    reads_whole_texts = True

    def forward(self, lm: LM, state: list[int], queries: Sequence[Query]) -> Tensor:
        (context,) = self.contexts
        is_decoding = any(query.decode_states is not None for query in queries)
        if is_decoding:  # a query that is being decoded is known to fit the window
            return lm.run(queries, context=context, examples=state, score=True).scores
        pieces_by_query = [lm.pieces(query) for query in queries]
        pieces = [piece for of_query in pieces_by_query for piece in of_query]
        scores = lm.run(pieces, context=context, examples=state, score=True).scores
        scores_by_query = scores.split(list(map(len, pieces_by_query)))
        return torch.stack([of_pieces.mean(0) for of_pieces in scores_by_query])


class ZeroShot(_OwnLogits):
    """This baseline shows the LM the instruction and the list of labels, and no example."""

    contexts = ("zero_shot",)

    def fit(self, lm: LM, examples: Examples) -> list[int]:
        lm.encode("zero_shot")
        return []


@dataclass(frozen=True)
class PromptConfig:
    """These are the options of the `Prompt` baseline."""

    order: int = 0
    """This seed decides the order of the examples."""


class Prompt(_OwnLogits):
    """This baseline shows all the examples in one cached prompt, in random order.

    If they overflow the window, it shows as many as fit, balanced over the classes.
    """

    config_class = PromptConfig
    contexts = ("sequential",)

    def fit(self, lm: LM, examples: Examples) -> list[int]:
        shown = lm.fitting(list(balanced_turns(examples)))
        random.Random(self.config.order).shuffle(shown)
        lm.encode("sequential", shown)
        return shown


class ParallelLogits(_OwnLogits):
    """This baseline shows the examples in the reader's parallel context, but takes the LM's own label scores."""

    kinds = ("classification",)
    contexts = ("parallel",)

    def fit(self, lm: LM, examples: Examples) -> list[int]:
        return Featuriser.choose(lm, examples, "parallel").shown
