"""Training for a single task: rows are held out, and whole models are judged on them."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import sacrebleu

from batchicl.aggregators.reader.aggregator import MAX_EXAMPLES
from batchicl.data.tasks import Rows, TaskData
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.predictions import Predictions
from batchicl.task.kinds.multi_label import as_several
from batchicl.train.base_module import Measures
from batchicl.utils.fingerprint import row_digest

ONE_ROW_IN, MIN_HELD_OUT = 6, 3
MAX_HELD_OUT = {"classification": 500, "multi_label": 500, "generation": 100}


def with_held_out(task: TaskData, rows: Rows, trained_before: Collection[str] = ()) -> TaskData:
    """A sixth of each class becomes the test rows, whatever the rows' order. Copies of a text stay together.

    Rows that the start was trained on would flatter it, so they are never held out.
    """
    digests = [row_digest(text.values()) for text in rows.texts]
    order = sorted(range(len(rows)), key=lambda row: (digests[row], str(rows.texts[row]), str(rows.labels[row])))
    groups = rows.labels if task.kind == "classification" else [None] * len(rows)
    sizes, taken, held = Counter(groups), Counter[object](), set[str]()
    share = min(1 / ONE_ROW_IN, MAX_HELD_OUT[task.kind] / len(rows))
    copies = Counter(digests)
    for row in order:
        digest, group = digests[row], groups[row]
        fits = taken[group] + copies[digest] <= min(share * sizes[group] + 0.5, sizes[group] - 1)
        if fits and digest not in held and digest not in trained_before:
            held.add(digest)
            taken[group] += copies[digest]
    train, test = (rows.take(row for row in order if (digests[row] in held) == side) for side in (False, True))
    if len(test) < MIN_HELD_OUT and any(digest in trained_before for digest in digests):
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
    needed = [] if task.kind == "generation" else list(first.values())
    return rows.take(sorted(list(dict.fromkeys([*needed, *range(len(rows))]))[:MAX_EXAMPLES]))


def judged(fit: LMPredictor, rows: Rows) -> Measures:
    if fit.task.kind != "generation":
        return measured(fit.predictions(rows.texts), truth_of(fit, rows))
    pairs = list(
        zip(
            [answer.text for answer in fit.generate(rows.texts, fit.room_to_answer)],
            fit.task.answers_for(rows.given_labels),
            strict=True,
        )
    )
    return {
        "chrF": np.array([sacrebleu.sentence_chrf(given, [wanted]).score for given, wanted in pairs]),
        "exact match": np.array([100.0 * (given == wanted) for given, wanted in pairs]),
    }


def truth_of(fit: LMPredictor, rows: Rows) -> np.ndarray:
    """[rows, classes] Boolean."""
    place_of = {label: place for place, label in enumerate(fit.task.classes)}
    return fit.task.indicators([[place_of[y] for y in as_several(own) if y in place_of] for own in rows.labels])


def measured(predictions: Predictions, truth: np.ndarray) -> Measures:
    probabilities, chosen = np.nan_to_num(predictions.probabilities), predictions.chosen
    right = 100.0 * (chosen == truth).all(1)
    if predictions.threshold is None:
        return {"log loss": -np.log((probabilities * truth).sum(1).clip(1e-12)), "accuracy": right}
    sizes = chosen.sum(1) + truth.sum(1)
    return {
        "log loss": -np.log(np.where(truth, probabilities, 1 - probabilities).clip(1e-12)).sum(1),
        "F1 by row": np.where(sizes > 0, 200 * (chosen & truth).sum(1) / sizes.clip(1), 100),
        "exact match": right,
    }
