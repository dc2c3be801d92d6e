"""A reader's views, fitted to one set of examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from batchicl.aggregators.holdout import shares
from batchicl.aggregators.reader.features import Features
from batchicl.aggregators.reader.views.base import BROAD, ScaledFeatures, SupportSet, View

# Floors that keep identical examples from turning rounding noise into features.
_MIN_VARIANCE, _MIN_LENGTH = 1e-5, 0.1


@dataclass(frozen=True)
class ProbeEnsemble:
    centre: Tensor  # [states, hidden]
    scale: Tensor  # [states, hidden]
    embeddings_centre: Tensor  # [width]
    multilabel: bool = False
    fitted: Sequence[tuple[View, Any] | None] = ()
    """None for a view that does not apply."""
    shift: Features | None = None
    """One row: how real traffic differs from the examples. It is taken off every query."""

    @classmethod
    def fit(
        cls, views: Sequence[View], features: Features, targets: Tensor, weights: Tensor, wordings: Features
    ) -> tuple["ProbeEnsemble", Tensor]:
        """With the examples' leave-one-out scores [examples, classes, views]. `targets` may be label sets."""
        several = targets.ndim == 2
        truth = (targets if several else one_hot(targets, len(wordings))).to(weights)
        balanced, states = shares(weights, None if several else targets), features.states.flatten(1, 2)
        centre = torch.einsum("n,nsh->sh", balanced, states)
        variance = torch.einsum("n,nsh->sh", balanced, (states - centre).square())
        scale = (variance + variance.mean(-1, keepdim=True) + _MIN_VARIANCE / states.shape[-1]).rsqrt()
        probes = cls(centre, scale, balanced @ features.embeddings[:, 0], several)
        support = SupportSet(probes.seen(features), truth, weights, balanced, probes.seen(wordings))
        fits = [view.fit(support) if view.applies(features) else None for view in views]
        probes = replace(probes, fitted=[fit and (view, fit[0]) for view, fit in zip(views, fits, strict=True)])
        return probes, probes.stacked([fit and fit[1] for fit in fits], features)

    def score(self, features: Features) -> Tensor:
        """[queries, classes, views]"""
        texts = self.seen(self.shifted(features))
        return self.stacked([fit and fit[0].score(fit[1], texts) for fit in self.fitted], features)

    def shifted(self, features: Features) -> Features:
        return features - self.shift if self.shift else features

    def points(self, features: Features) -> Tensor:
        """[texts, width] What the broadest views compare."""
        return self.seen(features).chosen(BROAD)

    def standardised(self, features: Features) -> Tensor:
        """[texts, states, hidden] The scale tames the few huge coordinates of a residual stream."""
        return (features.states.flatten(1, 2) - self.centre) * self.scale

    def seen(self, features: Features) -> ScaledFeatures:
        points = self.standardised(features)
        points = points * (points.square().sum(-1, keepdim=True) + _MIN_LENGTH**2 * points.shape[-1]).rsqrt()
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
