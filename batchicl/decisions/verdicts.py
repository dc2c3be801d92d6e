"""The answers to some texts."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Verdicts:
    probabilities: np.ndarray  # [texts, classes]
    threshold: float | None = None
    """With several labels, the probability from which each is given."""
    scope: np.ndarray | None = None
    """[texts] The probability that any class fits, if it was assessed."""
    nearest: np.ndarray | None = None
    """[texts, count] The most similar examples, in the caller's numbering."""
    similarity: np.ndarray | None = None  # [texts, count]

    @property
    def chosen(self) -> np.ndarray:
        """[texts, classes] Boolean."""
        if self.threshold is None:
            return self.probabilities.argmax(1)[:, None] == np.arange(self.probabilities.shape[1])
        return self.probabilities >= self.threshold

    @property
    def confidence(self) -> np.ndarray:
        """[texts] The probability of the label, given that a class fits; or of exactly that set of labels."""
        if self.threshold is None:
            return self.probabilities.max(1)
        return np.where(self.chosen, self.probabilities, 1 - self.probabilities).prod(1)

    @property
    def reliability(self) -> np.ndarray:
        """[texts] The probability that the answer is right. An empty set of labels is an answer too."""
        return self.confidence if self.scope is None or self.threshold is not None else self.confidence * self.scope

    def labels(self, classes: np.ndarray) -> Any:
        """An array, or with several labels a list of lists."""
        if self.threshold is None:
            return classes[self.probabilities.argmax(1)]
        return [classes[row].tolist() for row in self.chosen]
