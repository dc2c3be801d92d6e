"""A reader's views, fitted to one set of examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from batchicl.aggregators.holdout import shares
from batchicl.aggregators.reader.features import Features
from batchicl.aggregators.reader.views.base import BROAD, Lesson, Seen, View

# Floors that keep identical examples from turning rounding noise into features.
_MIN_VARIANCE, _MIN_LENGTH = 1e-5, 0.1


@dataclass(frozen=True)
class Panel:
    centre: Tensor  # [states, hidden]
    scale: Tensor  # [states, hidden]
    fitted: Sequence[tuple[View, Any]] = ()

    @classmethod
    def fit(
        cls, views: Sequence[View], features: Features, targets: Tensor, weights: Tensor, wordings: Features
    ) -> tuple["Panel", Tensor]:
        """With the examples' leave-one-out scores [examples, classes, views]."""
        balanced, states = shares(weights, targets), features.states.flatten(1, 2)
        centre = torch.einsum("n,nsh->sh", balanced, states)
        variance = torch.einsum("n,nsh->sh", balanced, (states - centre).square())
        panel = cls(centre, (variance + variance.mean(-1, keepdim=True) + _MIN_VARIANCE / states.shape[-1]).rsqrt())
        lesson = Lesson(panel._seen(features), targets, weights, balanced, panel._seen(wordings))
        fits, scores = zip(*(view.fit(lesson) for view in views), strict=True)
        return replace(panel, fitted=list(zip(views, fits, strict=True))), _centred(scores)

    def score(self, features: Features) -> Tensor:
        """[queries, classes, views]"""
        texts = self._seen(features)
        return _centred([view.score(state, texts) for view, state in self.fitted])

    def points(self, features: Features) -> Tensor:
        """[texts, width] What the broadest views compare."""
        return self._seen(features).chosen(BROAD)

    def _seen(self, features: Features) -> Seen:
        # The scale tames the few huge coordinates of a residual stream.
        points = (features.states.flatten(1, 2) - self.centre) * self.scale
        return Seen(
            features, points * (points.square().sum(-1, keepdim=True) + _MIN_LENGTH**2 * points.shape[-1]).rsqrt()
        )


def _centred(scores: Sequence[Tensor]) -> Tensor:
    stacked = torch.stack(list(scores), -1)
    return stacked - stacked.mean(1, keepdim=True)
