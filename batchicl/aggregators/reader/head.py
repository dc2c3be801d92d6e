"""The reader's head, which maps features to logits. It needs no LM, so fitting it again costs no passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from batchicl.aggregators.reader.adapter_blend import AdapterBlend
from batchicl.aggregators.reader.combiner import ViewCombiner
from batchicl.aggregators.reader.doubtful import weigh_taught
from batchicl.aggregators.reader.ensemble import ProbeEnsemble
from batchicl.aggregators.reader.features import Features, LabelledFeatures
from batchicl.aggregators.reader.mixture import FittedMixture
from batchicl.aggregators.reader.network import ReaderNetwork
from batchicl.aggregators.reader.ordinal import OrdinalScale
from batchicl.aggregators.reader.support import SolutionCache
from batchicl.aggregators.reader.views import View


@dataclass(frozen=True)
class Head:
    """In a head, the probes score a text and the combiner weighs them. The other three parts may adjust the result."""

    probes: ProbeEnsemble
    combiner: ViewCombiner
    scale: OrdinalScale | None = None
    mixture: FittedMixture | None = None
    blend: AdapterBlend | None = None

    @classmethod
    def fit(
        cls,
        views: Sequence[View],
        network: ReaderNetwork,
        examples: LabelledFeatures,
        solutions: SolutionCache | None = None,
    ) -> tuple["Head", Tensor]:
        """Return a head without a mixture or a blend, and the leave-one-out scores [examples, classes, views]."""
        examples = weigh_taught(examples)
        probes, loo_scores = ProbeEnsemble.fit(views, examples, solutions)
        combiner = ViewCombiner.fit(network, views, loo_scores, examples.targets, examples.weights)
        scale = examples.scale
        if scale and not scale.is_stated and not scale.is_borne_out(combiner.fixed(loo_scores), examples.targets):
            scale = None
        return cls(probes, combiner, scale), loo_scores

    def logits(self, features: Features, scores: Tensor | None = None) -> Tensor:
        """Return logits [texts, classes]. A caller that already has the probes' `scores` may pass them."""
        if scores is None:
            scores = self.probes.score(features)
        logits = self.combiner(scores)
        if self.scale:
            logits = self.scale(logits)
        if self.mixture:
            logits = self.mixture.blend(logits, self.mixture.scores(features))
        if self.blend:
            logits = self.blend(logits, features.label_scores)
        return logits

    def refitted(self, other: "Head") -> "Head":
        """Return a head with all that `other` learned from its examples, and with this one's mixture and blend."""
        return replace(other, mixture=self.mixture, blend=self.blend)

    @property
    def threshold(self) -> float:
        """A multi-label task has this decision threshold."""
        if self.blend and self.blend.record.threshold is not None:
            return self.blend.record.threshold
        return self.combiner.threshold

    @property
    def mixture_weight(self) -> float:
        """The mixture's scores count this much against the combiner's logits. It is 0 without a mixture."""
        return self.mixture.weight if self.mixture else 0.0


FitHead = Callable[[LabelledFeatures], tuple[Head, Tensor]]
"""A `FitHead` is `Head.fit` with a reader's views and network already chosen."""
