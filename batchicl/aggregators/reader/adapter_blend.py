"""The blend of the reader's logits with the label scores of an LM whose adapter was trained for the task."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor


class BlendRecord(BaseModel):
    """This record is the reader's option `adapter_blend`, which training sets."""

    biases: list[tuple[str, float]]
    """Each wording that the adapter was trained on has a bias, which is added to its label score."""
    reader: float
    """The reader's logits have this weight."""
    lm: float
    """The LM's own label scores have this weight."""
    threshold: float | None
    """A multi-label task gives a label from this probability on. Other tasks have no threshold."""


@dataclass(frozen=True)
class AdapterBlend:
    """The blend is a weighted sum of the reader's logits and the adapted LM's label scores.

    The adapter overfits its training rows, so training fits the two weights on held-out rows.
    """

    record: BlendRecord
    trained: Tensor
    """This boolean mask [classes] marks the classes that the adapter was trained on."""
    biases: Tensor  # [classes]

    @classmethod
    def of(cls, option: dict[str, Any] | None, wordings: Sequence[str], targets: Tensor) -> "AdapterBlend | None":
        """Return the blend for these classes, or None unless they are of the task that was trained."""
        if option is None:
            return None
        record = BlendRecord(**option)
        bias_of = dict(record.biases)
        trained = [wording in bias_of for wording in wordings]
        was_multilabel = record.threshold is not None
        is_multilabel = targets.ndim == 2
        if sum(trained) < 2 or was_multilabel != is_multilabel:
            return None
        biases = [bias_of.get(wording, 0.0) for wording in wordings]
        return cls(record, torch.tensor(trained, device=targets.device), torch.tensor(biases, device=targets.device))

    def __call__(self, logits: Tensor, label_scores: Tensor) -> Tensor:
        """Return blended logits [texts, classes]. A class that was added after training is left to the reader."""
        blended = self.record.reader * logits + self.record.lm * label_logits(label_scores, self.biases)
        if self.record.threshold is None:
            # The trained classes together keep the probability that the reader gave them.
            blended = blended + self._trained_total(logits) - self._trained_total(blended)
        return torch.where(self.trained, blended, logits)

    def _trained_total(self, logits: Tensor) -> Tensor:
        return logits.masked_fill(~self.trained, -torch.inf).logsumexp(1, keepdim=True)


def trained_wordings(option: dict[str, Any]) -> list[str]:
    """Return the wordings that the adapter was trained on, given the reader's option `adapter_blend`."""
    return [wording for wording, _ in BlendRecord(**option).biases]


def restricted(option: dict[str, Any], wordings: Collection[str]) -> dict[str, Any]:
    """Return the option `adapter_blend` for these wordings only, so that any other class is left to the reader."""
    return option | {"biases": [[wording, bias] for wording, bias in option["biases"] if wording in wordings]}


def label_logits(label_scores: Tensor, biases: Tensor) -> Tensor:
    """Return the logits [texts, classes] that an adapter is trained on: the mean over a label's tokens, plus a bias."""
    return label_scores[:, 1] + biases
