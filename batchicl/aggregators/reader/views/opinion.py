"""The LM's own prediction at the cue."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from batchicl.aggregators.reader.views.base import ScaledFeatures, SupportSet, View


@dataclass(frozen=True)
class LabelLogProbView(View):
    name, rank, absolute = "opinion", 2, False
    all_tokens: bool
    """The mean over a label's tokens, rather than its first."""

    @classmethod
    def standard(cls) -> list[Self]:
        return [cls(False), cls(True)]

    def fit(self, support: SupportSet) -> tuple[tuple[Tensor, Tensor], Tensor]:
        scores = support.examples.features.label_scores[:, int(self.all_tokens)]
        # Some LMs are very sure of themselves: scores whose spread is over a nat or so are scaled down.
        scale = (1 + support.balanced @ (scores - support.balanced @ scores).var(-1, correction=0) / 2).rsqrt()
        bias, loo_scores = support.debiased(scale * scores)
        return (scale, bias), loo_scores

    def score(self, state: tuple[Tensor, Tensor], texts: ScaledFeatures) -> Tensor:
        scale, bias = state
        return scale * texts.features.label_scores[:, int(self.all_tokens)] - bias
