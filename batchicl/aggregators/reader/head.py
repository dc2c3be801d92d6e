"""The reader's head, which fits and scores on features. It needs no LM, so refitting costs no passes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from batchicl.aggregators.probes import Scaler
from batchicl.aggregators.reader.combiner import ViewCombiner
from batchicl.aggregators.reader.features import BROAD, Features, LabelledFeatures
from batchicl.aggregators.reader.mixture import Mixture
from batchicl.aggregators.reader.network import ReaderNetwork
from batchicl.aggregators.reader.ordinal import OrdinalScale
from batchicl.aggregators.reader.views import Recall, ScaledFeatures, SupportSet, View, afresh

# Floors that keep identical examples from turning rounding noise into features.
_MIN_VARIANCE, _MIN_LENGTH = 1e-5, 0.1


@dataclass(frozen=True)
class ProbeEnsemble:
    """The views, fitted to one set of examples."""

    scaler: Scaler
    embeddings_centre: Tensor  # [width]
    multilabel: bool = False
    fitted: Sequence[tuple[View, Any] | None] = ()
    """None for a view that does not apply."""

    @classmethod
    def fit(
        cls, views: Sequence[View], examples: LabelledFeatures, cached: Recall = afresh
    ) -> tuple["ProbeEnsemble", Tensor]:
        """With the examples' leave-one-out scores [examples, classes, views]."""
        features, _, weights, wordings, _ = examples
        truth = examples.truth
        balanced = examples.balanced
        states = features.states.flatten(1, 2)
        scaler = Scaler.fit(states, balanced, _MIN_VARIANCE / states.shape[-1])
        probes = cls(scaler, balanced @ features.embeddings[:, 0], examples.multilabel)
        support = SupportSet(probes.scaled(features), truth, weights, balanced, probes.scaled(wordings), {}, cached)
        fits = [view.fit(support) if view.applies(features) else None for view in views]
        probes = replace(probes, fitted=[fit and (view, fit[0]) for view, fit in zip(views, fits, strict=True)])
        return probes, probes.stacked([fit and fit[1] for fit in fits], features)

    def score(self, features: Features) -> Tensor:
        """[queries, classes, views]"""
        texts = self.scaled(features)
        return self.stacked([fit and fit[0].score(fit[1], texts) for fit in self.fitted], features)

    def points(self, features: Features) -> Tensor:
        """[texts, width] What the broadest views compare."""
        return self.scaled(features).chosen(BROAD)

    def standardised(self, features: Features) -> Tensor:
        """[texts, states, hidden]"""
        return self.scaler(features.states.flatten(1, 2))

    def scaled(self, features: Features) -> ScaledFeatures:
        points = self.standardised(features)
        factors = (points.norm(dim=-1, keepdim=True).square() + _MIN_LENGTH**2 * points.shape[-1]).rsqrt()
        points = points * factors if points.requires_grad else points.mul_(factors)  # they may fill hundreds of MB
        embeddings = features.embeddings[:, 0] - self.embeddings_centre
        return ScaledFeatures(
            features, points, embeddings * (embeddings.square().sum(-1, keepdim=True) + _MIN_LENGTH**2).rsqrt()
        )

    def stacked(self, scores: Sequence[Tensor | None], features: Features) -> Tensor:
        """Each view's scores are centred, except where their level tells how many labels a text has."""
        silent = torch.zeros_like(features.label_scores[:, 0])
        stacked = torch.stack([silent if each is None else each for each in scores], -1)
        levels = stacked.mean(1, keepdim=True)
        if self.multilabel:
            levels = levels * levels.new_tensor([not (fit and fit[0].absolute) for fit in self.fitted])
        return stacked - levels


class BlendRecord(BaseModel):
    """The reader's option `adapter_blend`."""

    biases: list[tuple[str, float]]
    """For each wording that the adapter was trained on."""
    reader: float
    lm: float
    """The weight of the LM's own label scores."""
    threshold: float | None
    """Only for multi-label tasks."""


@dataclass(frozen=True)
class AdapterBlend:
    """A weighted sum of the reader's logits and the label scores of an LM that was adapted to the task.

    The adapter overfits its training rows, so training fits the two weights on held-out rows.
    """

    record: BlendRecord
    trained: Tensor
    """[classes] Whether the adapter was trained on the class."""
    biases: Tensor  # [classes]

    @classmethod
    def of(cls, option: dict[str, Any] | None, wordings: Sequence[str], targets: Tensor) -> "AdapterBlend | None":
        """None unless these examples are of the task that was trained."""
        if option is None:
            return None
        biases = dict((record := BlendRecord(**option)).biases)
        trained = [wording in biases for wording in wordings]
        if sum(trained) < 2 or (record.threshold is None) != (targets.ndim == 1):
            return None
        values = [biases.get(wording, 0.0) for wording in wordings]
        return cls(record, torch.tensor(trained, device=targets.device), torch.tensor(values, device=targets.device))

    def __call__(self, logits: Tensor, label_scores: Tensor) -> Tensor:
        """[texts, classes] A class that came after training is left to the reader."""
        both = self.record.reader * logits + self.record.lm * label_logits(label_scores, self.biases)
        if self.record.threshold is None:
            before, after = (part.masked_fill(~self.trained, -torch.inf).logsumexp(1, True) for part in (logits, both))
            both = both + before - after
        return torch.where(self.trained, both, logits)


def label_logits(label_scores: Tensor, biases: Tensor) -> Tensor:
    """[texts, classes] What the adapter is trained on: the mean over a label's tokens, at the cue."""
    return label_scores[:, 1] + biases


@dataclass(frozen=True)
class Head:
    """The views score a text, the combiner weighs them, and any mixture's or adapter's scores join the result."""

    probes: ProbeEnsemble
    combiner: ViewCombiner
    scale: OrdinalScale | None = None
    blend: AdapterBlend | None = None
    mixture: Mixture | None = None
    mixture_weight: float = 0.0

    @classmethod
    def fit(
        cls, views: Sequence[View], network: ReaderNetwork, examples: LabelledFeatures, cached: Recall = afresh
    ) -> tuple["Head", Tensor]:
        """With the examples' leave-one-out scores [examples, classes, views]."""
        probes, loo_scores = ProbeEnsemble.fit(views, examples, cached)
        combiner = ViewCombiner.fit(network, views, loo_scores, examples.targets, examples.weights)
        scale = examples.scale
        if scale and not (scale.is_stated or scale.is_borne_out(combiner.fixed(loo_scores), examples.targets)):
            scale = None
        return cls(probes, combiner, scale), loo_scores

    def refitted(self, other: "Head") -> "Head":
        """With the `other`'s probes and combiner, and all that came from unlabelled texts or from an adapter."""
        return replace(self, probes=other.probes, combiner=other.combiner, scale=other.scale)

    def logits(self, features: Features, scores: Tensor | None = None) -> Tensor:
        """[texts, classes] `scores` are the views', where the caller has them already."""
        logits = self.combiner(self.probes.score(features) if scores is None else scores)
        logits = self.scale(logits) if self.scale else logits
        if self.mixture:
            logits = self.mixture.blend(logits, self.mixture.scores(features), self.mixture_weight)
        return self.blend(logits, features.label_scores) if self.blend else logits

    @property
    def threshold(self) -> float:
        trained = self.blend.record.threshold if self.blend else None
        return self.combiner.threshold if trained is None else trained
