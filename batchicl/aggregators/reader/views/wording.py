"""How like a label's wording a text is."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from batchicl.aggregators.reader.features import Features
from batchicl.aggregators.reader.views.base import ScaledFeatures, States, SupportSet, View, at_cue, averaged


@dataclass(frozen=True)
class LabelSimilarityView(View):
    name, rank, absolute = "wording", 1, False
    states: States

    @classmethod
    def standard(cls) -> list[Self]:
        return [cls(at_cue(6, 7)), cls(averaged(4, 5, 6, 7)), cls("encoder")]

    def applies(self, features: Features) -> bool:
        return self.states != "encoder" or features.has_embeddings

    def fit(self, support: SupportSet) -> tuple[tuple[Tensor, Tensor], Tensor]:
        coef = support.gain * support.wordings.chosen(self.states).T
        bias, loo_scores = support.debiased(support.examples.chosen(self.states) @ coef)
        return (coef, bias), loo_scores

    def score(self, state: tuple[Tensor, Tensor], texts: ScaledFeatures) -> Tensor:
        coef, bias = state
        return texts.chosen(self.states) @ coef - bias
