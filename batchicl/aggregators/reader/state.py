"""What the reader keeps from a fit."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from batchicl.aggregators.reader.distinct import Known
from batchicl.aggregators.reader.features import Features, Featuriser
from batchicl.aggregators.reader.network import SupportKV
from batchicl.aggregators.reader.ood import OODScorer
from batchicl.aggregators.reader.panel import ProbeEnsemble
from batchicl.aggregators.reader.passages import PassageReader
from batchicl.aggregators.reader.shift import Traffic
from batchicl.aggregators.reader.taught import AdapterBlend
from batchicl.protocol import Context


@dataclass(frozen=True)
class Weighing:
    """How the views' scores become logits, for one set of examples."""

    memory: SupportKV | None
    """The network's. With several labels it has no part."""
    bias: Tensor  # [classes]
    corrections: Tensor  # [views]
    threshold: float


@dataclass(frozen=True)
class ReaderState(Weighing):
    featuriser: Featuriser
    views: ProbeEnsemble
    features: Features
    """Of the distinct examples. They are kept so that reweighting needs no LM."""
    targets: Tensor
    """Of those: classes, or label sets."""
    wordings: Features
    scores: Tensor  # [distinct examples, classes, views], leave-one-out
    passages: PassageReader
    known: Known
    log_prior: Tensor  # [classes]
    fixed_weights: Tensor  # [views]
    traffic: Traffic | None = None
    taught: AdapterBlend | None = None
    off_topic: Features | None = None
    rows: tuple[int, ...] = ()
    """Where each example is among the distinct ones."""

    @property
    def context(self) -> Context:
        return self.featuriser.context

    @cached_property
    def scope(self) -> OODScorer:
        """Made when it is first asked for, since most uses need none."""
        examples = self.features, self.targets, self.scores
        return OODScorer.fit(self.views, self.fixed_weights, *examples, self.wordings, self.off_topic)

    @cached_property
    def points(self) -> Tensor:
        """[distinct examples, width] What a query's similarity is measured on."""
        return self.views.points(self.features)

    def assessed(self, texts: Features, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The log-odds of the texts' scope, which several labels leave unused, and their similarity to the examples."""
        scope = scores[:, 0, 0] if self.views.multilabel else self.scope(texts, scores)
        return scope, self.views.points(self.views.shifted(texts)) @ self.points.T
