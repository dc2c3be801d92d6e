"""How the classes' shares change: between neighbouring groups, from the first to the last, and as a trend."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control, norm

from batchicl.app.summaries.grouping.groups import BLANK, Groups
from batchicl.app.summaries.summary import CHANGE_COLUMNS, TREND_COLUMNS

# These quantiles are the ends of a 90% interval.
LEVELS = (0.05, 0.95)
# At most about this share of the changes that are marked as real are chance, by Benjamini and Hochberg's procedure.
FALSE_DISCOVERIES = 0.1
# With fewer groups, a trend is only the change between neighbours.
FEWEST_FOR_TREND = 3
# A group is a stub if it has fewer rows than this, and under this share of the median group's. Both are rough choices.
STUB_ROWS = 20
STUB_SHARE = 0.2
# These are the kinds of contrast.
NEXT = "next"
FIRST_TO_LAST = "first to last"
TREND = "trend"


class Contrast:
    """A weighted sum of the groups' shares, such as one group's minus another's."""

    def __init__(self, kind: str, weights: dict[int, float]) -> None:
        self.kind = kind
        self.weights = weights
        """The weights, by the groups' numbers."""
        self._draws: Any = 0.0
        self.figures: np.ndarray | None = None
        """The ends of the interval and the variance [3, classes], which are set once all the groups' draws are in."""

    def add(self, group: int, draws: np.ndarray) -> None:
        """Take in a group's draws [classes, draws]. Groups come in order, so few contrasts hold draws at a time."""
        if group not in self.weights:
            return
        self._draws = self._draws + self.weights[group] * draws
        if group == max(self.weights):
            self.figures = np.vstack([np.quantile(self._draws, LEVELS, 1), self._draws.var(1)])
            self._draws = 0.0


def is_stub(rows: float, usual_rows: float) -> bool:
    """Tell whether a group is too small to end a trend, as the first day of a month or a mistyped year is."""
    return rows < min(STUB_ROWS, STUB_SHARE * usual_rows)


def list_contrasts(groups: Groups, sizes: np.ndarray) -> list[Contrast]:
    """List the comparisons that these groups allow. `sizes` [groups] has their numbers of rows."""
    present = np.flatnonzero(sizes).tolist()
    if groups.kind != "categories":
        present = [at for at in present if groups.names[at] != BLANK]
    contrasts = [Contrast(NEXT, {before: -1, after: 1}) for before, after in pairwise(present)]
    present = [at for at in present if not is_stub(sizes[at], np.median(sizes[present]))]
    if groups.kind == "categories" or len(present) < FEWEST_FOR_TREND:
        return contrasts
    # The rise of the least-squares line from the first group to the last, where each row counts once.
    steps = np.array(present) - np.average(present, weights=sizes[present])
    rise = sizes[present] * steps / (sizes[present] @ steps**2) * (present[-1] - present[0])
    trend = Contrast(TREND, dict(zip(present, rise.tolist(), strict=True)))
    return [*contrasts, trend, Contrast(FIRST_TO_LAST, {present[0]: -1, present[-1]: 1})]


def tabulate_changes(
    contrasts: list[Contrast], shares: np.ndarray, sizes: np.ndarray, names: list[Any], labels: list[Any]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Give the changes between neighbours, and then the trends. `shares` is [groups, classes]."""
    tables = [_tabulate(contrast, shares, sizes, names, labels) for contrast in contrasts]
    if not tables:
        return pd.DataFrame(columns=CHANGE_COLUMNS), pd.DataFrame(columns=TREND_COLUMNS)
    table = pd.concat(tables, ignore_index=True)
    table["is_real"] = pd.array([None] * len(table), "boolean")
    # Among many changes, some look large by chance. Each kind is its own family, or the many steps would hide a trend.
    for _, family in table.dropna(subset="p_value").groupby("kind"):
        table.loc[family.index, "is_real"] = false_discovery_control(family["p_value"]) < FALSE_DISCOVERIES
    steps, trends = table[table["kind"] == NEXT], table[table["kind"] != NEXT]
    return steps[CHANGE_COLUMNS].reset_index(drop=True), trends[TREND_COLUMNS].reset_index(drop=True)


def _tabulate(
    contrast: Contrast, shares: np.ndarray, sizes: np.ndarray, names: list[Any], labels: list[Any]
) -> pd.DataFrame:
    groups, weights = list(contrast.weights), np.array([*contrast.weights.values()])
    change = weights @ shares[groups]
    low, high, variance = np.full((3, len(labels)), np.nan) if contrast.figures is None else contrast.figures
    # A change is real only if it also exceeds the differences that random samples of these sizes would show.
    pooled = np.average(shares[groups], 0, sizes[groups])
    noise = pooled * (1 - pooled) * (weights**2 / sizes[groups]).sum()
    # The estimate may be held nearer to the counts than the middle of the interval is, and both must be far from 0.
    middle = (low + high) / 2
    size = np.minimum(abs(change), abs(middle)) * (change * middle > 0)
    p_value = 2 * norm.sf(size / np.sqrt(variance + noise.clip(1e-12)))
    return pd.DataFrame(
        {
            "kind": contrast.kind,
            "before": pd.Series([names[groups[0]]] * len(labels), dtype=object),
            "group": pd.Series([names[groups[-1]]] * len(labels), dtype=object),
            "label": pd.Series(labels, dtype=object),
            "change": change,
            "low": np.minimum(low, change),
            "high": np.maximum(high, change),
            "p_value": p_value,
        }
    )
