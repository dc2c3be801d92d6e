"""The two rules that adjust any predictor's logits: the class prior, and exact matches with the examples."""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence

import numpy as np
from scipy.special import expit, logit, softmax

from batchicl.prediction.predictions import Scores
from batchicl.task.template import Fields

# The constants here are rough choices, for the reasons that their comments give.

# A text that equals an example gets its label with at least this probability. The model's own answer fills the rest.
CERTAINTY = 0.99
# The probabilities of an exact match are clipped to this range, so that their logarithms and log-odds are finite.
_FINITE_RANGE = (1e-30, 1 - 1e-6)

# The EM algorithm takes this many steps, which are cheap, in place of a test of convergence.
EM_STEPS = 100
# Pseudo-counts, spread evenly over the classes, keep a class's share from reaching 0. They are this share of the texts.
SMOOTHING_SHARE = 0.1
# A small sample still gets this many pseudo-counts in all.
MIN_SMOOTHING_TEXTS = 2
# With two classes, a model's own bias can pass for a lead of this many nats in one class's share of its answers. The EM
# steps would blow that up, at a cost of up to 20 points of accuracy, so a smaller lead is mostly ignored.
BIAS_LEAD = 0.8
# The lead that bias can explain grows by this many nats whenever the number of classes grows e-fold.
BIAS_LEAD_GROWTH = 0.2
# This exponent sets how sharply the estimate goes from ignored to believed, as the lead passes what bias can explain.
GATE_SHARPNESS = 6


def estimate_log_prior(logits: np.ndarray) -> np.ndarray:
    """Estimate the classes' log-prior from unlabelled texts' `logits` [texts, classes], by EM (Saerens et al., 2002).

    The estimate shrinks towards equal shares unless some class leads by more than the model's bias could explain.
    """
    texts, classes = logits.shape
    smoothing = max(SMOOTHING_SHARE, MIN_SMOOTHING_TEXTS / texts) / classes

    def step(log_prior: np.ndarray) -> np.ndarray:
        shares = softmax(logits + log_prior, 1).mean(0)
        estimate = np.log(shares + smoothing)
        return estimate - estimate.mean()

    log_prior = step(np.zeros(classes))
    lead = log_prior.max() * classes / (classes - 1)  # of the commonest class over the mean of the others
    lead_from_bias = BIAS_LEAD + BIAS_LEAD_GROWTH * math.log(classes / 2)
    odds_of_imbalance = (lead / lead_from_bias) ** GATE_SHARPNESS
    for _ in range(EM_STEPS - 1):
        log_prior = step(log_prior)
    shrunk = log_prior * odds_of_imbalance / (1 + odds_of_imbalance)
    return shrunk.astype(np.float32)  # a save holds float32, and a loaded model must answer the same


class ExactMatches:
    """This rule gives a text that equals an example that example's labels, so that a user's corrections hold.

    It does nothing where several examples have the text and disagree.
    """

    def __init__(
        self,
        examples: Iterable[tuple[Hashable, tuple[int, ...]]],
        key: Callable[[Fields], Hashable] = tuple,
        skipped: Container[int] = (),
    ) -> None:
        """Index the `examples`, each of which is a pair of its text's `key` and the indices of its classes.

        The examples at the `skipped` positions never match.
        """
        self._key = key
        # Each text's key maps to the labels of the examples that have it, by their positions.
        self._copies: dict[Hashable, dict[int, tuple[int, ...]]] = {}
        for position, (text_key, labels) in enumerate(examples):
            if position not in skipped:
                self._copies.setdefault(text_key, {})[position] = labels

    def __contains__(self, text: Fields) -> bool:
        return self._key(text) in self._copies

    def applied(
        self, scores: Scores, texts: Sequence[Fields], multilabel: bool, kept: np.ndarray | None = None
    ) -> Scores:
        """Return the scores with the rule applied. If the boolean `kept` [examples] is given, only those may match."""
        logits = scores.logits.astype(np.float64)
        scope = None if scores.scope is None else scores.scope.copy()
        keys = map(self._key, texts) if self._copies else ()
        for row, copies in enumerate(map(self._copies.get, keys)):
            if copies is None:
                continue
            label_sets = {labels for position, labels in copies.items() if kept is None or kept[position]}
            if len(label_sets) == 1:
                logits[row] = _nearly_certain(logits[row], label_sets.pop(), multilabel)
                if scope is not None:
                    scope[row] = 1
        return scores._replace(logits=logits, scope=scope)


def _nearly_certain(logits: np.ndarray, labels: tuple[int, ...], multilabel: bool) -> np.ndarray:
    """Return one text's logits after mixing the model's probabilities with certainty of these labels."""
    probabilities = expit(logits) if multilabel else softmax(logits)
    mixed = (1 - CERTAINTY) * probabilities
    mixed[list(labels)] += CERTAINTY
    mixed = mixed.clip(*_FINITE_RANGE)
    return logit(mixed) if multilabel else np.log(mixed)
