"""Helpers for training on the rows of one task: holding rows out, and judging a fitted model on them."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import sacrebleu

from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.metrics import by_row
from batchicl.task.indicators import indicator_matrix
from batchicl.task.inputs import MAX_EXAMPLES, as_several
from batchicl.task.task import Task
from batchicl.train.base_module import Measures
from batchicl.utils.hashing import row_digest

# This share of each class is held out, which leaves most rows to train on. It is a rough choice, not tuned.
HELD_OUT_SHARE = 1 / 6
# Fewer held-out rows than this could not judge a result at all. It is a rough choice, not tuned.
MIN_HELD_OUT = 3


def with_held_out(task: TaskData, rows: Rows, trained_before: Collection[str] = ()) -> TaskData:
    """Return `task` with a sixth of each class of `rows` as its test rows, and the rest as its training rows.

    The split does not depend on the rows' order, and copies of a text stay together. `trained_before` has the digests
    of the rows that the start was trained on. Those rows would flatter the start, so they are never held out.
    """
    share = min(HELD_OUT_SHARE, task.kind.max_held_out / len(rows))
    train, test = rows.split(task.kind, share, trained_before)
    if len(test) >= MIN_HELD_OUT:
        return replace(task, train=train, test=test)
    if any(row_digest(text.values()) in trained_before for text in rows.texts):
        raise ValueError(
            f"{task.name} has too few rows that the start has not been trained on, so the result could not be judged. "
            "Add new rows, or leave out --model.start_from."
        )
    raise ValueError(
        f"{task.name} has too few rows to train on: a sixth of each class is held out, and that gives {len(test)}. "
        "With so few, use fit or predict."
    )


def as_examples(task: TaskData, rows: Rows) -> Rows:
    """Return as many of the rows as a model takes as examples, in their order, with every class among them."""
    first_row_of: dict[Any, int] = {}
    if task.kind.has_classes:
        for row in reversed(range(len(rows))):
            for label in as_several(rows.labels[row]):
                first_row_of[label] = row
    by_priority = list(dict.fromkeys([*first_row_of.values(), *range(len(rows))]))
    return rows.take(sorted(by_priority[:MAX_EXAMPLES]))


def measure(fit: LMPredictor, rows: Rows) -> Measures:
    """Measure a fitted model's answer for each of the rows."""
    if fit.task.kind.has_classes:
        return by_row(fit.predict(rows.texts), truth_of(fit.task, rows))
    answers = fit.predict(rows.texts, max_new_tokens=fit.bound.room_to_answer).strings()
    pairs = list(zip(answers, fit.task.answers_for(rows.given_labels), strict=True))
    return {
        "chrF": np.array([sacrebleu.sentence_chrf(given, [wanted]).score for given, wanted in pairs]),
        "exact match": np.array([100.0 * (given == wanted) for given, wanted in pairs]),
    }


def truth_of(task: Task, rows: Rows) -> np.ndarray:
    """Return a boolean matrix [rows, classes] that says which labels each row has."""
    return indicator_matrix([as_several(labels) for labels in rows.labels], task.classes)
