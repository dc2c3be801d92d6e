"""The reader (after Bhatia et al., 2023, and Ding et al., 2024)."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from batchicl.aggregators.base import Aggregator, Reweighted
from batchicl.aggregators.holdout import balanced_turns, shares
from batchicl.aggregators.reader import adaptation
from batchicl.aggregators.reader.features import Features, Featuriser
from batchicl.aggregators.reader.network import Memory, ReaderNetwork
from batchicl.aggregators.reader.panel import Panel
from batchicl.aggregators.reader.views import standard_views, view_from
from batchicl.aggregators.registry import register
from batchicl.format.schema import FORMAT_1_VIEWS
from batchicl.protocol import LM, Context, Examples, Query

MAX_EXAMPLES, MAX_CLASSES = 5_000, 200
# The transformer reads a balanced sample of this many examples' scores, or two a class. The views use every example.
MAX_REMEMBERED = 256
# Bounds the transformer's memory when there are many classes.
CELLS_PER_PASS = 16_384
# With more weightings than this, each is fitted again for every chunk of queries, which bounds memory.
MAX_KEPT_STATES = 64


@dataclass(frozen=True)
class ReaderConfig:
    context: Literal["auto", "parallel", "zero_shot", "one_shot"] = "auto"
    """How latents are made. "auto" is "parallel" where the model supports it, and otherwise "zero_shot"."""
    context_tokens: int = 2048
    """The most example tokens that the parallel context shows to the LM."""
    width: int = 32
    layers: int = 2
    heads: int = 2
    views: list[dict[str, Any]] = field(default_factory=standard_views, repr=False)
    """What the weights were trained on: each view's name, version and options."""

    def __post_init__(self) -> None:
        if self.context not in (choices := ("auto", *ReaderAggregator.contexts)):
            raise ValueError(f"context must be one of {choices}, not {self.context!r}.")
        if self.context_tokens < 0:
            raise ValueError(f"context_tokens must not be negative, but is {self.context_tokens}.")


@dataclass(frozen=True)
class Weighing:
    """How the views' scores become logits, for one set of examples."""

    memory: Memory
    bias: Tensor  # [classes]
    corrections: Tensor  # [views]


@dataclass(frozen=True)
class ReaderState(Weighing):
    featuriser: Featuriser
    views: Panel
    features: Features
    """Of the distinct examples. They are kept so that reweighting needs no LM."""
    wordings: Features
    scores: Tensor  # [distinct examples, classes, views], leave-one-out

    @property
    def context(self) -> Context:
        return self.featuriser.context


@register("reader")
class ReaderAggregator(Aggregator):
    """Classifies by comparing a query's latents with the examples'. `from_pretrained()` loads the shipped weights."""

    config_class = ReaderConfig
    config: ReaderConfig
    kinds = ("classification",)
    contexts = ("parallel", "zero_shot", "one_shot")
    portable = True
    earlier_options: ClassVar[dict[str, Any]] = {"views": FORMAT_1_VIEWS}

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.views = list(map(view_from, self.config.views))
        self.network = ReaderNetwork(len(self.views), self.config.width, self.config.layers, self.config.heads)

    @classmethod
    def default(cls) -> Self:
        return cls.from_pretrained(Path(__file__).with_name("weights"))

    def fit(self, lm: LM, examples: Examples) -> ReaderState:
        check_size(len(examples), len(examples.class_queries))
        if not self.training and not self.network.view_weights.weight.any():
            warnings.warn("This reader is untrained. ReaderAggregator.from_pretrained() has weights.", stacklevel=2)
        featuriser = Featuriser.choose(lm, examples, self._context(lm), self.config.context_tokens)
        rows, weights = _without_copies(examples)
        targets = examples.targets[rows]
        if len(targets.unique()) < len(examples.class_queries):
            raise ValueError("Every class needs an example with a weight above 0.")
        wordings = featuriser.of_queries(lm, examples.class_queries)
        return self.fit_features(featuriser, featuriser.of_examples(lm, examples, rows), targets, weights, wordings)

    def forward(self, lm: LM, state: ReaderState, queries: Sequence[Query]) -> Tensor:
        return self.read(state, state.views.score(state.featuriser.of_queries(lm, queries)))

    def reweighted(self, lm: LM, state: ReaderState, examples: Examples, weights: Tensor) -> Reweighted:
        """On the fit's latents. Exact in the zero_shot context; in the others, the LM still sees every example."""
        places = feature_rows(examples)

        @lru_cache(maxsize=MAX_KEPT_STATES if len(weights) <= MAX_KEPT_STATES else 0)
        def refit(index: int) -> ReaderState:
            rows, merged = _without_copies(replace(examples, weights=weights[index]))
            features = state.features[[places[row] for row in rows]]
            other = self.fit_features(state.featuriser, features, examples.targets[rows], merged, state.wordings)
            return replace(other, features=state.features, scores=state.scores)  # which frees the copies

        def logits(queries: Sequence[Query]) -> Tensor:
            features = state.featuriser.of_queries(lm, queries)
            return torch.stack([self.read(s, s.views.score(features)) for s in map(refit, range(len(weights)))], 1)

        return logits

    def fit_features(
        self, featuriser: Featuriser, features: Features, targets: Tensor, weights: Tensor, wordings: Features
    ) -> ReaderState:
        """The part of `fit` that needs no LM."""
        views, scores = Panel.fit(self.views, features, targets, weights, wordings)
        weighing = self.weigh(scores, targets, weights)
        return ReaderState(
            weighing.memory, weighing.bias, weighing.corrections, featuriser, views, features, wordings, scores
        )

    def weigh(self, scores: Tensor, targets: Tensor, weights: Tensor) -> Weighing:
        """From the examples' leave-one-out scores. Training on cached latents starts here."""
        state = Weighing(
            self.remember(scores, targets, weights), size_bias(targets, weights), scores.new_zeros(len(self.views))
        )
        if len(targets) < adaptation.MIN_EXAMPLES:
            return state
        balanced = shares(weights, targets) * weights.sum()
        sample = [part[: adaptation.MAX_EXAMPLES] for part in (scores, targets, balanced)]
        return replace(state, corrections=adaptation.view_corrections(self.read(state, sample[0]), *sample))

    def read(self, state: Weighing, scores: Tensor) -> Tensor:
        """Logits [texts, classes] from the views' scores [texts, classes, views]."""
        parts = scores.split(CELLS_PER_PASS // scores.shape[1])
        return torch.cat([self.network(state.memory, part) for part in parts]) + scores @ state.corrections - state.bias

    def remember(self, scores: Tensor, targets: Tensor, weights: Tensor) -> Memory:
        """The examples must be in an order in which every prefix is class-balanced."""
        count = max(MAX_REMEMBERED, 2 * scores.shape[1])
        return self.network.remember(scores[:count], targets[:count], weights[:count])

    def choices(self, state: ReaderState) -> dict[str, Any]:
        return {"context": state.context}

    def passes_per_query(self, state: ReaderState, examples: int) -> int:
        return state.featuriser.passes

    def _context(self, lm: LM) -> Context:
        if self.config.context != "auto":
            return self.config.context
        if reason := lm.why_not("parallel"):
            lm.warn_once(
                f"The reader uses the zero_shot context, since this model cannot run the parallel one: {reason}."
            )
            return "zero_shot"
        return "parallel"


def check_size(examples: int, classes: int) -> None:
    limits = f"The reader takes up to {MAX_EXAMPLES:,} examples in {MAX_CLASSES} classes"
    if examples > MAX_EXAMPLES:
        raise ValueError(f"{limits}, not {examples:,} examples. Use a sample; with this much data, try fine-tuning.")
    if classes > MAX_CLASSES:
        raise ValueError(f"{limits}, not {classes:,} classes. Check that these are the labels, or merge classes.")


def size_bias(targets: Tensor, weights: Tensor) -> Tensor:
    """[classes] The head start that the views give a class with more examples. It is alike for equal classes.

    Left in, it nearly halves the recall of a class with one or two examples beside classes with dozens.
    """
    sizes = weights @ torch.nn.functional.one_hot(targets).to(weights)
    return 0.5 * (sizes / (sizes + 16)).log()


def feature_rows(examples: Examples) -> list[int]:
    """Where each example is in a state's `features` and `scores`."""
    keys = _keys(examples)
    row_of = {keys[example]: row for row, example in enumerate(_without_copies(examples)[0])}
    return [row_of[key] for key in keys]


def _keys(examples: Examples) -> list[tuple[int, int]]:
    return list(zip(examples.text_ids.tolist(), examples.targets.tolist(), strict=True))


def _without_copies(examples: Examples) -> tuple[list[int], Tensor]:
    """Distinct examples in balanced order, each with its copies' total weight. A copy would vouch for its twin."""
    keys = _keys(examples)
    first: dict[tuple[int, int], int] = {}
    totals = [0.0] * len(examples)
    weights = examples.weights.tolist()
    for index in balanced_turns(examples):
        totals[first.setdefault(keys[index], index)] += weights[index]
    merged = replace(examples, weights=torch.tensor(totals).to(examples.weights))
    rows = list(balanced_turns(merged))
    return rows, merged.weights[rows]
