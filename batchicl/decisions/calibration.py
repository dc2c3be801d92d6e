"""Labelled rows of real traffic, checked against a task."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchicl import drawing
from batchicl.decisions.promise import Promise, check_rows, paint, why_none
from batchicl.decisions.verdicts import Verdicts
from batchicl.fingerprint import digest_of
from batchicl.task.inputs import is_missing, listed, type_name
from batchicl.task.kinds.multi_label import as_several
from batchicl.task.task import Task
from batchicl.task.template import Fields


@dataclass(frozen=True)
class Calibration:
    texts: list[Fields]
    truth: np.ndarray
    """[texts, classes] Boolean. A row that no class fits is all False."""
    precision: float

    @classmethod
    def read(cls, task: Task, texts: Any, labels: Any, precision: float) -> "Calibration":
        texts, labels = task.paired(texts, labels)
        place_of, members = {label: place for place, label in enumerate(task.classes)}, []
        for label in labels:
            own = [] if is_missing(label) else as_several(label)
            if unknown := [each for each in own if type_name(each) is None or each not in place_of]:
                raise ValueError(
                    f"The calibration label {unknown[0]!r:.60} is not one of the model's ({listed(task.classes)}). "
                    "Where no class fits, the label is None, or in a file an empty cell."
                )
            members.append([place_of[each] for each in own])
        known = set(task.cleaned(task.texts))
        kept = [row for row, text in enumerate(task.cleaned(texts)) if text not in known and any(map(str.strip, text))]
        if left_out := len(texts) - len(kept):
            message = (
                f"Leaving out {left_out:,} calibration rows that are empty or are examples, since they show nothing."
            )
            warnings.warn(message, stacklevel=3)
        check_rows(len(kept), precision)
        return cls([texts[row] for row in kept], task.indicators(members)[kept], precision)

    def digest(self) -> str:
        return digest_of(self.texts, self.truth.tolist(), self.precision)

    def promise(self, verdicts: Verdicts, plot: drawing.Target = None) -> Promise:
        """From the answers to its texts."""
        right = (verdicts.chosen == self.truth).all(1)
        promise = Promise.fit(verdicts.reliability, right, self.precision)
        if not promise.answered:
            warnings.warn(why_none(verdicts.reliability, right, self.precision), stacklevel=3)
        drawing.draw(plot, paint, promise, verdicts.reliability, right)
        return promise
