"""The reader (after Bhatia et al., 2023, and Ding et al., 2024)."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from batchicl.aggregators.base import Aggregator, Reweighted
from batchicl.aggregators.holdout import shares
from batchicl.aggregators.reader import adaptation, traffic
from batchicl.aggregators.reader.distinct import agreed_labels, feature_rows, with_known, without_copies
from batchicl.aggregators.reader.features import Features, Featuriser
from batchicl.aggregators.reader.network import Memory, ReaderNetwork
from batchicl.aggregators.reader.panel import Panel
from batchicl.aggregators.reader.passages import Splitter, combined, likeness
from batchicl.aggregators.reader.views import standard_views, view_from
from batchicl.aggregators.registry import register
from batchicl.chunks import chunks
from batchicl.format.schema import FORMAT_1_VIEWS
from batchicl.protocol import LM, Context, Examples, Query
from batchicl.task.template import Fields
from batchicl.task.traffic import UNLIKE_EXAMPLES

MAX_EXAMPLES, MAX_CLASSES = 5_000, 200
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
    trust_width: int = 32
    """Of the network that weighs the views for each task. With 0 there is none."""
    passages: bool = True
    """Whether texts far longer than the examples are read in passages. If not, they are cut at the window."""
    exact_matches: bool = True
    """Whether a text that equals an example gets its label."""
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
    unlabelled: Features | None
    scores: Tensor  # [distinct examples, classes, views], leave-one-out
    usual: traffic.Usual
    splitter: Splitter
    known: dict[Fields, int]
    """The texts that get their example's class."""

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
    earlier_options: ClassVar[dict[str, Any]] = {
        "views": FORMAT_1_VIEWS,
        "trust_width": 0,
        "passages": False,
        "exact_matches": False,
    }

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.views = list(map(view_from, self.config.views))
        config = self.config
        self.network = ReaderNetwork(len(self.views), config.width, config.layers, config.heads, config.trust_width)

    @property
    def reads_whole_texts(self) -> bool:
        return self.config.passages

    @classmethod
    def default(cls) -> Self:
        return cls.from_pretrained(Path(__file__).with_name("weights"))

    def fit(self, lm: LM, examples: Examples) -> ReaderState:
        check_size(len(examples), len(examples.class_queries))
        if not self.training and not self.network.view_weights.weight.any():
            warnings.warn("This reader is untrained. ReaderAggregator.from_pretrained() has weights.", stacklevel=2)
        featuriser = Featuriser.choose(lm, examples, self._context(lm), self.config.context_tokens)
        rows, weights = without_copies(examples)
        targets = examples.targets[rows]
        if len(targets.unique()) < len(examples.class_queries):
            raise ValueError("Every class needs an example with a weight above 0.")
        wordings = featuriser.of_queries(lm, examples.class_queries)
        features = featuriser.of_examples(lm, examples, rows)
        if features.has_embeddings and self.config.views == FORMAT_1_VIEWS:
            lm.warn_once("This saved reader makes no use of an encoder. For one that does, pass aggregator='reader'.")
        sample = traffic.sample(examples, self._splitter(features))
        unlabelled = featuriser.of_queries(lm, sample) if sample else None
        return self.fit_features(featuriser, features, targets, weights, wordings, unlabelled)

    def forward(self, lm: LM, state: ReaderState, queries: Sequence[Query]) -> Tensor:
        return self._answer(lm, state, lambda: [state], queries)[:, 0]

    def reweighted(self, lm: LM, state: ReaderState, examples: Examples, weights: Tensor) -> Reweighted:
        """On the fit's latents. Exact in the zero_shot context; in the others, the LM still sees every example."""
        places = feature_rows(examples)

        @lru_cache(maxsize=MAX_KEPT_STATES if len(weights) <= MAX_KEPT_STATES else 0)
        def refit(index: int) -> ReaderState:
            rows, merged = without_copies(replace(examples, weights=weights[index]))
            features, targets = state.features[[places[row] for row in rows]], examples.targets[rows]
            other = self.fit_features(state.featuriser, features, targets, merged, state.wordings, state.unlabelled)
            return replace(other, features=state.features, scores=state.scores)  # which frees the copies

        return partial(self._answer, lm, state, lambda: map(refit, range(len(weights))))

    def fit_features(
        self,
        featuriser: Featuriser,
        features: Features,
        targets: Tensor,
        weights: Tensor,
        wordings: Features,
        unlabelled: Features | None = None,
    ) -> ReaderState:
        """The part of `fit` that needs no LM."""
        views, scores = Panel.fit(self.views, features, targets, weights, wordings)
        weighing = self.weigh(scores, targets, weights)
        usual = traffic.Usual.of(views, features, targets, weights)
        if unlabelled:
            shift = traffic.shift(usual, features, shares(weights, targets), unlabelled)
            moved = unlabelled - shift if shift else unlabelled
            if len(wordings) >= traffic.MANY_CLASSES:
                guesses, trust = traffic.guesses(self.read(weighing, views.score(moved)), weights)
                more = Features.join([features, moved]), torch.cat([targets, guesses]), torch.cat([weights, trust])
                views = Panel.fit(self.views, *more, wordings)[0]
            views = replace(views, shift=shift)
        return ReaderState(
            **vars(weighing),
            featuriser=featuriser,
            views=views,
            features=features,
            wordings=wordings,
            unlabelled=unlabelled,
            scores=scores,
            usual=usual,
            splitter=self._splitter(features),
            known=agreed_labels(features.texts, targets) if self.config.exact_matches else {},
        )

    def weigh(self, scores: Tensor, targets: Tensor, weights: Tensor) -> Weighing:
        """From the examples' leave-one-out scores. Training on cached latents starts here."""
        state = Weighing(
            self.network.remember(scores, targets, weights),
            size_bias(targets, weights),
            scores.new_zeros(len(self.views)),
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

    def choices(self, state: ReaderState) -> dict[str, Any]:
        return {"context": state.context}

    def passes_per_query(self, state: ReaderState, examples: int) -> int:
        return state.featuriser.passes

    def _answer(
        self, lm: LM, state: ReaderState, variants: Callable[[], Iterable[ReaderState]], queries: Sequence[Query]
    ) -> Tensor:
        """Logits [queries, variants of the state, classes]."""
        texts = [query.fields for query in queries]
        passages = [state.splitter.passages(text) for text in texts]
        flat, parts, likenesses, known = [Query(passage) for own in passages for passage in own], [], [], []
        for at in chunks(len(flat)):
            features = state.featuriser.of_queries(lm, flat[at])
            answers = [(self.read(each, each.views.score(features)), each.known) for each in variants()]
            parts.append(torch.stack([logits for logits, _ in answers], 1))
            known = [labels for _, labels in answers]
            if len(flat) > len(texts):
                likenesses.append(likeness(state.views, state.features, features))
            elif not (self.training or state.unlabelled) and state.usual.differs(features):
                lm.warn_once(UNLIKE_EXAMPLES)
        logits = torch.cat(parts)
        if likenesses:
            logits = combined(logits, torch.cat(likenesses), list(map(len, passages)))
        return torch.stack([with_known(logits[:, at], texts, labels) for at, labels in enumerate(known)], 1)

    def _splitter(self, features: Features) -> Splitter:
        return Splitter.like(features.texts) if self.config.passages else Splitter(())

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
