"""Choosing the changes of a summary that are worth a sentence, and wording them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import norm

from batchicl.app.summaries.report.series import Figure, as_key, class_series, list_groups
from batchicl.app.summaries.report.wording import name_group, percent, visible
from batchicl.app.summaries.summary import Summary

# About this many changes fit on a phone's screen.
SHOWN_CHANGES = 8
# Without checks, a smaller move of the counts may well be the model's own errors, however many rows there are.
LARGE_MOVE = 0.05
# The chance that sampling noise alone gets any move of the counts mentioned.
FALSE_ALARMS = 0.05
# With fewer rows on either side, the normal approximation takes noise for a move.
FEWEST_ROWS = 20


class Change(NamedTuple):
    """One sentence about one class, in two parts so that a page can stress the name."""

    label: Any
    name: str
    predicate: str


@dataclass(frozen=True)
class _Move:
    """A row of a summary's `trends` or `changes`."""

    label: Any
    name: str
    figures: Sequence[Figure]
    """The figures that the move compares: two, or for a trend, every period's."""
    is_trend: bool
    change: float
    low: float
    high: float
    is_real: bool

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the most that the share moved in the direction of the change."""
        return (self.low, self.high) if self.change > 0 else (-self.high, -self.low)


def describe_changes(summary: Summary) -> tuple[list[Change], list[str]]:
    """Return each class's strongest finding, the strongest first, and then any remarks on that list."""
    moves = list(_list_moves(summary))
    if not moves:
        return [], []
    strongest: dict[Any, _Move] = {}
    for move in _rank_real(moves) if summary.checks else _rank_unconfirmed(moves):
        strongest.setdefault(move.label, move)
    shown = list(strongest.values())[:SHOWN_CHANGES]
    changes = [Change(move.label, visible(move.name), _word(move, summary)) for move in shown]
    return changes, _remark(summary, len(shown), len(strongest))


def _list_moves(summary: Summary) -> Iterator[_Move]:
    """Yield the trends first, so that they win a tie. The blank group has no place in an order."""
    classes, groups = class_series(summary), list_groups(summary)
    place_of = {group.key: at for at, group in enumerate(groups)}
    for row in [*summary.trends.to_dict("records"), *summary.changes.to_dict("records")]:
        label = as_key(row["label"])
        series = classes.get(label)
        first, last = place_of[row["before"]], place_of[row["group"]]
        if series is None or not series.has_shares or (groups[last].is_blank and summary.group_kind != "categories"):
            continue
        is_trend = row.get("kind") == "trend"
        figures = series.figures[first : last + 1] if is_trend else [series.figures[first], series.figures[last]]
        is_real = bool(as_key(row["is_real"]))
        yield _Move(label, series.name, figures, is_trend, row["change"], row["low"], row["high"], is_real)


def _rank_real(moves: list[_Move]) -> list[_Move]:
    """Rank by the least move that the interval allows, so that a firm trend beats a larger but noisy step."""
    return sorted((move for move in moves if move.is_real), key=lambda move: -move.bounds[0])


def _rank_unconfirmed(moves: list[_Move]) -> list[_Move]:
    """Rank the large moves of the counts that are beyond sampling noise, allowing for how many were looked at."""
    threshold = norm.isf(FALSE_ALARMS / 2 / len(moves))
    large = [move for move in moves if abs(move.change) >= LARGE_MOVE]
    clear = [move for move in large if np.sign(move.change) * _standard_score(move.figures) > threshold]
    return sorted(clear, key=lambda move: -abs(move.change))


def _standard_score(figures: Sequence[Figure]) -> float:
    """Measure the rise of the counts in standard errors, by the Cochran-Armitage test.

    For two groups, that is the usual test of two proportions.
    """
    rows = np.array([figure.group.rows or 0 for figure in figures])
    counts = np.array([figure.count for figure in figures])
    if rows.sum() - rows.max() < FEWEST_ROWS:
        return 0.0
    places = np.arange(len(figures))
    offsets = places - np.average(places, weights=rows)
    pooled = counts.sum() / rows.sum()
    variance = pooled * (1 - pooled) * (rows @ offsets**2)
    return float(counts @ offsets / np.sqrt(variance)) if variance > 0 else 0.0


def _word(move: _Move, summary: Summary) -> str:
    first, last = move.figures[0], move.figures[-1]
    is_up = move.change > 0
    size = f", by {_describe_points(*move.bounds)}" if summary.checks else " (unconfirmed)"
    if move.is_trend:
        return f"is on {'an upward' if is_up else 'a downward'} trend{size}. It was {_at(first)}, and {_at(last)}."
    if summary.group_kind == "categories":
        higher, lower = (last, first) if is_up else (first, last)
        groups = f"in {name_group(higher.group)} than in {name_group(lower.group)}"
        return f"is higher {groups}{size}: {percent(higher.share)} against {percent(lower.share)}."
    return f"{'rose' if is_up else 'fell'} from {_at(first)} to {_at(last)}{size}."


def _at(figure: Figure) -> str:
    return f"{percent(figure.share)} in {name_group(figure.group)}"


def _describe_points(least: float, most: float) -> str:
    """Give an interval in whole points, or in tenths where it would otherwise seem to start at 0."""
    decimals = 0 if least > 0.005 else 1
    low, high = (f"{100 * bound:.{decimals}f}" for bound in (least, most))
    return f"{low} points" if low == high else f"{low} to {high} points"


def _remark(summary: Summary, shown: int, found: int) -> list[str]:
    is_ordered = summary.group_kind != "categories"
    noun = "change" if is_ordered else "difference"
    remarks = []
    if found > shown:
        remarks.append(f"These are the {shown} strongest of {found} classes with a {noun}. An .xlsx report has all.")
    if summary.checks and not found:
        remarks.append(f"No {noun} is clear from these checks.")
    if found and not summary.checks:
        remarks.append(f"These {noun}s are in the model's counts. Only checked rows can confirm them.")
    if (found or summary.checks) and not is_ordered and len(list_groups(summary)) > 2:
        remarks.append("Each group is compared only with the next in the list, so other pairs may differ.")
    return remarks
