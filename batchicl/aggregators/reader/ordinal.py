"""Ordered classes, such as ratings: a text between 1 and 5 is more likely a 3 than the classes' own scores say."""

from dataclasses import dataclass

import torch
from torch import Tensor

# Both were chosen on tuning tasks of 3 to 7 ratings. There, true orders had correlations of 0.36 to 0.62, and most
# shuffled ones less than this.
PULL, MIN_CORRELATION = 2.0, 0.3


@dataclass(frozen=True)
class OrdinalScale:
    ranks: Tensor
    """[classes] Each one's place, from 0."""
    is_stated: bool
    """If not, the labels are numbers, which may be no more than ids."""

    def __call__(self, logits: Tensor) -> Tensor:
        """[texts, classes] Each class loses by its squared distance from the text's expected rank."""
        expected = (logits.softmax(1) * self.ranks).sum(1, keepdim=True)
        return logits - PULL * (self.ranks - expected).square() / len(self.ranks)

    @torch.no_grad()
    def is_borne_out(self, loo_logits: Tensor, targets: Tensor) -> bool:
        """Whether, for the examples, a wrong class scores higher the nearer it is to the right one."""
        distances = (self.ranks - self.ranks[targets, None]).abs()  # [examples, classes]
        pair = torch.stack([loo_logits, -distances])[:, distances > 0].unflatten(1, (len(targets), -1))
        return bool(torch.corrcoef((pair - pair.mean(2, keepdim=True)).flatten(1))[0, 1] > MIN_CORRELATION)
