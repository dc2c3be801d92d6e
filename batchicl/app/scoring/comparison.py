"""`Comparison`, which holds what scoring some models on the same labelled rows has found."""

import os
from dataclasses import dataclass
from pathlib import Path

from batchicl.prediction.intervals import Estimate


@dataclass(frozen=True)
class ClassScore:
    """A class's score is its recall in a task with one label for each text, and otherwise its F1."""

    label: str
    wanted: int
    """This many of the gold rows or spans have the class."""
    given: int
    """The model gave the class this many times."""
    right: int
    score: Estimate | None
    """The score is None if no gold row has the class."""
    difference: Estimate | None
    """The difference is this score minus the first model's. The first model has None."""


@dataclass(frozen=True)
class Answering:
    """This record tells what a calibrated model answers when it may abstain."""

    target: float
    """The model was calibrated for this precision."""
    answered: int
    precision: Estimate | None
    """This share of the answered rows is exactly right. It is None if no row is answered."""
    calibration_rows: int
    """This many of the gold rows also set the model's threshold."""


@dataclass(frozen=True)
class ModelScore:
    """This record holds one model's figures. Each `Estimate` has a `value`, and a 90% interval from `low` to `high`."""

    score: Estimate
    difference: Estimate | None
    """The difference is this score minus the first model's. The first model has None."""
    classes: list[ClassScore]
    """All the models list the same classes, in the same order."""
    answering: Answering | None

    @property
    def is_clearly_worse(self) -> bool:
        """The model is clearly worse than the first if the difference's whole interval is under 0."""
        return self.difference is not None and self.difference.high < 0

    @property
    def is_clearly_better(self) -> bool:
        """The model is clearly better than the first if the difference's whole interval is over 0."""
        return self.difference is not None and self.difference.low > 0

    @property
    def worse_classes(self) -> list[ClassScore]:
        """These classes score lower than under the first model. The surest fall comes first."""
        fallen = [
            (each.difference.high, each) for each in self.classes if each.difference and each.difference.value < 0
        ]
        return [each for _, each in sorted(fallen, key=lambda pair: pair[0])]


@dataclass(frozen=True)
class ScoredRow:
    """A scored row has its right label and each model's answer, written as text."""

    place: str
    """The place names the row as the user knows it."""
    text: str
    label: str
    answers: dict[str, str | None]
    """Each model gave this answer, or None if it had none."""
    right: dict[str, bool]
    changes: dict[str, str]
    """Each model that answers otherwise than the first has "better", "worse", or "different" if it is as wrong."""


@dataclass(frozen=True, repr=False)
class Comparison:
    """A comparison has the scores of one or more models on the same labelled rows. It prints as a table."""

    measure: str
    """The measure is "accuracy", "F1" for several labels and for spans, or "exact match" for generation."""
    models: dict[str, ModelScore]
    """Each model has a `score`, a `difference` from the first model, `classes`, `worse_classes`, `is_clearly_worse`
    and `is_clearly_better`. A score or a difference has a `value`, and a 90% interval from `low` to `high`."""
    rows: list[ScoredRow]
    """Each row that was scored has its `place`, `text` and `label`, and by model its `answers`, whether they are
    `right`, and any `changes` from the first model: "better", "worse" or "different"."""
    left_out: dict[str, int]
    """This counts the other rows by the reason: a model "learned" from them, they were "picked", or are "blank"."""
    notes: list[str]
    """The notes are sentences on what the figures leave out or count as mistakes."""

    def changed_rows(self, name: str, change: str) -> list[ScoredRow]:
        """Return the rows on which the named model is "better" or "worse" than the first, or only "different"."""
        return [row for row in self.rows if row.changes.get(name) == change]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page (.html), the figures and rows (.json), or a sheet of the rows (such as .csv or .xlsx)."""
        from batchicl.app.scoring.saving import write_report

        write_report(self, Path(path))

    def __repr__(self) -> str:
        from batchicl.app.scoring.text import as_text

        return as_text(self)
