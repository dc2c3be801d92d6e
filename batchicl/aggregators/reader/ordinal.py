"""Ordered classes, such as ratings: a text between 1 and 5 is more likely a 3 than the classes' own scores say."""

from dataclasses import dataclass

import torch
from torch import Tensor

# A class's logit loses this multiple of its squared distance from the expected rank, over the number of classes. It was
# chosen on tuning tasks of 3 to 7 ratings.
PULL = 2.0
# Numbers count as ordered above this correlation. On those tasks, true orders had 0.36 to 0.62, and most shuffled ones
# had less than this.
MIN_CORRELATION = 0.3


@dataclass(frozen=True)
class OrdinalScale:
    """A scale puts the classes in order, and pulls a text's logits towards its expected rank."""

    ranks: Tensor
    """The ranks [classes] give each class's place, from 0."""
    is_stated: bool
    """If false, the order comes only from labels that are numbers, which may be mere ids."""

    def __call__(self, logits: Tensor) -> Tensor:
        """Lower each of the logits [texts, classes] by its class's squared distance from the text's expected rank."""
        expected = (logits.softmax(1) * self.ranks).sum(1, keepdim=True)
        return logits - PULL * (self.ranks - expected).square() / len(self.ranks)

    @torch.no_grad()
    def is_borne_out(self, loo_logits: Tensor, targets: Tensor) -> bool:
        """Tell whether, among the examples, a wrong class scores higher the nearer it is to the right one."""
        distances = (self.ranks - self.ranks[targets, None]).abs()  # [examples, classes]
        logits_and_nearness = torch.stack([loo_logits, -distances])
        of_wrong = logits_and_nearness[:, distances > 0].unflatten(1, (len(targets), -1))  # [2, examples, classes - 1]
        centred = of_wrong - of_wrong.mean(2, keepdim=True)
        return bool(torch.corrcoef(centred.flatten(1))[0, 1] > MIN_CORRELATION)
