"""A threshold above which answers have a promised precision (after Angelopoulos et al., 2021)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import bdtr

from batchicl.prediction.predictions import Predictions
from batchicl.task.template import Fields

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The chance, over the draw of the calibration rows, that the promise is broken.
RISK = 0.1
# A threshold that no probability reaches, and that JSON can hold.
NEVER = 2.0


@dataclass(frozen=True)
class AbstentionThreshold:
    """The confidence from which texts are answered."""

    precision: float
    threshold: float
    answered: float
    """The share of the calibration rows that reach the threshold."""

    @classmethod
    def fit(cls, confidence: np.ndarray, right: np.ndarray, precision: float) -> "AbstentionThreshold":
        """The lowest threshold that passes an exact binomial test, in a fallback sequence (Wiens, 2003).

        Thresholds are tested from the top, and one that passes hands its share of the risk to the next. The risk is
        dealt to a few starting places, so that one early mistake does not end the search.
        """
        check_rows(len(right), precision)
        order = np.argsort(-confidence, kind="stable")
        scores, errors = confidence[order], np.cumsum(~right[order])
        ample = len(right) / rows_needed(precision)
        count = max(2 if ample >= 3 else 1, int(math.log2(ample)))
        starts = rows_needed(precision, RISK / count) * 2 ** np.arange(count)
        risk, started, best = 0.0, 0, 0
        for rows in np.flatnonzero(np.diff(scores, append=-1)) + 1:  # equal scores stand or fall together
            reached = int((starts <= rows).sum())
            risk, started = risk + RISK / count * (reached - started), reached
            if risk and bdtr(errors[rows - 1], rows, 1 - precision) <= risk:
                best = int(rows)
            else:
                risk = 0.0
        # The margin is for rounding, so that the row at the threshold is answered in any batch.
        return cls(float(precision), float(scores[best - 1]) - 1e-6 if best else NEVER, best / len(right))

    def __str__(self) -> str:
        return f"Answering about {self.answered:.0%} of the rows, to keep a precision of {self.precision:g}."

    def answers(self, confidence: np.ndarray) -> np.ndarray:
        return confidence >= self.threshold

    def applied(self, predictions: Predictions, texts: Sequence[Fields]) -> Predictions:
        """An empty text is never answered."""
        return predictions.abstaining(~(self.answers(predictions.confidence) & np.array(list(map(any, texts)), bool)))


def rows_needed(precision: float, risk: float = RISK, seen: float = 1.0) -> int:
    """How many answered rows would show the precision, if this share of them is right."""
    rows = math.ceil(math.log(risk) / math.log(precision))
    while bdtr(round(rows * (1 - seen)), rows, 1 - precision) > risk:
        rows += 1 + rows // 20
    return rows


def check_rows(rows: int, precision: float) -> None:
    if not isinstance(precision, Real) or not 0 < precision < 1:
        raise ValueError(f"precision is a share between 0 and 1, such as 0.95, not {precision!r}.")
    if rows < (needed := rows_needed(precision)):
        raise ValueError(
            f"A precision of {precision:g} needs at least {needed:,} calibration rows, even if every answer is right, "
            f"but there are {rows:,}. About {10 * needed:,} work well."
        )


def why_none(confidence: np.ndarray, right: np.ndarray, precision: float) -> str:
    """For a promise under which nothing is answered."""
    order = np.argsort(-confidence, kind="stable")
    rows = np.arange(1, len(right) + 1)
    seen = np.cumsum(right[order]) / rows
    at = int(np.argmax((seen - precision) * np.sqrt(rows)))
    start = f"These {len(right):,} rows cannot show a precision of {precision:g}, so no text will be answered."
    if seen[at] < precision + (1 - precision) / 10:
        return f"{start} Even the surest answers fall short: add examples, or ask for less."
    needed = max(2 * len(right), math.ceil(rows_needed(precision, RISK / 4, seen[at]) * len(right) / rows[at]))
    return (
        f"{start} The surest {rows[at]:,} were {seen[at]:.0%} right, which suggests that about {needed:,} are needed."
    )


def paint(figure: "Figure", threshold: AbstentionThreshold, confidence: np.ndarray, right: np.ndarray) -> None:
    axes, rows = figure.subplots(), np.arange(1, len(right) + 1)
    seen = np.cumsum(right[np.argsort(-confidence, kind="stable")]) / rows
    axes.plot(100 * rows / len(rows), 100 * seen, label=f"on the {len(rows):,} calibration rows")
    axes.axhline(100 * threshold.precision, color="0.5", linestyle=":", label="promised")
    axes.axvline(100 * threshold.answered, color="C1", label=f"threshold: {threshold.answered:.0%} are answered")
    axes.set(xlabel="rows answered, the surest first (%)", ylabel="answers that are right (%)", xlim=(-1, 100))
    axes.legend(loc="lower left")
