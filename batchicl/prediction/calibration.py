"""Labelled rows of real traffic. They stay with the examples, so that the threshold can be set again."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from batchicl.prediction.abstention import AbstentionThreshold, check_rows, paint, why_none
from batchicl.prediction.predictions import Predictions
from batchicl.task.inputs import as_several, is_missing, listed, type_name
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.utils import drawing
from batchicl.utils.hashing import digest_of, row_digest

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
        classes, known = {label: label for label in task.classes}, _SeenTexts(task, trained)
        distinct: dict[tuple[str, tuple[Any, ...]], CalibrationRow] = {}
        for text, label in sorted(zip(texts, labels, strict=True), key=lambda pair: pair[0]):
            given = [] if is_missing(label) else as_several(label)
            if unknown := [each for each in given if type_name(each) is None or each not in classes]:
                raise ValueError(
                    f"The calibration label {unknown[0]!r:.60} is not one of the model's ({listed(task.classes)}). "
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
        known, fields = _SeenTexts(task, trained), len(task.template.fields)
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
        usable, rows = self.usable(task, trained), list(self.rows)
        predictions = predict([rows[n].text for n in usable])
        confidence, answers = np.nan_to_num(predictions.confidence), [np.flatnonzero(row) for row in predictions.chosen]
        successes = []
        for n, sure, places in zip(usable, confidence.tolist(), answers, strict=True):
            is_right = sure > 0 and {task.classes[place] for place in places} == set(rows[n].labels)
            rows[n] = rows[n]._replace(mistake=None if is_right else sure)
            successes += [sure] * is_right
        # Rows that have since become examples are mostly the mistakes. Without them the rest would flatter the model.
        mistakes = [row.mistake for row in rows if row.mistake is not None]
        confidence, right = np.array(mistakes + successes), np.arange(len(mistakes + successes)) >= len(mistakes)
        threshold = AbstentionThreshold.fit(confidence, right, self.precision)
        if not threshold.answered:
            warnings.warn(why_none(confidence, right, self.precision), stacklevel=3)
        drawing.draw(plot, paint, threshold, confidence, right)
        return CalibrationSet(self.precision, tuple(rows), threshold)


class _SeenTexts:
    """All the labelled texts that the model has learned from, and their near copies."""

    def __init__(self, task: Task, trained: Collection[str]) -> None:
        self._shared, self._trained = task.shared_sentences(), trained
        self._keys = set(map(self.key, [*task.with_stand_ins().texts, *task.off_topic]))

    def key(self, text: Fields) -> str:
        """Whatever its case, spacing and final stop, and with or without the examples' footer."""
        return row_digest(value.rstrip(" .!?\N{HORIZONTAL ELLIPSIS}") for value in self._shared.without(text))

    def __contains__(self, text: Fields) -> bool:
        return self.key(text) in self._keys or row_digest(text) in self._trained
