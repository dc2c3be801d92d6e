"""The LM's own prediction at the cue."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from batchicl.aggregators.reader.views.base import Lesson, Seen, View


@dataclass(frozen=True)
class Opinion(View):
    name, rank, absolute = "opinion", 2, False
    all_tokens: bool
    """The mean over a label's tokens, rather than its first."""

    @classmethod
    def standard(cls) -> list[Self]:
        return [cls(False), cls(True)]

    def fit(self, lesson: Lesson) -> tuple[tuple[Tensor, Tensor], Tensor]:
        scores = lesson.examples.features.label_scores[:, int(self.all_tokens)]
        # Some LMs are very sure of themselves: scores whose spread is over a nat or so are scaled down.
        scale = (1 + lesson.balanced @ (scores - lesson.balanced @ scores).var(-1, correction=0) / 2).rsqrt()
        bias, left_out = lesson.debiased(scale * scores)
        return (scale, bias), left_out

    def score(self, state: tuple[Tensor, Tensor], texts: Seen) -> Tensor:
        scale, bias = state
        return scale * texts.features.label_scores[:, int(self.all_tokens)] - bias
