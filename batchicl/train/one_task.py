"""Training for a single task: rows are held out, and whole models are judged on them."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import sacrebleu

from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.metrics import by_row
from batchicl.task.inputs import MAX_EXAMPLES, as_several
from batchicl.task.kinds import indicator_matrix
from batchicl.task.task import Task
from batchicl.train.base_module import Measures
from batchicl.utils.hashing import row_digest

ONE_ROW_IN, MIN_HELD_OUT = 6, 3


def with_held_out(task: TaskData, rows: Rows, trained_before: Collection[str] = ()) -> TaskData:
    """A sixth of each class becomes the test rows, whatever the rows' order. Copies of a text stay together.

    Rows that the start was trained on would flatter it, so they are never held out.
    """
    train, test = rows.split(task.kind, min(1 / ONE_ROW_IN, task.kind.max_held_out / len(rows)), trained_before)
    if len(test) < MIN_HELD_OUT and any(row_digest(text.values()) in trained_before for text in rows.texts):
        raise ValueError(
            f"{task.name} has too few rows that the start has not been trained on, so the result could not be judged. "
            "Add new rows, or leave out --model.start_from."
        )
    if len(test) < MIN_HELD_OUT:
        raise ValueError(
            f"{task.name} has too few rows to train on: a sixth of each class is held out, and that gives {len(test)}. "
            "With so few, use fit or predict."
        )
    return replace(task, train=train, test=test)


def as_examples(task: TaskData, rows: Rows) -> Rows:
    """No more than a model takes, with each label among them."""
    first = {label: row for row in reversed(range(len(rows))) for label in as_several(rows.labels[row])}
    needed = [] if not task.kind.has_classes else list(first.values())
    return rows.take(sorted(list(dict.fromkeys([*needed, *range(len(rows))]))[:MAX_EXAMPLES]))


def measure(fit: LMPredictor, rows: Rows) -> Measures:
    if fit.task.kind.has_classes:
        return by_row(fit.predict(rows.texts), truth_of(fit.task, rows))
    answers = fit.predict(rows.texts, max_new_tokens=fit.bound.room_to_answer).strings()
    pairs = list(zip(answers, fit.task.answers_for(rows.given_labels), strict=True))
    return {
        "chrF": np.array([sacrebleu.sentence_chrf(given, [wanted]).score for given, wanted in pairs]),
        "exact match": np.array([100.0 * (given == wanted) for given, wanted in pairs]),
    }


def truth_of(task: Task, rows: Rows) -> np.ndarray:
    """[rows, classes] Boolean."""
    return indicator_matrix(list(map(as_several, rows.labels)), task.classes)
