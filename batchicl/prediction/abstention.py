"""The confidence threshold that guarantees a target precision, by Learn then Test (Angelopoulos et al., 2021)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
from scipy.special import bdtr

from batchicl.prediction.predictions import Predictions
from batchicl.task.template import Fields

# The guarantee fails with at most this probability, over the draw of the calibration rows. It is the documented 90%
# confidence.
RISK = 0.1
# No probability reaches this threshold, and JSON can hold it, unlike infinity.
NEVER = 2.0
# A threshold is lowered by this allowance for rounding, so that the row at the threshold is answered in any batch.
ROUNDING_MARGIN = 1e-6
# The search gets a second starting place from this many times the fewest usable rows. It is a rough choice, not tuned.
ROWS_FOR_TWO_STARTS = 3
# Users are advised to label this many times the fewest usable rows. It is a rule of thumb.
ADVISED_ROWS_FACTOR = 10
# `rows_needed` searches in steps of one part in this many. Its answer is then only advice, so that is fine enough.
SEARCH_STEP_DIVISOR = 20


@dataclass(frozen=True)
class AbstentionThreshold:
    """A model answers the texts whose confidence reaches this threshold, and abstains on the others."""

    precision: float
    """The target precision is the share of the answers that must be right."""
    threshold: float
    answered: float
    """This share of the calibration rows reaches the threshold."""

    @classmethod
    def fit(cls, confidence: np.ndarray, right: np.ndarray, precision: float) -> "AbstentionThreshold":
        """Find the lowest threshold that passes an exact binomial test, in a fallback sequence (Wiens, 2003).

        Thresholds are tested from the top, and one that passes hands its share of the risk to the next. The risk is
        divided among a few starting places, so that one early mistake does not end the search.
        """
        check_rows(len(right), precision)
        order = np.argsort(-confidence, kind="stable")
        sorted_confidence = confidence[order]
        mistakes = np.cumsum(~right[order])
        starts = _starting_places(len(right), precision)
        # A threshold cannot part rows of equal confidence, so only the ends of their runs are tested.
        candidates = np.flatnonzero(np.diff(sorted_confidence, append=-1)) + 1

        risk_in_hand = 0.0
        starts_used = 0
        answered_rows = 0
        for rows in candidates:
            starts_reached = int((starts <= rows).sum())
            risk_in_hand += RISK / len(starts) * (starts_reached - starts_used)
            starts_used = starts_reached
            # The p-value is the chance of so few mistakes if the true precision were only the target.
            if risk_in_hand and bdtr(mistakes[rows - 1], rows, 1 - precision) <= risk_in_hand:
                answered_rows = int(rows)
            else:
                risk_in_hand = 0.0

        threshold = float(sorted_confidence[answered_rows - 1]) - ROUNDING_MARGIN if answered_rows else NEVER
        return cls(float(precision), threshold, answered_rows / len(right))

    def __str__(self) -> str:
        return f"Answering about {self.answered:.0%} of the rows, to keep a precision of {self.precision:g}."

    def answers(self, confidence: np.ndarray) -> np.ndarray:
        """Return whether each confidence is high enough for an answer."""
        return confidence >= self.threshold

    def applied(self, predictions: Predictions, texts: Sequence[Fields]) -> Predictions:
        """Return the predictions with abstentions under the threshold. An empty text is never answered."""
        has_content = np.array(list(map(any, texts)), bool)
        is_answered = self.answers(predictions.confidence) & has_content
        return predictions.abstaining(~is_answered)


def _starting_places(rows: int, precision: float) -> np.ndarray:
    """Return the numbers of answered rows at which the search gets an equal share of the risk.

    The first is the fewest rows that can pass the test on that share, and each later place is twice the one before.
    """
    surplus = rows / rows_needed(precision)
    fewest_places = 2 if surplus >= ROWS_FOR_TWO_STARTS else 1
    count = max(fewest_places, int(math.log2(surplus)))
    return rows_needed(precision, RISK / count) * 2 ** np.arange(count)


def rows_needed(precision: float, risk: float = RISK, share_right: float = 1.0) -> int:
    """Return how many answered rows would pass the test for a target precision, if `share_right` of them are right."""
    rows = math.ceil(math.log(risk) / math.log(precision))
    while bdtr(round(rows * (1 - share_right)), rows, 1 - precision) > risk:
        rows += 1 + rows // SEARCH_STEP_DIVISOR
    return rows


def check_rows(rows: int, precision: float) -> None:
    """Refuse a target precision that is no share, or that so few calibration rows could never show."""
    if not isinstance(precision, Real) or not 0 < precision < 1:
        raise ValueError(f"precision is a share between 0 and 1, such as 0.95, not {precision!r}.")
    needed = rows_needed(precision)
    if rows < needed:
        raise ValueError(
            f"A precision of {precision:g} needs at least {needed:,} calibration rows, even if every answer is right, "
            f"but there are {rows:,}. About {ADVISED_ROWS_FACTOR * needed:,} work well."
        )
