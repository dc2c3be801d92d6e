"""Intervals for a score on labelled texts, and for the difference between two models' scores on the same texts.

A score is a ratio of two sums over independent texts, as `Marks` describes. Its interval comes from the Bayesian
bootstrap, with one imagined text added: a wrong one for the lower end, and a right one for the upper end. That keeps a
few texts that all agree from seeming certain. For accuracy, it gives the interval of Clopper and Pearson, and a
difference's interval leaves out 0 when McNemar's exact test rejects.
"""

from typing import NamedTuple

import numpy as np

from batchicl.prediction.accuracy import LEVEL

# An interval's ends come from this many draws, which settle them to about a hundredth of its width.
DRAWS = 20_000
# The truth may lie beyond each end with this probability.
_TAIL = (1 - LEVEL) / 2


class Estimate(NamedTuple):
    """An estimate is a figure on the labelled texts, with an interval for that figure on all such texts."""

    value: float
    low: float
    high: float


def estimate_score(terms: np.ndarray) -> Estimate:
    """Estimate a score from each text's `terms` [texts, 2]: what it earns, and the most that it could."""
    (earned, possible), imagined = _resampled_sums(terms)
    low = np.quantile(earned / (possible + imagined), _TAIL)
    high = np.quantile((earned + imagined) / (possible + imagined), 1 - _TAIL)
    return Estimate(_score(terms), float(low), float(high))


def estimate_difference(old_terms: np.ndarray, new_terms: np.ndarray) -> Estimate:
    """Estimate the new score minus the old, from both models' terms [texts, 2] for the same texts."""
    sums, imagined = _resampled_sums(np.concatenate([old_terms, new_terms], 1))
    old_earned, old_possible, new_earned, new_possible = sums
    old_possible = old_possible + imagined
    new_possible = new_possible + imagined
    # Only the old model gets the imagined text right for the lower end, and only the new one for the upper end.
    low = np.quantile(new_earned / new_possible - (old_earned + imagined) / old_possible, _TAIL)
    high = np.quantile((new_earned + imagined) / new_possible - old_earned / old_possible, 1 - _TAIL)
    return Estimate(_score(new_terms) - _score(old_terms), float(low), float(high))


def _score(terms: np.ndarray) -> float:
    earned, possible = terms.sum(0)
    return float(earned / possible)


def _resampled_sums(terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums [columns, draws] of the terms under random weights, and the imagined text's weight [draws].

    Texts with the same terms share one gamma draw. So the time hardly grows with the texts, and their order is lost.
    """
    generator = np.random.default_rng(0)
    # The imagined text is as large as the text that an average label or span is in.
    sizes = terms[:, 1::2]
    imagined = generator.exponential((sizes**2).sum() / sizes.sum(), DRAWS)
    sums = np.zeros((terms.shape[1], DRAWS))
    for pattern, count in zip(*np.unique(terms, axis=0, return_counts=True), strict=True):
        sums += pattern[:, None] * generator.gamma(count, size=DRAWS)
    return sums, imagined
