"""The reader (after Bhatia et al., 2023, and Ding et al., 2024)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from safetensors.torch import load_file
from torch import Tensor

from batchicl.aggregators.base import Aggregator, Reweighted
from batchicl.aggregators.holdout import shares
from batchicl.aggregators.reader import adaptation, multi_label
from batchicl.aggregators.reader.distinct import agreed_labels, feature_rows, with_known, without_copies
from batchicl.aggregators.reader.features import Features, Featuriser
from batchicl.aggregators.reader.network import ReaderNetwork
from batchicl.aggregators.reader.panel import ProbeEnsemble
from batchicl.aggregators.reader.passages import PassageReader
from batchicl.aggregators.reader.shift import Traffic, off_topic_sample
from batchicl.aggregators.reader.state import ReaderState, Weighing
from batchicl.aggregators.reader.taught import AdapterBlend
from batchicl.aggregators.reader.views import standard_views, view_from
from batchicl.aggregators.registry import register
from batchicl.format.folder import WEIGHTS, read_json
from batchicl.format.location import CONFIG
from batchicl.format.schema import FORMAT_1_VIEWS
from batchicl.prediction.splitting import Splitter
from batchicl.protocol import LM, Assessment, Context, Examples, Query

SHIPPED = Path(__file__).with_name("weights")
MAX_EXAMPLES, MAX_CLASSES = 5_000, 200
# Bounds the transformer's memory when there are many classes.
CELLS_PER_PASS = 16_384
# With more weightings than this, each is fitted again for every chunk of queries, which bounds memory.
MAX_KEPT_STATES = 64
_SIZES = ("width", "layers", "heads", "trust_width", "views")


@dataclass(frozen=True)
class ReaderConfig:
    context: Literal["auto", "parallel", "zero_shot", "one_shot"] = "auto"
    """How latents are made. "auto" is "parallel" where the model supports it, and otherwise "zero_shot"."""
    context_tokens: int = 2048
    """The most example tokens that the parallel context shows to the LM."""
    width: int = 32
    layers: int = 1
    heads: int = 2
    trust_width: int = 32
    """Of the network that weighs the views for each task. With 0 there is none."""
    passages: bool = True
    """Whether the passages that bear on the task decide. If not, all of a text counts alike."""
    exact_matches: bool = True
    """Whether a text that equals an example gets its label."""
    prior: Literal["balanced", "examples"] = "balanced"
    """For a `fit` that names none. Training on one task makes it "examples"."""
    scope_scale: float = 1.5
    scope_bias: float = 2.5
    """Platt scaling of the scope's log-odds, to traffic of which little is off topic. Chosen on tuning tasks, for the
    calibration of `confidence`."""
    taught: dict[str, Any] | None = field(default=None, repr=False)
    """Set by training an adapter: its labels, and how its own answer joins the reader's."""
    views: list[dict[str, Any]] = field(default_factory=standard_views, repr=False)
    """What the weights were trained on: each view's name, version and options."""

    def __post_init__(self) -> None:
        if self.context not in (choices := ("auto", *ReaderAggregator.contexts)):
            raise ValueError(f"context must be one of {choices}, not {self.context!r}.")
        if self.prior not in ("balanced", "examples"):
            raise ValueError(f"The reader's own prior is 'balanced' or 'examples', not {self.prior!r}.")
        if self.taught is not None:
            AdapterBlend.check(self.taught)
        if self.context_tokens < 0:
            raise ValueError(f"context_tokens must not be negative, but is {self.context_tokens}.")


@register("reader")
class ReaderAggregator(Aggregator):
    """Compares a query's latents with the examples'. At the default sizes, it has the shipped weights."""

    config_class = ReaderConfig
    config: ReaderConfig
    kinds = ("classification", "multi_label")
    extras = ("descriptions", "off_topic", "prior")
    contexts = ("parallel", "zero_shot", "one_shot")
    portable = True
    earlier_options: ClassVar[dict[str, Any]] = {
        "views": FORMAT_1_VIEWS,
        "trust_width": 0,
        "passages": False,
        "exact_matches": False,
        "scope_scale": 1.0,
        "scope_bias": 0.0,
    }

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.views = list(map(view_from, self.config.views))
        self.network = self._new_network()
        shipped = read_json(SHIPPED / CONFIG)["aggregator"]["options"]
        if all(getattr(self.config, name) == shipped[name] for name in _SIZES):
            self.load_state_dict(load_file(SHIPPED / WEIGHTS))

    @classmethod
    def untrained(cls, **options: Any) -> Self:
        reader = cls(**options)
        reader.network = reader._new_network()
        return reader

    @property
    def is_trained(self) -> bool:
        return bool(self.network.view_weights.weight.any())

    @property
    def reads_whole_texts(self) -> bool:
        return True

    @property
    def skips_shared_sentences(self) -> bool:
        return self.config.passages

    @property
    def prior(self) -> Literal["examples"] | None:
        return "examples" if self.config.prior == "examples" else None

    @classmethod
    def default(cls) -> Self:
        return cls.from_pretrained(SHIPPED)

    def fit(self, lm: LM, examples: Examples) -> ReaderState:
        check_size(len(examples), len(examples.class_queries))
        featuriser = Featuriser.choose(lm, examples, self._context(lm), self.config.context_tokens)
        rows, weights = without_copies(examples)
        if len(examples.targets[rows].unique()) < len(examples.targets.unique()):
            raise ValueError("Every class needs an example with a weight above 0.")
        wordings = featuriser.of_queries(lm, examples.class_queries)
        features = featuriser.of_examples(lm, examples, rows)
        if features.has_embeddings and self.config.views == FORMAT_1_VIEWS:
            lm.warn_once("This saved reader makes no use of an encoder. For one that does, pass aggregator='reader'.")
        targets = _targets(examples)[rows]
        state = self.fit_features(featuriser, features, targets, weights, wordings)
        state = self._for_traffic(state, weights, Traffic.of(lm, examples, state.passages, targets, weights), examples)
        sample = off_topic_sample(examples, state.passages.splitter)
        off_topic = featuriser.of_queries(lm, list(map(Query, sample))) if sample else None
        taught = AdapterBlend.of(self.config.taught, examples.wordings, targets)
        if taught and taught.threshold is not None:
            state = replace(state, threshold=taught.threshold)
        return replace(state, taught=taught, off_topic=off_topic, rows=tuple(feature_rows(examples)))

    def forward(self, lm: LM, state: ReaderState, queries: Sequence[Query]) -> Tensor:
        return self._answer(lm, state, lambda: [state], queries).logits[:, 0]

    def assess(self, lm: LM, state: ReaderState, queries: Sequence[Query]) -> Assessment:
        logits, scope, similarity = self._answer(lm, state, lambda: [state], queries, assessed=True)
        return Assessment(logits[:, 0], scope, similarity[:, list(state.rows)])

    def summarise_unlabelled(self, state: ReaderState) -> dict[str, Tensor]:
        return state.traffic.summary() if state.traffic else {}

    def threshold(self, state: ReaderState) -> float:
        return state.threshold

    def reweighted(self, lm: LM, state: ReaderState, examples: Examples, weights: Tensor) -> Reweighted:
        """On the fit's latents. Exact in the zero_shot context; in the others, the LM still sees every example."""

        @lru_cache(maxsize=MAX_KEPT_STATES if len(weights) <= MAX_KEPT_STATES else 0)
        def refit(index: int) -> ReaderState:
            rows, merged = without_copies(replace(examples, weights=weights[index]))
            features, targets = state.features[[state.rows[row] for row in rows]], _targets(examples)[rows]
            other = self.fit_features(state.featuriser, features, targets, merged, state.wordings)
            other = self._for_traffic(other, merged, state.traffic, examples)
            return replace(
                other, features=state.features, scores=state.scores, passages=state.passages
            )  # which frees the copies

        return lambda queries: self._answer(lm, state, lambda: map(refit, range(len(weights))), queries).logits

    def fit_features(
        self, featuriser: Featuriser, features: Features, targets: Tensor, weights: Tensor, wordings: Features
    ) -> ReaderState:
        """The part of `fit` that needs no LM. `targets` are classes, or label sets."""
        views, scores = ProbeEnsemble.fit(self.views, features, targets, weights, wordings)
        weighing = self.weigh(scores, targets, weights)
        splitter = Splitter.like(features.texts) if self.config.passages else Splitter()
        return ReaderState(
            **vars(weighing),
            featuriser=featuriser,
            views=views,
            features=features,
            targets=targets,
            wordings=wordings,
            scores=scores,
            passages=PassageReader(featuriser, splitter, views, partial(self._logits, weighing, views), features),
            known=agreed_labels(features.texts, targets) if self.config.exact_matches else {},
            log_prior=torch.zeros_like(weighing.bias),
            fixed_weights=self.network.fixed_weights,
        )

    def weigh(self, scores: Tensor, targets: Tensor, weights: Tensor) -> Weighing:
        """From the examples' leave-one-out scores. Training on cached latents starts here."""
        if targets.ndim == 2:
            coef, intercepts, threshold = multi_label.weigh(self.views, scores, targets, weights)
            return Weighing(None, -intercepts, coef, threshold)
        state = Weighing(
            self.network.remember(scores, targets, weights),
            size_bias(targets, weights),
            scores.new_zeros(len(self.views)),
            threshold=0.0,
        )
        if len(targets) < adaptation.MIN_EXAMPLES:
            return state
        balanced = shares(weights, targets) * weights.sum()
        sample = [part[: adaptation.MAX_EXAMPLES] for part in (scores, targets, balanced)]
        return replace(state, corrections=adaptation.view_corrections(self.read(state, sample[0]), *sample))

    def read(self, state: Weighing, scores: Tensor) -> Tensor:
        """Logits [texts, classes] from the views' scores [texts, classes, views]."""
        logits = scores @ state.corrections - state.bias
        if state.memory is None:
            return logits
        parts = scores.split(CELLS_PER_PASS // scores.shape[1])
        return torch.cat([self.network(state.memory, part) for part in parts]) + logits

    def choices(self, state: ReaderState) -> dict[str, Any]:
        return {"context": state.context}

    def passes_per_query(self, state: ReaderState, examples: int) -> int:
        return state.featuriser.passes

    def _answer(
        self,
        lm: LM,
        state: ReaderState,
        variants: Callable[[], Iterable[ReaderState]],
        queries: Sequence[Query],
        assessed: bool = False,
    ) -> Assessment:
        """With logits [queries, variants of the state, classes]. The rest is empty unless `assessed`."""
        texts, several = [query.fields for query in queries], state.views.multilabel
        parts = []
        for reading in state.passages.read(lm, texts):
            features, logits, log_priors, known = reading.features, [], [], []
            for variant in variants():
                scores = variant.views.score(features)
                own = self.read(variant, scores)
                logits.append(
                    state.taught.joined(own, state.views.shifted(features).label_scores) if state.taught else own
                )
                log_priors.append(variant.log_prior)
                known.append(variant.known)
            judged = state.assessed(features, scores) if assessed else (logits[0][:, 0], logits[0][:, :0])
            parts.append(reading.combined(Assessment(torch.stack(logits, 1), *judged), several))
        whole = Assessment(*map(torch.cat, zip(*parts, strict=True)))
        finals = zip((whole.logits + torch.stack(log_priors)).unbind(1), known, strict=True)
        stuck = torch.stack([with_known(own, texts, labels, several) for own, labels in finals], 1)
        if several:
            return Assessment(stuck, 1 - (-stuck[:, 0]).sigmoid().prod(1), whole.similarity)
        floor = whole.scope.new_tensor([text in state.known for text in texts])
        scope = (self.config.scope_scale * whole.scope + self.config.scope_bias).sigmoid()
        return Assessment(stuck, scope.maximum(floor), whole.similarity)

    def _for_traffic(
        self, state: ReaderState, weights: Tensor, traffic: Traffic | None, examples: Examples
    ) -> ReaderState:
        """With the prior, and with what unlabelled texts have shown."""
        if isinstance(examples.prior, Tensor) and state.targets.ndim == 1:
            state = replace(state, log_prior=examples.prior.log())
        if traffic is None:
            return state
        views = state.views
        if traffic.guessed:
            texts, labels, trust = traffic.guessed
            more = (
                Features.join([state.features, texts]),
                torch.cat([state.targets, labels]),
                torch.cat([weights, trust]),
            )
            views = ProbeEnsemble.fit(self.views, *more, state.wordings)[0]
        log_prior = traffic.log_prior if isinstance(examples.prior, str) else state.log_prior
        return replace(state, views=replace(views, shift=traffic.shift), log_prior=log_prior, traffic=traffic)

    def _logits(self, weighing: Weighing, views: ProbeEnsemble, features: Features) -> Tensor:
        return self.read(weighing, views.score(features))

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


def _targets(examples: Examples) -> Tensor:
    return examples.targets if examples.label_sets is None else examples.label_sets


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
