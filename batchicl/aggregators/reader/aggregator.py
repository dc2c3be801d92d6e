"""The reader: features from the LM, and then a head (after Bhatia et al., 2023, and Ding et al., 2024)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Self

import torch
from safetensors.torch import load_file
from torch import Tensor

from batchicl.aggregators.base import Aggregator, CrossValidator, Reweighted, build_aggregator, register
from batchicl.aggregators.holdout import distinct_rows, without_copies
from batchicl.aggregators.reader.cross_validation import HeadCrossValidator, read_apart_from_copies
from batchicl.aggregators.reader.features import BROAD, Features, Featuriser, LabelledFeatures
from batchicl.aggregators.reader.head import AdapterBlend, BlendRecord, Head
from batchicl.aggregators.reader.network import ReaderNetwork
from batchicl.aggregators.reader.ood import OODScorer
from batchicl.aggregators.reader.ordinal import OrdinalScale
from batchicl.aggregators.reader.relevance import LatentPassageSelector
from batchicl.aggregators.reader.unlabelled import FittedMixture, read_unlabelled
from batchicl.aggregators.reader.views import Recall, View, standard_views, view_from
from batchicl.prediction.passages import PassageSelector
from batchicl.protocol import LM, Assessment, Context, Examples, Query
from batchicl.task.inputs import check_size
from batchicl.task.template import Fields
from batchicl.task.unlabelled import first_new
from batchicl.utils.hashing import digest_of
from batchicl.utils.location import CONFIG, WEIGHTS
from batchicl.utils.records import read_json, validate

SHIPPED = Path(__file__).with_name("weights")
MAX_OFF_TOPIC = 500
# With more weightings than this, each is fitted again for every chunk of queries, which bounds memory.
MAX_KEPT_HEADS = 64


def _shipped_sizes() -> dict[str, Any]:
    options = read_json(SHIPPED / CONFIG)["aggregator"]["options"]
    return {name: options[name] for name in ("width", "layers", "heads", "trust_width", "views")}


@dataclass(frozen=True)
class ReaderConfig:
    """The reader's options."""

    context: Literal["auto", "parallel", "zero_shot", "one_shot"] = "auto"
    """How latents are made. "auto" is "parallel" where the model supports it, and otherwise "zero_shot"."""
    context_tokens: int | None = None
    """The most example tokens that the parallel context shows to the LM. By default 1,024, or up to 2,048 where
    that is needed for 16 examples."""
    width: int = 32
    layers: int = 1
    heads: int = 2
    trust_width: int = 32
    """Of the gate that weighs the views for each task. With 0 there is none."""
    passages: bool = True
    """Whether the passages that bear on the task decide. If not, all of a text counts alike."""
    exact_matches: bool = True
    """Whether a text that equals an example gets its label."""
    ordered_numbers: bool = True
    """Whether labels that are numbers count as ordered, where the examples bear that out."""
    prior: Literal["balanced", "examples"] = "balanced"
    """For a `fit` that names none. Training on one task makes it "examples"."""
    scope_scale: float = 1.5
    scope_bias: float = 3.5
    """Platt scaling of the scope's log-odds, to traffic of which little is off topic. Chosen on tuning tasks, for the
    calibration of `confidence`."""
    adapter_blend: dict[str, Any] | None = field(default=None, repr=False)
    """Set by training an adapter: how its label scores are blended with the reader's logits."""
    views: list[dict[str, Any]] = field(default_factory=standard_views, repr=False)
    """What the weights were trained on: each view's name, version and options."""

    def __post_init__(self) -> None:
        if self.context not in (choices := ("auto", *ReaderAggregator.contexts)):
            raise ValueError(f"context must be one of {choices}, not {self.context!r}.")
        if self.prior not in ("balanced", "examples"):
            raise ValueError(f"The reader's own prior is 'balanced' or 'examples', not {self.prior!r}.")
        if self.adapter_blend is not None:
            validate(BlendRecord, self.adapter_blend, "The reader's option 'adapter_blend'")
        if self.context_tokens is not None and self.context_tokens < 0:
            raise ValueError(f"context_tokens must not be negative, but is {self.context_tokens}.")


@dataclass(frozen=True)
class ReaderState:
    """What the reader keeps from a fit. Other code uses the aggregator's methods."""

    featuriser: Featuriser
    head: Head
    labelled: LabelledFeatures
    loo_scores: Tensor  # [distinct examples, classes, views]
    rows: list[int]
    """Where each example is among the distinct ones."""
    passages: LatentPassageSelector | None
    off_topic: Features | None
    mixture: FittedMixture | None

    @property
    def context(self) -> Context:
        return self.featuriser.context

    @cached_property
    def ood(self) -> OODScorer:
        return OODScorer.fit(self.head, self.labelled, self.loo_scores, self.off_topic)

    @cached_property
    def points(self) -> Tensor:
        """[examples, width] What a query's similarity is measured on."""
        return self.head.probes.points(self.labelled.features)[self.rows]


@register("reader")
class ReaderAggregator(Aggregator):
    """Compares a query's latents with the examples'. At the default sizes, it has the shipped weights."""

    config_class = ReaderConfig
    config: ReaderConfig
    kinds = ("classification", "multi_label")
    extras = ("descriptions", "off_topic")
    contexts = ("parallel", "zero_shot", "one_shot")
    portable = calibrated = reads_whole_texts = uses_encoder = prefers_plain_prompts = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.uses_passages = self.config.passages
        self.uses_exact_matches = self.config.exact_matches
        self.prior = "examples" if self.config.prior == "examples" else None
        self.views = list(map(view_from, self.config.views))
        self.network = self._new_network()
        if all(getattr(self.config, name) == size for name, size in _shipped_sizes().items()):
            self.load_state_dict(load_file(SHIPPED / WEIGHTS))

    @classmethod
    def default(cls) -> Self:
        return build_aggregator(cls, _shipped_sizes()).eval()

    @classmethod
    def untrained(cls, **options: Any) -> Self:
        reader = cls(**options)
        reader.network = reader._new_network()
        return reader

    @property
    def is_trained(self) -> bool:
        return bool(self.network.view_weights.weight.any())

    def fit(self, lm: LM, examples: Examples) -> ReaderState:
        check_size(len(examples), len(examples.class_queries))
        featuriser = Featuriser.choose(lm, examples, self._context(lm), self.config.context_tokens)
        labelled = self._labelled(lm, featuriser, examples)
        head, loo_scores = Head.fit(self.views, self.network, labelled, _recall(lm, featuriser, labelled))
        passages = LatentPassageSelector(lm, featuriser, head, labelled.features) if self.config.passages else None
        head = replace(head, blend=AdapterBlend.of(self.config.adapter_blend, examples.wordings, labelled.targets))
        mixture = self._mixture(lm, featuriser, head, passages, examples, labelled)
        head = mixture.added_to(head) if mixture else head
        off_topic = _off_topic(lm, featuriser, passages, examples)
        return ReaderState(
            featuriser, head, labelled, loo_scores, distinct_rows(examples), passages, off_topic, mixture
        )

    def fit_head(self, labelled: LabelledFeatures) -> tuple[Head, Tensor]:
        """`Head.fit` with this reader's views and weights."""
        return Head.fit(self.views, self.network, labelled)

    def forward(self, lm: LM, state: ReaderState, queries: Sequence[Query]) -> Tensor:
        return state.head.logits(self.features(lm, state, queries))

    def assess(self, lm: LM, state: ReaderState, queries: Sequence[Query]) -> Assessment:
        features = self.features(lm, state, queries)
        probes = state.head.probes
        logits = state.head.logits(features, scores := probes.score(features))
        if probes.multilabel:
            scope = 1 - (-logits).sigmoid().prod(1)
        else:
            scope = (self.config.scope_scale * state.ood(features, scores) + self.config.scope_bias).sigmoid()
        scaled = probes.scaled(features)
        return Assessment(logits, scope, scaled.chosen(BROAD) @ state.points.T, scaled.topic_points())

    def features(self, lm: LM, state: ReaderState, queries: Sequence[Query]) -> Features:
        return state.featuriser.of_queries(lm, queries)

    def labelled_features(self, state: ReaderState) -> LabelledFeatures:
        """The fit's own. A head can be fitted on any part of them, as for cross-validation."""
        return state.labelled

    def loo_logits(self, state: ReaderState) -> Tensor:
        """[examples, classes] From each example's leave-one-out scores."""
        return state.head.combiner(state.loo_scores)[state.rows]

    def reweighted(self, lm: LM, state: ReaderState, examples: Examples, weights: Tensor) -> Reweighted:
        """On the fit's features. Exact in the zero_shot context; in the others, the LM still sees every example."""

        @lru_cache(maxsize=MAX_KEPT_HEADS if len(weights) <= MAX_KEPT_HEADS else 0)
        def refit(index: int) -> Head:
            rows, merged = without_copies(replace(examples, weights=weights[index]))
            labelled = state.labelled.take([state.rows[row] for row in rows])._replace(weights=merged)
            return state.head.refitted(self.fit_head(labelled)[0])

        def logits(queries: Sequence[Query]) -> Tensor:
            features = self.features(lm, state, queries)
            return torch.stack([refit(index).logits(features) for index in range(len(weights))], 1)

        return logits

    def cross_validator(
        self, lm: LM, state: ReaderState, examples: Examples, near_copies: Sequence[Sequence[int]]
    ) -> CrossValidator:
        read_apart = read_apart_from_copies(lm, state.featuriser, examples, near_copies)
        return HeadCrossValidator(examples, state.labelled, read_apart, self.fit_head, state.mixture)

    def passage_selector(self, state: ReaderState) -> PassageSelector | None:
        return state.passages

    def summarise_unlabelled(self, state: ReaderState) -> dict[str, Tensor]:
        return state.mixture.as_tensors() if state.mixture else {}

    def threshold(self, state: ReaderState) -> float:
        return state.head.threshold

    def choices(self, state: ReaderState) -> dict[str, Any]:
        return {"context": state.context}

    def passes_per_query(self, state: ReaderState, examples: int) -> int:
        return state.featuriser.passes

    def _labelled(self, lm: LM, featuriser: Featuriser, examples: Examples) -> LabelledFeatures:
        rows, weights = without_copies(examples)
        if len(examples.targets[rows].unique()) < len(examples.targets.unique()):
            raise ValueError("Every class needs an example with a weight above 0.")
        wordings = featuriser.of_queries(lm, examples.class_queries)
        features = featuriser.of_examples(lm, examples, rows)
        if features.has_embeddings and "encoder" not in str(self.config.views):
            lm.warn_once("This saved reader makes no use of an encoder. For one that does, pass aggregator='reader'.")
        targets = examples.targets if examples.label_sets is None else examples.label_sets
        scale = None
        if examples.class_ranks is not None and (examples.order_is_stated or self.config.ordered_numbers):
            scale = OrdinalScale(examples.class_ranks, examples.order_is_stated)
        return LabelledFeatures(features, targets[rows], weights, wordings, scale)

    def _mixture(
        self,
        lm: LM,
        featuriser: Featuriser,
        head: Head,
        passages: PassageSelector | None,
        examples: Examples,
        labelled: LabelledFeatures,
    ) -> FittedMixture | None:
        """Learn from the unlabelled texts, or take what a save kept of them."""
        # Texts of several fields cluster by their topics, though the label is often about how the fields relate.
        if head.blend or labelled.features.field_states.shape[1]:
            return None
        if not examples.unlabelled:
            return FittedMixture.from_tensors(examples.unlabelled_summary, labelled)
        texts = read_unlabelled(lm, featuriser, head, passages, examples)
        return FittedMixture.fit(texts, labelled, head, self.fit_head)

    def _new_network(self) -> ReaderNetwork:
        config = self.config
        return ReaderNetwork(len(self.views), config.width, config.layers, config.heads, config.trust_width)

    def _context(self, lm: LM) -> Context:
        if self.config.context != "auto":
            return self.config.context
        if reason := lm.why_not("parallel"):
            lm.warn_once(
                f"The reader uses the zero_shot context, since this model cannot run the parallel one: {reason}."
            )
            return "zero_shot"
        return "parallel"


def _recall(lm: LM, featuriser: Featuriser, labelled: LabelledFeatures) -> Recall:
    texts = labelled.features.texts, labelled.wordings.texts
    problem = digest_of(featuriser.key(lm), texts, labelled.targets.tolist(), labelled.weights.tolist())

    def cached(view: View, solve: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        rows = lm.cached([[problem, repr(view), view.version]], lambda _: [part[None] for part in solve()])
        return [part[0] for part in rows]

    return cached


def _off_topic(lm: LM, featuriser: Featuriser, passages: PassageSelector | None, examples: Examples) -> Features | None:
    """Of a long text, the first passages."""
    texts: Iterable[Fields] = (query.fields for query in examples.off_topic)
    if passages:
        splits = map(passages.splitter.split, texts)
        parts = ([split[at] for at in range(min(len(split), 4))] if split.is_long else [split.text] for split in splits)
        texts = chain.from_iterable(parts)
    sample = first_new(texts, (query.fields for query in examples.queries), MAX_OFF_TOPIC)
    return featuriser.of_texts(lm, sample) if sample else None
