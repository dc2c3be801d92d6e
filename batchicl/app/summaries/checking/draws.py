"""How far some checks have followed the order of drawing, although rows have come and gone since."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from batchicl.app.summaries.checking.checks import draw_order
from batchicl.app.summaries.checking.sources import InputRows

# A check that is far down the order costs this many nats. Such a check is rare, and comes about when the copy of its
# text that was drawn has been deleted.
STRAY_COST = 5.0


class Draw(NamedTuple):
    """The random sample that some checks belong to."""

    rows: list[int]
    """The rows that were drawn, whether or not they have a check."""
    strays: set[int]
    """The keys of checks that chance would not have reached."""


def retrace_draw(rows: InputRows, source_rows: np.ndarray, own: Collection[int], answered: Collection[int]) -> Draw:
    """Draw from the `source_rows` for as long as the checks with the keys `own` show.

    `answered` are the keys of all answers in their file, which lists a text once though it has several sources.
    """
    orders = [source_rows[draw_order(rows.keys[source_rows])]]
    if (rows.keys != rows.written_keys).any():
        orders.append(source_rows[draw_order(rows.written_keys[source_rows])])
    draws = [_follow(order, rows.keys[order].tolist(), own, answered) for order in orders]
    return min(draws, key=lambda draw: (len(draw.strays), len(draw.rows)))


def _follow(order: np.ndarray, keys: list[int], own: Collection[int], answered: Collection[int]) -> Draw:
    first_place: dict[int, int] = {}
    gaps_before = []
    gaps = 0
    for place, key in enumerate(keys):
        if key in own and key not in first_place:
            first_place[key] = place
            gaps_before.append(gaps)
        gaps += key not in answered
    if not first_place:
        return Draw([], set())
    reached = _count_reached(np.array(gaps_before), gaps)
    end = list(first_place.values())[reached - 1] + 1
    strays = set(list(first_place)[reached:])
    while end < len(keys) and keys[end] in answered and keys[end] not in strays:  # later copies need no new answer
        end += 1
    return Draw(order[:end].tolist(), strays)


def _count_reached(gaps_before: np.ndarray, gaps: int) -> int:
    """Return how many checks, in the order of drawing, lie before the point where the drawing stopped.

    Checks are dense before it and rare after it, so it is the cut that leaves the fewest ways to arrange them.
    """
    reached = np.arange(1, len(gaps_before) + 1)
    strays = len(gaps_before) - reached
    cost = _log_arrangements(reached, gaps_before) + _log_arrangements(strays, gaps - gaps_before)
    return int(reached[np.argmin(cost + STRAY_COST * strays)])


def _log_arrangements(checks: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    return gammaln(checks + gaps + 1) - gammaln(checks + 1) - gammaln(gaps + 1)


def find_older_rows(rows: InputRows, source_rows: np.ndarray, stated: Mapping[int, int], asked: list[int]) -> list[int]:
    """Return those of the rows `asked` that were surely there when the checks were drawn.

    `stated` has the row number that each check's key had then. No row was added between two checked rows that are
    still as far apart.
    """
    keys, first = np.unique(rows.keys[source_rows], return_index=True)
    first_rows = zip(keys.tolist(), source_rows[first].tolist(), strict=True)
    shift_of = {row: int(rows.numbers[row]) - stated[key] for key, row in first_rows if key in stated}
    checked = sorted(shift_of)
    return [
        row
        for row, after in zip(asked, np.searchsorted(checked, asked).tolist(), strict=True)
        if 0 < after < len(checked) and shift_of[checked[after - 1]] == shift_of[checked[after]]
    ]
