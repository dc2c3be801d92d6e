"""Abstention at a target precision (after Angelopoulos et al., 2021), and the labelled rows that set its threshold."""

import math
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.special import bdtr

from batchicl.prediction.predictions import Predictions
from batchicl.task.inputs import as_several, format_list, is_missing, type_name
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.utils import drawing
from batchicl.utils.hashing import digest_of, row_digest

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
        scores = confidence[order]
        errors = np.cumsum(~right[order])
        ample = len(right) / rows_needed(precision)
        count = max(2 if ample >= 3 else 1, int(math.log2(ample)))
        starts = rows_needed(precision, RISK / count) * 2 ** np.arange(count)
        risk, started, best = 0.0, 0, 0
        for rows in np.flatnonzero(np.diff(scores, append=-1)) + 1:  # equal scores stand or fall together
            reached = int((starts <= rows).sum())
            risk = risk + RISK / count * (reached - started)
            started = reached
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
    axes = figure.subplots()
    rows = np.arange(1, len(right) + 1)
    seen = np.cumsum(right[np.argsort(-confidence, kind="stable")]) / rows
    axes.plot(100 * rows / len(rows), 100 * seen, label=f"on the {len(rows):,} calibration rows")
    axes.axhline(100 * threshold.precision, color="0.5", linestyle=":", label="promised")
    axes.axvline(100 * threshold.answered, color="C1", label=f"threshold: {threshold.answered:.0%} are answered")
    axes.set(xlabel="rows answered, the surest first (%)", ylabel="answers that are right (%)", xlim=(-1, 100))
    axes.legend(loc="lower left")


HOW_TO_CALIBRATE = (
    "Call calibrate(texts, labels) with labelled rows of real traffic and save the model again, or give them to "
    "batchicl predict as --calibration FILE."
)


class CalibrationRow(NamedTuple):
    """A labelled text of real traffic."""

    text: Fields
    labels: tuple[Any, ...]
    """Empty where no class fits."""
    mistake: float | None = None
    """The confidence of its last answer, if that was wrong."""


@dataclass(frozen=True)
class CalibrationSet:
    """The precision that is promised, and the rows on which its threshold is set."""

    precision: float
    rows: tuple[CalibrationRow, ...] = ()
    threshold: AbstentionThreshold | None = None
    """None until the threshold is set for the present model."""

    @classmethod
    def read(cls, task: Task, texts: Any, labels: Any, precision: float, trained: Collection[str]) -> "CalibrationSet":
        """`trained` has the digests of the texts that the model's weights were trained on."""
        texts, labels = task.paired(texts, labels)
        classes = {label: label for label in task.classes}
        known = _SeenTexts(task, trained)
        distinct: dict[tuple[str, tuple[Any, ...]], CalibrationRow] = {}
        for text, label in sorted(zip(texts, labels, strict=True), key=lambda pair: pair[0]):
            given = [] if is_missing(label) else as_several(label)
            if unknown := [each for each in given if type_name(each) is None or each not in classes]:
                raise ValueError(
                    f"The calibration label {unknown[0]!r:.60} is not one of the model's "
                    f"({format_list(task.classes)}). "
                    "Where no class fits, the label is None, or in a file an empty cell."
                )
            if any(text) and text not in known:
                row = CalibrationRow(text, tuple(sorted({classes[each] for each in given})))
                distinct.setdefault((known.key(text), row.labels), row)
        if left_out := len(texts) - len(distinct):
            warnings.warn(
                f"Leaving out {left_out:,} calibration rows that show nothing: they are empty, copies of others, or "
                "texts that the model has learned from or picked.",
                stacklevel=3,
            )
        check_rows(len(distinct), precision)
        return cls(float(precision), tuple(distinct[key] for key in sorted(distinct)))

    def digest(self) -> str:
        return digest_of(self.precision, [row[:2] for row in self.rows], None if self.rows else repr(self.threshold))

    def without_threshold(self) -> "CalibrationSet":
        """For a model that has changed."""
        return replace(self, threshold=None)

    def usable(self, task: Task, trained: Collection[str]) -> list[int]:
        """The rows that are new to the model. It refuses if they are too few to set a threshold."""
        known = _SeenTexts(task, trained)
        fields = len(task.template.fields)
        rows = [n for n, row in enumerate(self.rows) if len(row.text) == fields and row.text not in known]
        try:
            check_rows(len(rows), self.precision)
        except ValueError as error:
            cause = (
                f"only {len(rows):,} of its calibration rows are new to it" if self.rows else "its rows were not kept"
            )
            raise ValueError(
                f"This model has changed since it was calibrated for a precision of {self.precision:g}, and {cause}, "
                f"so that promise cannot be kept. {HOW_TO_CALIBRATE} To answer every text with no promise, leave out "
                "abstain=True, or give the command --no-promise."
            ) from error
        return rows

    def with_threshold(
        self,
        task: Task,
        trained: Collection[str],
        predict: Callable[[list[Fields]], Predictions],
        plot: drawing.Target = None,
    ) -> "CalibrationSet":
        """With the threshold for a model that gives these answers."""
        usable = self.usable(task, trained)
        rows = list(self.rows)
        predictions = predict([rows[n].text for n in usable])
        confidence = np.nan_to_num(predictions.confidence)
        answers = [np.flatnonzero(row) for row in predictions.chosen]
        successes = []
        for n, sure, places in zip(usable, confidence.tolist(), answers, strict=True):
            is_right = sure > 0 and {task.classes[place] for place in places} == set(rows[n].labels)
            rows[n] = rows[n]._replace(mistake=None if is_right else sure)
            successes += [sure] if is_right else []
        # Rows that have since become examples are mostly the mistakes. Without them the rest would flatter the model.
        mistakes = [row.mistake for row in rows if row.mistake is not None]
        confidence = np.array(mistakes + successes)
        right = np.arange(len(mistakes + successes)) >= len(mistakes)
        threshold = AbstentionThreshold.fit(confidence, right, self.precision)
        if not threshold.answered:
            warnings.warn(why_none(confidence, right, self.precision), stacklevel=3)
        drawing.draw(plot, paint, threshold, confidence, right)
        return CalibrationSet(self.precision, tuple(rows), threshold)


class _SeenTexts:
    """All the labelled texts that the model has learned from, and their near copies."""

    def __init__(self, task: Task, trained: Collection[str]) -> None:
        self._shared = task.shared_sentences()
        self._trained = trained
        self._keys = set(map(self.key, [*task.with_stand_ins().texts, *task.off_topic]))

    def key(self, text: Fields) -> str:
        """Whatever its case, spacing and final stop, and with or without the examples' footer."""
        return row_digest(value.rstrip(" .!?\N{HORIZONTAL ELLIPSIS}") for value in self._shared.without(text))

    def __contains__(self, text: Fields) -> bool:
        return self.key(text) in self._keys or row_digest(text) in self._trained
