"""How like a label's wording a text is."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from batchicl.aggregators.reader.features import Features
from batchicl.aggregators.reader.views.base import Lesson, Seen, States, View, at_cue, averaged


@dataclass(frozen=True)
class Wording(View):
    name, rank, absolute = "wording", 1, False
    states: States

    @classmethod
    def standard(cls) -> list[Self]:
        return [cls(at_cue(6, 7)), cls(averaged(4, 5, 6, 7)), cls("encoder")]

    def applies(self, features: Features) -> bool:
        return self.states != "encoder" or features.has_embeddings

    def fit(self, lesson: Lesson) -> tuple[tuple[Tensor, Tensor], Tensor]:
        slopes = lesson.gain * lesson.wordings.chosen(self.states).T
        bias, left_out = lesson.debiased(lesson.examples.chosen(self.states) @ slopes)
        return (slopes, bias), left_out

    def score(self, state: tuple[Tensor, Tensor], texts: Seen) -> Tensor:
        slopes, bias = state
        return texts.chosen(self.states) @ slopes - bias
