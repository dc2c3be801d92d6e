"""A fitted model's answers to gold rows, marked as right or wrong. Nothing is fitted here."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from batchicl.prediction.gold import GoldRows, Items, as_items
from batchicl.prediction.predictions import Predictions
from batchicl.prediction.predictor import Predictor
from batchicl.task.inputs import format_list
from batchicl.task.task import Task

# A note names this many rows, so that it stays short. It is a rough choice, not tuned.
_LISTED_ROWS = 3
# A text that was read has no answer only if its JSON object was never closed.
_UNFINISHED = "The answer ran out of tokens."


@dataclass(frozen=True)
class Marks:
    """Marks hold one model's answers to the gold rows, and keep no reference to the model.

    Every score is a ratio of two sums over rows. A row's two *terms* are what it earns, and the most that it could.
    """

    gold: GoldRows
    given: list[Items | None]
    """The model gave each row this answer, before any abstention. It is None where the model had none."""
    errors: dict[int, str]
    """The errors give the reason for each row that has no answer."""
    abstained: np.ndarray | None
    """This tells whether each answer is withheld, if that was asked for."""

    @classmethod
    def of(cls, predictor: Predictor, gold: GoldRows, abstain: bool = False) -> "Marks":
        """Have the predictor answer the gold rows."""
        task = predictor.task
        predictions = predictor.predict(gold.texts_for(task), abstain=abstain)
        given = [
            None if answer is None or row in predictions.errors else as_items(answer, task, gold.class_names)
            for row, answer in enumerate(_answers_in(predictions, task))
        ]
        errors = {row: predictions.errors.get(row, _UNFINISHED) for row, items in enumerate(given) if items is None}
        return cls(gold, given, errors, predictions.abstained)

    @cached_property
    def is_right(self) -> np.ndarray:
        """This array [rows] tells whether each whole answer is right."""
        return np.array([given == wanted for given, wanted in zip(self.given, self.gold.wanted, strict=True)])

    @cached_property
    def terms(self) -> np.ndarray:
        """The terms [rows, 2] are those of micro-F1, or else of the share of right answers."""
        if self.gold.measure != "F1":
            return np.stack([self.is_right, np.ones(len(self.gold), int)], 1)
        pairs = zip((given or frozenset() for given in self.given), self.gold.wanted, strict=True)
        return np.array([(2 * len(given & wanted), len(given) + len(wanted)) for given, wanted in pairs])

    @property
    def score(self) -> float:
        """The score is the gold rows' measure, as a fraction."""
        earned, possible = self.terms.sum(0)
        return float(earned / possible)

    def terms_by_text(self) -> np.ndarray:
        """Return the terms [distinct texts, 2], summed over the copies of each text."""
        return np.stack([np.bincount(self.gold.copy_groups, column) for column in self.terms.T], 1)

    def class_counts(self) -> dict[str, dict[int, Counter[str]]]:
        """Count the items that are "right", "given" and "wanted", for each class and then each distinct text."""
        counts: dict[str, dict[int, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        for group, answer, wanted in zip(self.gold.copy_groups.tolist(), self.given, self.gold.wanted, strict=True):
            given = answer or frozenset()
            for role, items in (("right", given & wanted), ("given", given), ("wanted", wanted)):
                for item in items:
                    counts[item[-1]][group][role] += 1
        return dict(counts)

    def notes(self, name: str) -> list[str]:
        """Return a sentence for each reason that the model of this name has no answer for some rows."""
        notes = []
        for reason in sorted(set(self.errors.values())):
            places = [self.gold.places[row] for row in sorted(self.errors) if self.errors[row] == reason]
            notes.append(
                f"There is no answer from {name} for {len(places):,} of the rows, which counts against it "
                f"({format_list(places, _LISTED_ROWS)}). {reason}"
            )
        return notes


def _answers_in(predictions: Predictions, task: Task) -> list[Any]:
    """Return each row's answer, in the form of a label of this task."""
    if task.kind.has_classes:
        return [[task.classes[at] for at in np.flatnonzero(is_chosen)] for is_chosen in predictions.chosen]
    if task.kind.has_spans:
        assert predictions.spans is not None
        return list(predictions.spans)
    assert predictions.answers is not None
    return list(predictions.answers)
