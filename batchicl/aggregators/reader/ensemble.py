"""The ensemble of probes: it standardises features, and scores them with every view."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchicl.aggregators.probes import Scaler
from batchicl.aggregators.reader.features import BROAD, Features, LabelledFeatures
from batchicl.aggregators.reader.support import ScaledFeatures, SolutionCache, SupportSet
from batchicl.aggregators.reader.views import View

# The two floors keep identical examples from turning rounding noise into features. They are rough choices.
# The variance floor is spread over a state's coordinates.
MIN_VARIANCE = 1e-5
# A vector that is much shorter than this share of the usual length is not stretched to unit length.
MIN_LENGTH = 0.1


class Probe(NamedTuple):
    """A probe is a view that has been fitted to one set of examples."""

    view: View
    state: Any  # the fitted values from `View.fit`, such as coefficients


@dataclass(frozen=True)
class ProbeEnsemble:
    """The ensemble holds a probe for each view, all fitted to one set of examples."""

    scaler: Scaler
    embeddings_centre: Tensor  # [width]
    multilabel: bool = False
    fitted: Sequence[Probe | None] = ()
    """There is a probe for each view, or None for a view that does not apply."""

    @classmethod
    def fit(
        cls, views: Sequence[View], examples: LabelledFeatures, solutions: SolutionCache | None = None
    ) -> tuple["ProbeEnsemble", Tensor]:
        """Return the ensemble, and the examples' leave-one-out scores [examples, classes, views]."""
        features = examples.features
        balanced = examples.balanced
        states = features.states.flatten(1, 2)
        scaler = Scaler.fit(states, balanced, floor=MIN_VARIANCE / states.shape[-1])
        ensemble = cls(scaler, balanced @ features.embeddings[:, 0], examples.multilabel)
        support = SupportSet(
            examples=ensemble.scaled(features),
            truth=examples.truth,
            weights=examples.weights,
            balanced=balanced,
            wordings=ensemble.scaled(examples.wordings),
            indexes={},
            solutions=solutions,
        )

        probes: list[Probe | None] = []
        loo_scores: list[Tensor | None] = []
        for view in views:
            if view.applies(features):
                fitted, scores = view.fit(support)
                probes.append(Probe(view, fitted))
                loo_scores.append(scores)
            else:
                probes.append(None)
                loo_scores.append(None)
        ensemble = replace(ensemble, fitted=probes)
        return ensemble, ensemble.stacked(loo_scores, features)

    def score(self, features: Features) -> Tensor:
        """Return every probe's scores, as [texts, classes, views]."""
        texts = self.scaled(features)
        scores = [probe.view.score(probe.state, texts) if probe else None for probe in self.fitted]
        return self.stacked(scores, features)

    def stacked(self, scores: Sequence[Tensor | None], features: Features) -> Tensor:
        """Stack the views' scores as [texts, classes, views], with zeros for a view that gave none.

        Each view's scores are centred over the classes, except where their level tells how many labels a text has.
        """
        silent = torch.zeros_like(features.label_scores[:, 0])
        stacked = torch.stack([silent if each is None else each for each in scores], -1)
        levels = stacked.mean(1, keepdim=True)
        if self.multilabel:
            is_centred = [probe is None or not probe.view.absolute for probe in self.fitted]
            levels = levels * levels.new_tensor(is_centred)
        return stacked - levels

    def standardised(self, features: Features) -> Tensor:
        """Return the texts' states [texts, states, hidden], centred and scaled as the examples' were."""
        return self.scaler(features.states.flatten(1, 2))

    def scaled(self, features: Features) -> ScaledFeatures:
        """Standardise the texts' states and embeddings, and bring each to about unit length."""
        points = self.standardised(features)
        squared_lengths = points.norm(dim=-1, keepdim=True).square()
        factors = (squared_lengths + MIN_LENGTH**2 * points.shape[-1]).rsqrt()
        if points.requires_grad:
            points = points * factors
        else:
            points.mul_(factors)  # in place, since the points may fill hundreds of MB
        embeddings = features.embeddings[:, 0] - self.embeddings_centre
        embeddings = embeddings * (embeddings.square().sum(-1, keepdim=True) + MIN_LENGTH**2).rsqrt()
        return ScaledFeatures(features, points, embeddings)

    def points(self, features: Features) -> Tensor:
        """Return points [texts, width] whose dot product is the mean cosine of two texts' broad states."""
        return self.scaled(features).chosen(BROAD)
