"""How many rows of each group truly have each class, given the model's answers and a few checks.

This is small-area estimation with a unit-level logistic mixed model (Jiang and Lahiri, 2006). Whether a row has a class
is regressed on what the model said of it. The coefficients are shared, so the checks of all groups correct each one.
Each group also has random effects, by which its own checks take over as they grow. Each class stands by itself, so one
label and several are treated alike.

The priors were chosen on tuning tasks and on simulated models, by `benchmarks/shares.py`.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import expit, logit, softmax

from batchicl.app.summaries import mixed_model
from batchicl.app.summaries.tally import FIRST_GIVEN, STRATA, UNANSWERED, Tally

# Intervals come from this many draws of the posterior, which is a rough choice.
DRAWS = 2_000
# No probability is believed beyond this, since some labels would be disputed whatever the model says.
LEAST_DOUBT = 0.003
# This many rows of the usual share are added, which keeps a class's log-odds finite in a group with no such answer.
SMOOTHING = 10


class Prior(NamedTuple):
    """A normal prior, by its mean and its standard deviation."""

    mean: float
    spread: float


# The coefficients that all classes share, in log-odds.
INTERCEPT = Prior(0.0, 0.5)
ON_LOGIT = Prior(0.6, 0.35)
ON_ANSWER = Prior(0.3, 0.7)
ON_FILE_SHARE = Prior(0.4, 0.7)
ON_GROUP_SHARE = Prior(0.6, 0.45)
# A row is on one of three sides for a class: the model withheld the class, gave it, or gave no answer.
WITHHELD = 0
GIVEN = 1
NO_ANSWER = 2
SIDES = (WITHHELD, GIVEN, NO_ANSWER)
SIDE_OF_STRATUM = np.digitize(np.arange(STRATA), [FIRST_GIVEN, UNANSWERED])
# One class may differ from the others by this standard deviation, on all answered rows and in all groups alike.
CLASS_SPREAD = 1.7
# It may differ by these on each of the sides.
SIDE_SPREADS = (0.5, 0.5, 1.5)
# The model knows nothing of a label that only checks have.
UNTAUGHT_SPREAD = 2.5
# How far a group may differ from the others is itself unknown. These are its possible values, with their prior odds.
GROUP_SPREADS = {0.4: 0.1, 1.1: 0.45, 2.1: 0.4, 3.5: 0.05}


def by_side(values: np.ndarray) -> np.ndarray:
    """Sum [..., strata] to [..., sides]."""
    return values @ np.eye(len(SIDES))[SIDE_OF_STRATUM]


class CountSampler:
    """A sampler of the posterior of each cell's true counts. Only the rows with no known label are in doubt."""

    def __init__(self, tally: Tally, is_taught: np.ndarray, single_label: bool) -> None:
        """Fit the mixed model to the tally's checks. `is_taught` [classes] marks the model's own classes."""
        self._tally = tally
        self._is_taught = is_taught
        self._file_shift, self._group_shift = _prior_shifts(tally, is_taught, single_label)
        self._chance = np.random.default_rng(0)

        places = np.nonzero(tally.checks)
        observations = mixed_model.Observations(
            *self._design(places), self._clusters(places), tally.checks[places], tally.hits[places]
        )
        clusters = tally.rows[..., 0].size * len(SIDES)
        fits = [mixed_model.fit(observations, np.full(clusters, spread)) for spread in GROUP_SPREADS]
        odds = softmax(np.log([*GROUP_SPREADS.values()]) + [fit.log_evidence for fit in fits])
        draws = np.diff(np.round(DRAWS * np.cumsum(odds)).astype(int), prepend=0)
        self._fits = [
            (fit, fit.draw_coef(count, self._chance)) for fit, count in zip(fits, draws, strict=True) if count
        ]

    def draw(self, cell: int) -> np.ndarray:
        """Draw one cell's counts, as [classes, sides, draws]. A draw has the same coefficients in every cell."""
        tally = self._tally
        unchecked = (tally.rows[cell] - tally.known[cell]).astype(int)
        classes, strata = np.nonzero(unchecked)
        features, offsets = self._design((np.full_like(classes, cell), classes, strata))
        width = len(unchecked) * len(SIDES)
        own_clusters = self._clusters((np.zeros_like(classes), classes, strata))
        logits = [
            features @ coef
            + fit.draw_effects(slice(cell * width, (cell + 1) * width), coef, self._chance)[own_clusters]
            for fit, coef in self._fits
        ]
        hits = self._chance.binomial(unchecked[classes, strata, None], expit(offsets[:, None] + np.hstack(logits)))
        counts = np.zeros((width, DRAWS))
        np.add.at(counts, own_clusters, hits)
        return counts.reshape(-1, len(SIDES), DRAWS) + by_side(tally.known_hits[cell])[..., None]

    def _clusters(self, places: tuple[np.ndarray, ...]) -> np.ndarray:
        """Number the random effects. There is one for each cell, class and side."""
        cells, classes, strata = places
        return (cells * len(self._is_taught) + classes) * len(SIDES) + SIDE_OF_STRATUM[strata]

    def _design(self, places: tuple[np.ndarray, ...]) -> tuple[csr_matrix, np.ndarray]:
        """Give the features [places, coefficients] and the prior log-odds [places] of some places in the tally."""
        cells, classes, strata = places
        sides = SIDE_OF_STRATUM[strata]
        is_answered = sides != NO_ANSWER
        class_count = len(self._is_taught)
        probabilities = self._tally.expected[places] / self._tally.rows[places]
        logits = logit(probabilities.clip(LEAST_DOUBT / class_count, 1 - LEAST_DOUBT))
        shared = [
            (INTERCEPT, 1.0 * is_answered),
            (ON_LOGIT, logits * is_answered),
            (ON_ANSWER, np.where(sides == GIVEN, 1.0, -1.0) * is_answered),
            (ON_FILE_SHARE, self._file_shift[classes]),
            (ON_GROUP_SHARE, self._group_shift[cells, classes]),
        ]
        offsets = sum(prior.mean * values for prior, values in shared)
        offsets = offsets - np.log(max(class_count - 1, 1)) * ~is_answered

        # After the shared columns, each class has one for its answered rows and one for each side.
        first_column = len(shared) + classes * (1 + len(SIDES))
        entries = [(np.full_like(classes, at), prior.spread * values) for at, (prior, values) in enumerate(shared)]
        entries.append((first_column, np.where(self._is_taught[classes], CLASS_SPREAD, UNTAUGHT_SPREAD) * is_answered))
        entries.append((first_column + 1 + sides, np.take(SIDE_SPREADS, sides)))
        columns, values = (np.stack(part, 1).ravel() for part in zip(*entries, strict=True))
        starts = np.arange(len(classes) + 1) * len(entries)
        shape = len(classes), len(shared) + class_count * (1 + len(SIDES))
        return csr_matrix((values, columns, starts), shape), offsets


def _prior_shifts(tally: Tally, is_taught: np.ndarray, single_label: bool) -> tuple[np.ndarray, np.ndarray]:
    """Measure how common each class is in the file [classes], and in each cell against the file [cells, classes].

    Both are in log-odds. The model assumes equal shares, so by Bayes' rule its answer is likelier to be right where the
    class is common. Without this, a class that surges in one month would be held back by its errors in the others.
    """
    answered = (tally.sizes - tally.unanswered)[:, None]
    amounts = (tally.counts + tally.expected[..., :UNANSWERED].sum(2)) / 2
    even = 1 / max(int(is_taught.sum()), 2)
    in_file = (amounts.sum(0) + SMOOTHING * even) / (answered.sum() + SMOOTHING)
    in_cell = (amounts + SMOOTHING * in_file) / (answered + SMOOTHING)
    file_shift = (logit(in_file) - logit(even)) * is_taught * single_label
    return file_shift, logit(in_cell) - logit(in_file)
