"""The reader as an `Aggregator`. The package's docstring defines its terms, and maps its stages to files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor

from batchicl.aggregators.base import Aggregator, CrossValidator, Reweighted, build_aggregator
from batchicl.aggregators.holdout import distinct_rows, without_copies
from batchicl.aggregators.reader.adapter_blend import AdapterBlend
from batchicl.aggregators.reader.config import CONTEXTS, SHIPPED, ReaderConfig, shipped_sizes
from batchicl.aggregators.reader.cross_validation import HeadCrossValidator, read_apart_from_copies
from batchicl.aggregators.reader.features import BROAD, Features, Featuriser, LabelledFeatures
from batchicl.aggregators.reader.head import Head
from batchicl.aggregators.reader.mixture import FittedMixture
from batchicl.aggregators.reader.network import ReaderNetwork
from batchicl.aggregators.reader.ood import OODScorer
from batchicl.aggregators.reader.ordinal import OrdinalScale
from batchicl.aggregators.reader.relevance import LatentPassageSelector
from batchicl.aggregators.reader.support import SolutionCache
from batchicl.aggregators.reader.unlabelled import fit_mixture, read_unlabelled
from batchicl.aggregators.reader.views import view_from
from batchicl.aggregators.registry import register
from batchicl.prediction.passages import PassageSelector
from batchicl.protocol import LM, Assessment, Context, Examples, Query
from batchicl.task.inputs import check_size
from batchicl.task.template import Fields
from batchicl.task.unlabelled import first_new
from batchicl.utils.location import WEIGHTS

# The bounds are rough choices, not tuned.
# At most this many off-topic texts are read, which bounds the time of a fit.
MAX_OFF_TOPIC = 500
# A long off-topic text is stood for by this many of its first passages.
OFF_TOPIC_PASSAGES = 4
# With more weightings than this, each head is fitted again for every chunk of queries, which bounds memory.
MAX_KEPT_HEADS = 64


@dataclass(frozen=True)
class ReaderState:
    """The state holds what the reader keeps from a fit. Other code should use the aggregator's methods instead."""

    featuriser: Featuriser
    head: Head
    labelled: LabelledFeatures
    loo_scores: Tensor  # [distinct examples, classes, views]
    rows: list[int]
    """The rows give each example's place among the distinct examples, which `labelled` holds."""
    passages: LatentPassageSelector | None
    off_topic: Features | None

    @property
    def context(self) -> Context:
        """Texts are read in this context."""
        return self.featuriser.context

    @property
    def mixture(self) -> FittedMixture | None:
        """The mixture is what was learned from unlabelled texts, if anything."""
        return self.head.mixture

    @cached_property
    def ood(self) -> OODScorer:
        """The scorer tells whether any class fits a text. It is fitted when the scope is first asked for."""
        return OODScorer.fit(self.head, self.labelled, self.loo_scores, self.off_topic)

    @cached_property
    def points(self) -> Tensor:
        """A query's similarity to the examples is its dot product with these points [examples, width]."""
        return self.head.probes.points(self.labelled.features)[self.rows]


@register("reader")
class ReaderAggregator(Aggregator):
    """The reader fits up to 24 probes, mostly ridge regressions, and weighs their scores with small trained networks.

    At the default sizes, it has the shipped weights.
    """

    config_class = ReaderConfig
    config: ReaderConfig
    kinds = ("classification", "multi_label")
    extras = ("descriptions", "off_topic")
    contexts = CONTEXTS
    calibrated = True
    portable = True
    uses_encoder = True
    prefers_plain_prompts = True
    tolerates_int8 = True
    reads_whole_texts = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.uses_passages = self.config.passages
        self.uses_exact_matches = self.config.exact_matches
        self.prior = "examples" if self.config.prior == "examples" else None
        self.views = [view_from(record) for record in self.config.views]
        self.network = self._new_network()
        if all(getattr(self.config, name) == size for name, size in shipped_sizes().items()):
            self.load_state_dict(load_file(SHIPPED / WEIGHTS))

    def fit(self, lm: LM, examples: Examples) -> ReaderState:
        """Read the examples and fit a head to them. The steps are numbered as in the package's docstring."""
        check_size(len(examples), len(examples.class_queries))

        # 1. Cache some examples as a shared context, and run every example and wording as a query against it.
        featuriser = Featuriser.choose(lm, examples, self._choose_context(lm), self.config.context_tokens)
        labelled = self._read_examples(lm, featuriser, examples)

        # 2. Weigh down a teacher's doubtful labels, fit a probe for each view, and weigh the probes.
        solutions = SolutionCache.of(lm, featuriser, labelled)
        head, loo_scores = Head.fit(self.views, self.network, labelled, solutions)

        # 3. Prepare to select passages. The selector keeps the head as it is now, without the next two steps.
        passages = None
        if self.config.passages:
            passages = LatentPassageSelector(lm, featuriser, head, _features_of_persons_examples(labelled))

        # 4. Blend in the label scores of an adapter that was trained for this task.
        blend = AdapterBlend.of(self.config.adapter_blend, examples.wordings, labelled.targets)
        head = replace(head, blend=blend)

        # 5. Learn from unlabelled texts.
        mixture = self._learn_from_unlabelled(lm, featuriser, head, passages, examples, labelled)
        head = replace(head, mixture=mixture)

        # 6. Read the off-topic texts, for the scope.
        off_topic = _read_off_topic(lm, featuriser, passages, examples)

        return ReaderState(featuriser, head, labelled, loo_scores, distinct_rows(examples), passages, off_topic)

    def forward(self, lm: LM, state: ReaderState, queries: Sequence[Query]) -> Tensor:
        return state.head.logits(self.features(lm, state, queries))

    # The steps of `fit`.

    def _choose_context(self, lm: LM) -> Context:
        if self.config.context != "auto":
            return self.config.context
        reason = lm.why_not("parallel")
        if not reason:
            return "parallel"
        lm.warn_once(f"The reader uses the zero_shot context, since this model cannot run the parallel one: {reason}.")
        return "zero_shot"

    def _read_examples(self, lm: LM, featuriser: Featuriser, examples: Examples) -> LabelledFeatures:
        """Return the features of the distinct examples and of the classes' wordings, with the labels."""
        distinct, weights = without_copies(examples)
        if len(examples.targets[distinct].unique()) < len(examples.targets.unique()):
            raise ValueError("Every class needs an example with a weight above 0.")
        wordings = featuriser.of_queries(lm, examples.class_queries)
        features = featuriser.of_examples(lm, examples, distinct)
        if features.has_embeddings and "encoder" not in str(self.config.views):
            lm.warn_once("This saved reader makes no use of an encoder. For one that does, pass aggregator='reader'.")
        targets = examples.targets if examples.label_sets is None else examples.label_sets
        scale = None
        if examples.class_ranks is not None and (examples.order_is_stated or self.config.ordered_numbers):
            scale = OrdinalScale(examples.class_ranks, examples.order_is_stated)
        taught = None if examples.taught is None else examples.taught[distinct]
        return LabelledFeatures(features, targets[distinct], weights, wordings, scale, taught)

    def _learn_from_unlabelled(
        self,
        lm: LM,
        featuriser: Featuriser,
        head: Head,
        passages: PassageSelector | None,
        examples: Examples,
        labelled: LabelledFeatures,
    ) -> FittedMixture | None:
        """Fit a mixture to the unlabelled texts, or restore the one that a save kept in their place."""
        # Texts of several fields cluster by their topics, though the label is often about how the fields relate.
        if head.blend or labelled.features.has_several_fields:
            return None
        if not examples.unlabelled:
            return FittedMixture.from_tensors(examples.unlabelled_summary, labelled)
        texts = read_unlabelled(lm, featuriser, head, passages, examples)
        return fit_mixture(texts, labelled, head, self.fit_head)

    # The reader's parts, for training and analysis.

    def features(self, lm: LM, state: ReaderState, queries: Sequence[Query]) -> Features:
        """Read the queries in the fit's context, and return their features."""
        return state.featuriser.of_queries(lm, queries)

    def labelled_features(self, state: ReaderState) -> LabelledFeatures:
        """Return the features of the fit's examples. `fit_head` takes any part of them, as for cross-validation."""
        return state.labelled

    def fit_head(self, labelled: LabelledFeatures) -> tuple[Head, Tensor]:
        """Return the result of `Head.fit` with this reader's views and network. It takes no pass of the LM."""
        return Head.fit(self.views, self.network, labelled)

    def loo_logits(self, state: ReaderState) -> Tensor:
        """Return the logits [examples, classes] that each example gets from its leave-one-out scores."""
        return state.head.combiner(state.loo_scores)[state.rows]

    # The optional hooks of `Aggregator`.

    def assess(self, lm: LM, state: ReaderState, queries: Sequence[Query]) -> Assessment:
        features = self.features(lm, state, queries)
        probes = state.head.probes
        scores = probes.score(features)
        logits = state.head.logits(features, scores)
        if probes.multilabel:
            scope = 1 - (-logits).sigmoid().prod(1)  # the probability of at least one label
        else:
            scope = (self.config.scope_scale * state.ood(features, scores) + self.config.scope_bias).sigmoid()
        scaled = probes.scaled(features)
        similarity = scaled.chosen(BROAD) @ state.points.T
        return Assessment(logits, scope, similarity, scaled.topic_points())

    def threshold(self, state: ReaderState) -> float:
        return state.head.threshold

    def passage_selector(self, state: ReaderState) -> PassageSelector | None:
        return state.passages

    def passes_per_query(self, state: ReaderState, examples: int) -> int:
        return state.featuriser.passes

    def cross_validator(
        self, lm: LM, state: ReaderState, examples: Examples, near_copies: Sequence[Sequence[int]]
    ) -> CrossValidator:
        read_apart = read_apart_from_copies(lm, state.featuriser, examples, near_copies)
        return HeadCrossValidator(examples, state.labelled, read_apart, self.fit_head, state.mixture)

    def reweighted(self, lm: LM, state: ReaderState, examples: Examples, weights: Tensor) -> Reweighted:
        """Fit a head for each weighting, on the fit's features.

        That is exact in the zero_shot context. In the others, the LM still sees examples whose weight is 0.
        """

        @lru_cache(maxsize=MAX_KEPT_HEADS if len(weights) <= MAX_KEPT_HEADS else 0)
        def head_for(weighting: int) -> Head:
            distinct, merged_weights = without_copies(replace(examples, weights=weights[weighting]))
            labelled = state.labelled.take([state.rows[example] for example in distinct])
            head, _ = self.fit_head(labelled._replace(weights=merged_weights))
            return state.head.refitted(head)

        def logits(queries: Sequence[Query]) -> Tensor:
            features = self.features(lm, state, queries)
            return torch.stack([head_for(weighting).logits(features) for weighting in range(len(weights))], 1)

        return logits

    def choices(self, state: ReaderState) -> dict[str, Any]:
        return {"context": state.context}

    def summarise_unlabelled(self, state: ReaderState) -> dict[str, Tensor]:
        return state.mixture.as_tensors() if state.mixture else {}

    @property
    def is_trained(self) -> bool:
        return self.network.is_trained

    @classmethod
    def default(cls) -> Self:
        return build_aggregator(cls, shipped_sizes()).eval()

    @classmethod
    def untrained(cls, **options: Any) -> Self:
        reader = cls(**options)
        reader.network = reader._new_network()
        return reader

    def _new_network(self) -> ReaderNetwork:
        config = self.config
        sizes = len(self.views), config.width, config.layers, config.heads, config.trust_width
        return ReaderNetwork(*sizes, uses_gate=config.gate, uses_prefix_lm=config.prefix_lm)


def _features_of_persons_examples(labelled: LabelledFeatures) -> Features:
    """Return the features of the examples that show what a message is like.

    A teacher's rows come straight from a file, so their greetings and footers must not pass for a part of a message.
    """
    if labelled.taught is None or labelled.taught.all():
        return labelled.features
    return labelled.features[(~labelled.taught).nonzero()[:, 0].tolist()]


def _read_off_topic(
    lm: LM, featuriser: Featuriser, passages: PassageSelector | None, examples: Examples
) -> Features | None:
    """Return the features of a sample of the off-topic texts that are not also examples, or None if there is none."""
    texts: Iterable[Fields] = (query.fields for query in examples.off_topic)
    if passages:
        texts = _shortened(texts, passages)
    sample = first_new(texts, (query.fields for query in examples.queries), MAX_OFF_TOPIC)
    return featuriser.of_texts(lm, sample) if sample else None


def _shortened(texts: Iterable[Fields], passages: PassageSelector) -> Iterator[Fields]:
    """Yield each text, or the first few passages of a long one."""
    for split in map(passages.splitter.split, texts):
        if split.is_long:
            yield from (split[at] for at in range(min(len(split), OFF_TOPIC_PASSAGES)))
        else:
            yield split.text
