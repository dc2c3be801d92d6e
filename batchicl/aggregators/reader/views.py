"""Views: several cheap opinions on a text's class. They are scores, so they mean the same for every LM."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from batchicl.aggregators.holdout import shares
from batchicl.aggregators.reader import ridge
from batchicl.aggregators.reader.features import BANDS, Features


def _cue(*bands: int) -> tuple[int, ...]:
    return bands


def _mean(*bands: int) -> tuple[int, ...]:
    return tuple(BANDS + 1 + band for band in bands)


class Ridge(NamedTuple):
    states: tuple[int, ...]
    """Which of the flattened (pooling, band) states it compares. Band 8 is the last block."""
    penalty: float = 0.3
    wording_weight: float = 2.0
    """How many examples a label's wording counts as."""


_BROAD = _cue(5, 6, 6, 7, 7) + _mean(2, 4, 6, 7)
RIDGES = (
    *map(Ridge, (_cue(3, 4), _cue(5), _cue(6), _cue(7, 8), _mean(0, 1), _mean(2, 3, 4), _mean(5, 6, 7))),
    Ridge(_BROAD, penalty=0.1),
    Ridge(_BROAD, penalty=3.0),
    Ridge(_BROAD, wording_weight=1e-3),  # for labels whose wording means nothing
)
WORDING_SIMILARITIES = (_cue(6, 7), _mean(4, 5, 6, 7))
NUM_VIEWS = len(RIDGES) + len(WORDING_SIMILARITIES) + 2  # and the LM's two label scores

# Floors that keep identical examples from turning rounding noise into features.
_MIN_VARIANCE, _MIN_LENGTH = 1e-5, 0.1


@dataclass(frozen=True)
class Views:
    """Every view is linear in the standardised features, so a query costs the same for any number of examples."""

    centre: Tensor  # [states, hidden]
    scale: Tensor  # [states, hidden]
    slopes: list[tuple[tuple[int, ...], Tensor]]  # for each view of the states, which ones, and [their width, classes]
    label_scale: Tensor  # [2, 1]
    offsets: Tensor  # [classes, views]

    @classmethod
    def fit(cls, features: Features, targets: Tensor, weights: Tensor, wordings: Tensor) -> tuple["Views", Tensor]:
        """The views, and the examples' leave-one-out scores [examples, classes, views]."""
        count, classes = len(targets), len(wordings)
        balanced = shares(weights, targets)
        states = features.states.flatten(1, 2)
        centre = torch.einsum("n,nsh->sh", balanced, states)
        variance = torch.einsum("n,nsh->sh", balanced, (states - centre).square())
        scale = (variance + variance.mean(-1, keepdim=True) + _MIN_VARIANCE / states.shape[-1]).rsqrt()
        # Each label's wording joins the examples, as one more of its class.
        points = _standardised(torch.cat([states, wordings.flatten(1, 2)]), centre, scale)
        wanted = one_hot(torch.cat([targets, torch.arange(classes).to(targets)])).float() - 1 / classes
        # Ridge scores shrink as classes are added. This keeps them near the size of logits.
        gain = 3 * classes**0.5

        slopes, offsets, scores = [], [], []
        for view in RIDGES:
            chosen = _chosen(points, view.states)
            row_weights = torch.cat([balanced * weights.sum(), weights.new_full((classes,), view.wording_weight)])
            coefficients, left_out = ridge.fit(chosen @ chosen.T + 1, gain * wanted, view.penalty / row_weights)
            slopes.append((view.states, chosen.T @ coefficients))
            offsets.append(coefficients.sum(0))  # the intercept, from the 1 in the kernel
            scores.append(left_out[:count])

        opinions = []  # which use no labels, only the examples' mean
        for which in WORDING_SIMILARITIES:
            chosen = _chosen(points, which)
            slopes.append((which, gain * chosen[count:].T))
            opinions.append(chosen[:count] @ slopes[-1][1])
        # Some LMs are very sure of themselves: scores whose spread is over a nat or so are scaled down.
        deviations = features.label_scores - torch.einsum("n,nkc->kc", balanced, features.label_scores)
        label_scale = (1 + balanced @ deviations.var(-1, correction=0) / 2).rsqrt()[:, None]
        for opinion in (*opinions, *(features.label_scores * label_scale).unbind(1)):
            offsets.append(-balanced @ opinion)
            scores.append((opinion + offsets[-1]) / (1 - balanced[:, None]))  # less the mean of the others
        return cls(centre, scale, slopes, label_scale, torch.stack(offsets, -1)), _centred(torch.stack(scores, -1))

    def score(self, features: Features) -> Tensor:
        """[queries, classes, views]"""
        points = _standardised(features.states.flatten(1, 2), self.centre, self.scale)
        scores = [_chosen(points, which) @ slope for which, slope in self.slopes]
        scores += (features.label_scores * self.label_scale).unbind(1)
        return _centred(torch.stack(scores, -1) + self.offsets)

    def points(self, features: Features) -> Tensor:
        """[texts, width] What the broadest views compare."""
        return _chosen(_standardised(features.states.flatten(1, 2), self.centre, self.scale), _BROAD)


def _standardised(states: Tensor, centre: Tensor, scale: Tensor) -> Tensor:
    """Of about unit length, with the few huge coordinates of a residual stream tamed."""
    points = (states - centre) * scale
    return points * (points.square().sum(-1, keepdim=True) + _MIN_LENGTH**2 * points.shape[-1]).rsqrt()


def _chosen(points: Tensor, which: tuple[int, ...]) -> Tensor:
    """Side by side, so that a dot product is the mean of their cosines."""
    return points[:, list(which)].flatten(1) / len(which) ** 0.5


def _centred(scores: Tensor) -> Tensor:
    return scores - scores.mean(1, keepdim=True)
