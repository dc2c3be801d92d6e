"""Ridge regression on a text's own characters or words: for emoji, codes, names and languages that the LM lacks."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from batchicl.aggregators.reader import terms
from batchicl.aggregators.reader.views.base import BROAD, LOWER, Lesson, Seen, View
from batchicl.aggregators.reader.views.ridge import regress


class Fit(NamedTuple):
    texts: terms.Index
    coefficients: Tensor  # [examples and wordings, classes]
    slopes: Tensor  # [width, classes]


@dataclass(frozen=True)
class Lexical(View):
    name, rank = "lexical", 3
    terms: Literal["characters", "words"]
    states: list[int] | None = None
    """Latents that join the terms in one regression, along with any encoder's embeddings."""
    penalty: float = 0.3
    wording_weight: float = 1.0

    @classmethod
    def standard(cls) -> list[Self]:
        return [cls("characters"), cls("words"), cls("characters", BROAD, 1.0, 2.0), cls("words", LOWER, 1.0, 1e-3)]

    def fit(self, lesson: Lesson) -> tuple[Fit, Tensor]:
        texts = [*lesson.examples.features.texts, *lesson.wordings.features.texts]
        index = terms.Index(texts, terms.words if self.terms == "words" else terms.characters)
        points = torch.cat([self._points(lesson.examples), self._points(lesson.wordings)])
        kernel = index.cosines().to(points) + points @ points.T
        coefficients, left_out = regress(lesson, kernel, self.penalty, self.wording_weight)
        return Fit(index, coefficients, points.T @ coefficients), left_out

    def score(self, state: Fit, texts: Seen) -> Tensor:
        cosines = state.texts.cosines(texts.features.texts).to(state.coefficients)
        return (cosines + 1) @ state.coefficients + self._points(texts) @ state.slopes

    def _points(self, texts: Seen) -> Tensor:
        return torch.cat([texts.chosen(self.states), texts.embeddings], 1) if self.states else texts.embeddings[:, :0]
