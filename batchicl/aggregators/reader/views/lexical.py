"""Ridge regression on a text's own characters or words: for emoji, codes, names and languages that the LM lacks."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from batchicl.aggregators.reader.views.base import BROAD, LOWER, ScaledFeatures, SupportSet, View
from batchicl.aggregators.reader.views.ridge import regress
from batchicl.probes import ngrams


class Fit(NamedTuple):
    texts: ngrams.Index
    coefficients: Tensor  # [examples and wordings, classes]
    coef: Tensor  # [width, classes]


@dataclass(frozen=True)
class LexicalView(View):
    name, rank = "lexical", 3
    terms: Literal["characters", "words"]
    states: list[int] | None = None
    """Latents that join the terms in one regression, along with any encoder's embeddings."""
    penalty: float = 0.3
    wording_weight: float = 1.0

    @classmethod
    def standard(cls) -> list[Self]:
        return [cls("characters"), cls("words"), cls("characters", BROAD, 1.0, 2.0), cls("words", LOWER, 1.0, 1e-3)]

    def fit(self, support: SupportSet) -> tuple[Fit, Tensor]:
        texts = [*support.examples.features.texts, *support.wordings.features.texts]
        index = ngrams.Index(texts, ngrams.words if self.terms == "words" else ngrams.characters)
        points = torch.cat([self._points(support.examples), self._points(support.wordings)])
        kernel = index.cosines().to(points) + points @ points.T
        coefficients, loo_scores = regress(support, kernel, self.penalty, self.wording_weight)
        return Fit(index, coefficients, points.T @ coefficients), loo_scores

    def score(self, state: Fit, texts: ScaledFeatures) -> Tensor:
        cosines = state.texts.cosines(texts.features.texts).to(state.coefficients)
        return (cosines + 1) @ state.coefficients + self._points(texts) @ state.coef

    def _points(self, texts: ScaledFeatures) -> Tensor:
        return torch.cat([texts.chosen(self.states), texts.embeddings], 1) if self.states else texts.embeddings[:, :0]
