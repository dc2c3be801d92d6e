"""The labelled rows on which a model's abstention threshold is set, and set again whenever the model changes."""

import math
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from batchicl.prediction.abstention import RISK, AbstentionThreshold, check_rows, rows_needed
from batchicl.prediction.predictions import Predictions
from batchicl.prediction.seen_texts import SeenTexts
from batchicl.task.inputs import as_several, format_list, is_missing, type_name
from batchicl.task.levels import classes_under
from batchicl.task.renaming import Renaming
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.utils import drawing
from batchicl.utils.hashing import digest_of, row_digest

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HOW_TO_CALIBRATE = (
    "Call calibrate(texts, labels) with a labelled sample of real texts and save the model again, or give them to "
    "batchicl predict as --calibration FILE."
)
# These two shape only the advice that is given when no threshold passes. They are rough choices, not tuned.
# More rows are advised if the surest answers avoid at least this share of the mistakes that the target allows.
MIN_HEADROOM = 0.1
# The advice assumes that the search will divide its risk among this many starting places.
ASSUMED_STARTS = 4


class CalibrationRow(NamedTuple):
    """A calibration row is a labelled text, drawn at random from the texts that the model will answer."""

    text: Fields
    labels: tuple[Any, ...]
    """The labels are empty where no class fits."""
    mistake: float | None = None
    """If the model's last answer for the text was wrong, this is that answer's confidence."""


@dataclass(frozen=True)
class CalibrationSet:
    """A calibration set holds a target precision, and the rows on which the threshold for it is set.

    In its methods, `trained` holds the digests of the texts that the model's weights were trained on.
    """

    precision: float
    rows: tuple[CalibrationRow, ...] = ()
    threshold: AbstentionThreshold | None = None
    """The threshold is None until it has been set for the present model."""

    @classmethod
    def read(cls, task: Task, texts: Any, labels: Any, precision: float, trained: Collection[str]) -> "CalibrationSet":
        """Check a user's labelled texts, and keep the distinct ones that are new to the model."""
        texts, labels = task.paired(texts, labels)
        classes = {label: label for label in task.classes}
        seen = SeenTexts(task, trained)
        distinct: dict[tuple[str, tuple[Any, ...]], CalibrationRow] = {}
        for text, label in sorted(zip(texts, labels, strict=True), key=lambda pair: pair[0]):
            row = CalibrationRow(text, _as_classes(label, classes))
            if any(text) and text not in seen:
                distinct.setdefault((seen.key(text), row.labels), row)

        left_out = len(texts) - len(distinct)
        if left_out:
            warnings.warn(
                f"Leaving out {left_out:,} calibration rows that show nothing: they are empty, copies of others, or "
                "texts that the model has learned from or picked.",
                stacklevel=3,
            )
        check_rows(len(distinct), precision)
        return cls(float(precision), tuple(distinct[key] for key in sorted(distinct)))

    def digest(self) -> str:
        """Return a digest of the target precision and the rows. Where no rows were kept, the threshold stands in."""
        labelled_texts = [(row.text, row.labels) for row in self.rows]
        threshold = None if self.rows else repr(self.threshold)
        return digest_of(self.precision, labelled_texts, threshold)

    def without_threshold(self) -> "CalibrationSet":
        """Return this set with no threshold, for a model that has changed."""
        return replace(self, threshold=None)

    @property
    def labels(self) -> list[Any]:
        """The rows name these classes, some of which the model may no longer have."""
        return list(dict.fromkeys(label for row in self.rows for label in row.labels))

    def renamed(self, renaming: Renaming) -> "CalibrationSet":
        """Return this set for the new classes, with no threshold. No class fits a row whose labels are all retired."""
        distinct: dict[tuple[str, tuple[Any, ...]], CalibrationRow] = {}
        for row in self.rows:
            # While rows name classes that are gone, the labels may differ in type.
            labels = tuple(sorted(renaming.groups(row.labels), key=lambda label: (type_name(label), label)))
            distinct.setdefault((row_digest(row.text), labels), row._replace(labels=labels))
        return CalibrationSet(self.precision, tuple(distinct.values()))

    def usable(self, task: Task, trained: Collection[str]) -> list[int]:
        """Return the positions of the rows that are new to the model, or refuse if they are too few for a threshold."""
        seen = SeenTexts(task, trained)
        field_count = len(task.template.fields)
        positions = [at for at, row in enumerate(self.rows) if len(row.text) == field_count and row.text not in seen]
        try:
            check_rows(len(positions), self.precision)
        except ValueError as error:
            cause = "its rows were not kept"
            if self.rows:
                cause = f"only {len(positions):,} of its calibration rows are new to it"
            raise ValueError(
                f"This model has changed since it was calibrated for a precision of {self.precision:g}, and {cause}, "
                f"so its guarantee cannot be kept. {HOW_TO_CALIBRATE} To answer every text with no precision "
                "guarantee, leave out abstain=True, or give the command --no-promise."
            ) from error
        return positions

    def with_threshold(
        self,
        task: Task,
        trained: Collection[str],
        predict: Callable[[list[Fields]], Predictions],
        plot: drawing.Target = None,
    ) -> "CalibrationSet":
        """Return this set with the threshold for the model whose answers `predict` gives."""
        usable = self.usable(task, trained)
        rows = list(self.rows)
        predictions = predict([rows[at].text for at in usable])
        confidences = np.nan_to_num(predictions.confidence).tolist()
        successes = []
        for at, row_confidence, is_chosen in zip(usable, confidences, predictions.chosen, strict=True):
            answer = {task.classes[index] for index in np.flatnonzero(is_chosen)}
            if row_confidence > 0 and answer == set(rows[at].labels):
                rows[at] = rows[at]._replace(mistake=None)
                successes.append(row_confidence)
            else:
                rows[at] = rows[at]._replace(mistake=row_confidence)

        # Rows that have since become examples are mostly the mistakes. Without them the rest would flatter the model,
        # so a mistake counts even when its row is no longer usable.
        mistakes = [row.mistake for row in rows if row.mistake is not None]
        confidence = np.array(mistakes + successes)
        right = np.arange(len(confidence)) >= len(mistakes)
        threshold = AbstentionThreshold.fit(confidence, right, self.precision)
        if cause := _explain_lost_classes([rows[at] for at in usable], task, threshold):
            warnings.warn(cause, stacklevel=3)
        elif not threshold.answered:
            warnings.warn(explain_no_threshold(confidence, right, self.precision), stacklevel=3)
        drawing.draw(plot, _paint_precision_curve, threshold, confidence, right)
        return CalibrationSet(self.precision, tuple(rows), threshold)


def _as_classes(label: Any, classes: dict[Any, Any]) -> tuple[Any, ...]:
    """Return a row's labels as the model's own values, sorted. `classes` maps each of those values to itself."""
    given = [] if is_missing(label) else as_several(label)
    for each in given:
        if type_name(each) is None or each not in classes:
            advice = "Where no class fits, the label is None, or in a file an empty cell."
            if below := classes_under(each, tuple(classes)):
                advice = f"It lacks a lower level. Fill that in, as in {below[0]!r}."
            listed = format_list(tuple(classes))
            raise ValueError(f"The calibration label {each!r:.60} is not one of the model's ({listed}). {advice}")
    return tuple(sorted({classes[each] for each in given}))


def _explain_lost_classes(rows: list[CalibrationRow], task: Task, threshold: AbstentionThreshold) -> str | None:
    """Return a message if some rows name classes that the task no longer has, and otherwise None."""
    lost = {label for row in rows for label in row.labels}.difference(task.classes)
    if not lost:
        return None
    names = sorted(map(repr, lost))
    count = sum(not lost.isdisjoint(row.labels) for row in rows)
    effect = "fewer texts may be answered" if threshold.answered else "no text will be answered"
    return (
        f"{count:,} of the {len(rows):,} calibration rows name classes that no longer exist ({format_list(names)}). "
        f"They count as mistakes, so {effect}. Say what became of each class with rename_classes({{{names[0]}: "
        "new_name}), or with None to retire it (--rename-class or --retire-class). If one was split, calibrate again."
    )


def explain_no_threshold(confidence: np.ndarray, right: np.ndarray, precision: float) -> str:
    """Return a message that says why no threshold passed, and whether more calibration rows would help."""
    rows, running_precision = _precision_curve(confidence, right)
    # The most promising threshold is the one whose precision is the most standard errors above the target.
    best = int(np.argmax((running_precision - precision) * np.sqrt(rows)))
    best_rows = rows[best]
    best_precision = running_precision[best]

    verdict = f"These {len(right):,} rows cannot show a precision of {precision:g}, so no text will be answered."
    if best_precision < precision + (1 - precision) * MIN_HEADROOM:
        return f"{verdict} Even the surest answers fall short: add examples, or ask for less."
    answered_needed = rows_needed(precision, RISK / ASSUMED_STARTS, best_precision)
    needed = max(2 * len(right), math.ceil(answered_needed * len(right) / best_rows))
    return (
        f"{verdict} The surest {best_rows:,} were {best_precision:.0%} right, "
        f"which suggests that about {needed:,} are needed."
    )


def _precision_curve(confidence: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each possible number of answered rows, and the precision of that many of the surest."""
    surest_first = np.argsort(-confidence, kind="stable")
    rows = np.arange(1, len(right) + 1)
    return rows, np.cumsum(right[surest_first]) / rows


def _paint_precision_curve(
    figure: "Figure", threshold: AbstentionThreshold, confidence: np.ndarray, right: np.ndarray
) -> None:
    rows, running_precision = _precision_curve(confidence, right)
    axes = figure.subplots()
    axes.plot(100 * rows / len(rows), 100 * running_precision, label=f"on the {len(rows):,} calibration rows")
    axes.axhline(100 * threshold.precision, color="0.5", linestyle=":", label="target precision")
    axes.axvline(100 * threshold.answered, color="C1", label=f"threshold: {threshold.answered:.0%} are answered")
    axes.set(xlabel="rows answered, the surest first (%)", ylabel="answers that are right (%)", xlim=(-1, 100))
    axes.legend(loc="lower left")
