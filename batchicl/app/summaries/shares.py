"""Each group's shares of the classes: the model's counts, moved as far as the checks show that they are wrong."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from batchicl.app.summaries.changes import LEVELS, Contrast
from batchicl.app.summaries.small_areas import GIVEN, NO_ANSWER, CountSampler, by_side
from batchicl.app.summaries.tally import Tally

# Half of a correction is made where its square is this many times its variance. With less, a few checks add noise to a
# good model's counts, and with more, they leave a biased model's uncorrected. Chosen by `benchmarks/shares.py`.
HALF_CORRECTION = 1.3
# Groups borrow from each other, so in simulations this many further checks for each one made are enough to halve.
MOST_MORE_CHECKS = 4
# No more checks are asked for where no interval is wider than this.
NARROW = 0.05


@dataclass(frozen=True)
class Shares:
    """The estimated shares and their intervals, as fractions [groups, classes]. What is unknown is NaN."""

    share: np.ndarray
    low: np.ndarray
    high: np.ndarray
    more_checks: int = 0
    """About how many more checks, drawn from the whole file, would halve the widest interval."""


@dataclass(frozen=True)
class _Posterior:
    """What is kept of the draws, each [groups, classes], in rows."""

    median: np.ndarray
    low: np.ndarray
    high: np.ndarray
    variance: np.ndarray
    unanswered: np.ndarray
    """The class's expected number among the rows with no answer."""
    row_variance: np.ndarray
    """The summed variance of the unknown labels, given the model's answers."""


def count_shares(tally: Tally) -> Shares:
    """Give the shares of the model's answers, for a tally by group that has no checks."""
    share = tally.counts / _or_nan(tally.sizes)[:, None]
    return Shares(share, np.full_like(share, np.nan), np.full_like(share, np.nan))


def estimate_shares(
    tally: Tally, cell_groups: np.ndarray, is_taught: np.ndarray, single_label: bool, contrasts: list[Contrast]
) -> Shares:
    """Estimate the true shares from a tally that has checks, and give the `contrasts` their draws.

    `cell_groups` [cells] has each cell's group, and `is_taught` [classes] marks the model's own classes.
    """
    by_group = tally.by_group(cell_groups)
    sampler = CountSampler(tally, is_taught, single_label)
    figures = []
    file_draws = np.zeros(())
    for group, size in enumerate(by_group.sizes):
        draws = np.sum([sampler.draw(cell) for cell in np.flatnonzero(cell_groups == group).tolist()], 0)
        in_doubt = by_side(by_group.rows[group] - by_group.known[group])
        figures.append(_describe(draws, in_doubt, by_side(by_group.known_hits[group])))
        totals = draws.sum(1)  # [classes, draws]
        file_draws = file_draws + totals
        for contrast in contrasts:
            contrast.add(group, totals / max(size, 1))
    posterior = _Posterior(*np.stack(figures, 1))

    sizes = _or_nan(by_group.sizes)[:, None]
    share = _correct_counts(by_group, posterior, float(file_draws.var(1).sum()), is_taught, single_label) / sizes
    # Where the estimate is held at the counts, the interval is widened to reach it.
    low, high = np.minimum(posterior.low / sizes, share), np.maximum(posterior.high / sizes, share)
    return Shares(share, low, high, _checks_to_halve(by_group, posterior))


def _describe(draws: np.ndarray, in_doubt: np.ndarray, known_hits: np.ndarray) -> np.ndarray:
    """Reduce a group's draws [classes, sides, draws] to the fields of `_Posterior`. The others are [classes, sides]."""
    totals, means = draws.sum(1), draws.mean(2)
    expected = means - known_hits
    row_variance = (expected * (1 - expected / in_doubt.clip(1))).sum(1)
    return np.vstack([np.quantile(totals, (0.5, *LEVELS), 1), totals.var(1), means[:, NO_ANSWER], row_variance])


def _correct_counts(
    tally: Tally, posterior: _Posterior, file_variance: float, is_taught: np.ndarray, single_label: bool
) -> np.ndarray:
    """Move the counts [groups, classes] towards the posterior's median, by how clearly they differ from it.

    The median itself is noisier than the counts of a good model, so the correction is shrunk, as in James and Stein's
    estimator. The whole file can give the evidence for it, and so can a group by itself.
    """
    known, hits = by_side(tally.known), by_side(tally.known_hits)
    mended = tally.counts - known[..., GIVEN] + hits[..., :NO_ANSWER].sum(2)
    counts = mended + _scaled_to(posterior.unanswered, tally.unanswered, single_label)
    median = _scaled_to(posterior.median, tally.sizes, single_label)
    correction = median - counts
    by_file = _weight_of(np.square(correction.sum(0)).sum(), np.array(file_variance))
    by_group = _weight_of(np.square(correction).sum(1), posterior.variance.sum(1))
    weights = np.maximum(by_file, by_group)[:, None]
    if np.array_equal(mended, tally.counts) and np.array_equal(hits[..., GIVEN], known[..., GIVEN]):
        weights = np.zeros_like(weights)  # no check has found a mistake
    # A count of 0 for a label that the model cannot give is no evidence of its share.
    is_counted = is_taught | tally.counts.any(0)
    return _scaled_to(counts + np.where(is_counted, weights, 1) * correction, tally.sizes, single_label)


def _weight_of(square: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return square**2 / (square**2 + (HALF_CORRECTION * variance) ** 2).clip(1e-12)


def _scaled_to(counts: np.ndarray, totals: np.ndarray, single_label: bool) -> np.ndarray:
    """With one label a text, make each group's counts add up to its total."""
    return counts * (totals / counts.sum(1).clip(1e-12))[:, None] if single_label else counts


def _checks_to_halve(tally: Tally, posterior: _Posterior) -> int:
    """Count the further checks, drawn from the whole file, that would about halve the widest interval."""
    widths = (posterior.high - posterior.low) / tally.sizes.clip(1)[:, None]
    group, label = np.unravel_index(widths.argmax(), widths.shape)
    if widths[group, label] <= NARROW:
        return 0
    # The variance of a count over N rows in doubt is their summed variance times 1 + N / n, where n is what the checks
    # so far are worth. Checking m of them multiplies it by (1 - m / N) * n / (n + m), which must be a quarter.
    rows = tally.in_doubt[group]
    excess = posterior.variance[group, label] / max(posterior.row_variance[group, label], 1e-9) - 1
    wanted = 3 * rows / (4 + max(excess, 0))
    for_group = math.ceil(wanted * tally.in_doubt.sum() / max(rows, 1))
    return int(min(for_group, MOST_MORE_CHECKS * tally.checked.sum()))


def _or_nan(sizes: np.ndarray) -> np.ndarray:
    return np.where(sizes > 0, sizes, np.nan)


def proportion(hits: float, rows: float) -> tuple[float, float, float]:
    """Give a proportion with the ends of Jeffreys' interval."""
    low, high = betaincinv(hits + 0.5, rows - hits + 0.5, LEVELS)
    if hits <= 0:
        low = 0.0
    if hits >= rows:
        high = 1.0
    return hits / rows, float(low), float(high)
