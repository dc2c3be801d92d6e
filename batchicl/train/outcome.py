"""The comparison of a run's result with its start, on held-out data."""

import numpy as np

from batchicl.train.base_module import Measures

# The gains of the two deciding measures, each in its own standard errors, must add up to more than this. It is a
# rough choice, not tuned.
MIN_GAIN = 1.0
DECIDING_MEASURES = 2
# This is the standard normal quantile for a two-sided 95% interval.
Z_95 = 1.96
# The saved figures have this many decimals.
DECIMALS = 4
# This keeps a gain that is the same on every row from being divided by zero.
EPSILON = 1e-9


def compare(before: Measures, after: Measures) -> list[tuple[str, float, float, float]]:
    """Return each measure's name, its means before and after, and the 95% margin of error of their difference."""
    table = []
    for name in after:
        mean_before = round(float(before[name].mean()), DECIMALS)
        mean_after = round(float(after[name].mean()), DECIMALS)
        margin = round(Z_95 * _standard_error(after[name] - before[name]), DECIMALS)
        table.append((name, mean_before, mean_after, margin))
    return table


def has_improved(before: Measures, after: Measures) -> bool:
    """Say whether neither of the first two measures is worse, and together they gain more than chance easily gives.

    On few rows, either measure alone misleads. Each gain counts in units of its own standard error.
    """
    z_scores = []
    for name in list(after)[:DECIDING_MEASURES]:
        gains = after[name] - before[name]
        if name.endswith("loss"):
            gains = -gains
        z_scores.append(gains.mean() / (_standard_error(gains) + EPSILON))
    return bool(min(z_scores) >= 0 and sum(z_scores) > MIN_GAIN)


def _standard_error(values: np.ndarray) -> float:
    return float(values.std() / max(len(values) - 1, 1) ** 0.5)
