"""What an LM that was adapted to the task says by itself, joined with what the reader makes of its latents."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from batchicl.format.schema import check_shape

_NUMBER = int | float
_SHAPE = {"biases": [(str, _NUMBER)], "reader": _NUMBER, "own": _NUMBER, "threshold": _NUMBER | None}


@dataclass(frozen=True)
class AdapterBlend:
    """An adapter has memorised the rows that it was trained on, so their leave-one-out scores cannot tell how far to
    trust either answer. Training sets these weights on held-out rows."""

    known: Tensor
    """[classes] Whether the adapter was trained on the class."""
    biases: Tensor  # [classes]
    reader: float
    own: float
    threshold: float | None
    """Only with several labels."""

    @staticmethod
    def check(record: dict[str, Any]) -> None:
        check_shape(record, _SHAPE, "The reader's option 'taught'")

    @classmethod
    def of(cls, record: dict[str, Any] | None, wordings: Sequence[str], targets: Tensor) -> "AdapterBlend | None":
        """None unless these examples are of the task that was trained."""
        biases = dict(record["biases"]) if record else {}
        known = [wording in biases for wording in wordings]
        if not record or sum(known) < 2 or (record["threshold"] is None) != (targets.ndim == 1):
            return None
        values = [known, [float(biases.get(wording, 0)) for wording in wordings]]
        tensors = (torch.tensor(part, device=targets.device) for part in values)
        return cls(next(tensors), next(tensors), record["reader"], record["own"], record["threshold"])

    def joined(self, logits: Tensor, label_scores: Tensor) -> Tensor:
        """[texts, classes] A class that came after training is left to the reader."""
        both = self.reader * logits + self.own * own_logits(label_scores, self.biases)
        if self.threshold is None:
            before, after = (part.masked_fill(~self.known, -torch.inf).logsumexp(1, True) for part in (logits, both))
            both = both + before - after
        return torch.where(self.known, both, logits)


def own_logits(label_scores: Tensor, biases: Tensor) -> Tensor:
    """[texts, classes] What the adapter is trained on: the mean over a label's tokens, at the cue."""
    return label_scores[:, 1] + biases
