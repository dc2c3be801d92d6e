"""The answers to some texts."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Predictions:
    probabilities: np.ndarray  # [texts, classes]
    threshold: float | None = None
    """With several labels, the probability from which each is given."""
    scope: np.ndarray | None = None
    """[texts] The probability that any class fits, if it was assessed."""
    nearest: np.ndarray | None = None
    """[texts, count] The most similar examples, in the caller's numbering."""
    similarity: np.ndarray | None = None  # [texts, count]
    errors: dict[int, str] = field(default_factory=dict)
    """For each text that could not be read whole, the reason. Its probabilities are NaN."""

    @property
    def chosen(self) -> np.ndarray:
        """[texts, classes] Boolean."""
        if self.threshold is None:
            best = self.probabilities.argmax(1)[:, None] == np.arange(self.probabilities.shape[1])
            return best & ~np.isnan(self.probabilities)
        return self.probabilities >= self.threshold

    @property
    def confidence(self) -> np.ndarray:
        """[texts] The probability that the answer is right: that a class fits and is this one, or this set is exact."""
        if self.threshold is None:
            return self.probabilities.max(1) * (1 if self.scope is None else self.scope)
        return np.where(self.chosen, self.probabilities, 1 - self.probabilities).prod(1)

    def labels(self, classes: np.ndarray, answered: np.ndarray | None = None) -> Any:
        """An array, or with several labels a list of lists. It has None for a text that is unread or not `answered`."""
        blank = [*self.errors, *(() if answered is None else np.flatnonzero(~answered))]
        classes = classes.astype(object) if blank or answered is not None else classes
        labels: Any = classes[self.probabilities.argmax(1)]
        if self.threshold is not None:
            labels = [classes[row].tolist() for row in self.chosen]
        for row in blank:
            labels[row] = None
        return labels
