"""Rules over any predictor's logits: the class prior, and exact matches."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
from scipy.special import expit, logit, softmax

from batchicl.prediction.predictions import Scores
from batchicl.task.template import Fields

# A text that equals an example gets its label with at least this probability.
CERTAINTY = 0.99
EM_STEPS = 100
# Made-up texts, spread evenly over the classes, which keep a share from reaching 0: this share, and this many at least.
EVEN_SHARE, EVEN_TEXTS = 0.1, 2
# In nats, for two classes, and for each e-fold more. A model's own bias towards a class can pass for a lead of this
# size in its answers. The steps would blow that up, at a cost of up to 20 points, so a smaller lead is mostly ignored.
BIAS, BIAS_GROWTH = 0.8, 0.2


def estimate_log_prior(logits: np.ndarray) -> np.ndarray:
    """[classes] From unlabelled texts' `logits` [texts, classes], by the EM algorithm (Saerens et al., 2002)."""
    texts, classes = logits.shape

    def step(log_prior: np.ndarray) -> np.ndarray:
        estimate = np.log(softmax(logits + log_prior, 1).mean(0) + max(EVEN_SHARE, EVEN_TEXTS / texts) / classes)
        return estimate - estimate.mean()

    log_prior = step(np.zeros(classes))
    lead = log_prior.max() * classes / (classes - 1)  # over the mean of the other classes
    evidence = (lead / (BIAS + BIAS_GROWTH * math.log(classes / 2))) ** 6
    for _ in range(EM_STEPS - 1):
        log_prior = step(log_prior)
    return (log_prior * evidence / (1 + evidence)).astype(np.float32)  # as a save holds it


class ExactMatches:
    """A text that equals an example gets its labels, unless the examples disagree on it. So corrections hold."""

    def __init__(
        self, examples: Iterable[tuple[Hashable, tuple[int, ...]]], key: Callable[[Fields], Hashable] = tuple
    ) -> None:
        """Each example is its text's `key`, and the indices of its classes."""
        self._copies = dict[Hashable, dict[int, tuple[int, ...]]]()
        self._key = key
        for index, (text, labels) in enumerate(examples):
            self._copies.setdefault(text, {})[index] = labels

    def __contains__(self, text: Fields) -> bool:
        return self._key(text) in self._copies

    def applied(
        self, scores: Scores, texts: Sequence[Fields], multilabel: bool, kept: np.ndarray | None = None
    ) -> Scores:
        logits = scores.logits.astype(np.float64)
        scope = None if scores.scope is None else scores.scope.copy()
        for row, text in enumerate(map(self._key, texts)):
            found = {labels for index, labels in self._copies.get(text, {}).items() if kept is None or kept[index]}
            if len(found) == 1:
                mixed = (1 - CERTAINTY) * (expit if multilabel else softmax)(logits[row])
                mixed[list(found.pop())] += CERTAINTY
                logits[row] = (logit if multilabel else np.log)(mixed.clip(1e-30, 1 - 1e-6))
                if scope is not None:
                    scope[row] = 1
        return scores._replace(logits=logits, scope=scope)
