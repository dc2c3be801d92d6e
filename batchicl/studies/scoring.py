"""The measures that `evaluate` reports, for each kind of task.

All but the losses and the calibration error are out of 100.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import sacrebleu
from sklearn.metrics import f1_score

from batchicl.prediction import metrics
from batchicl.prediction.abstention import AbstentionThreshold
from batchicl.prediction.predictions import Predictions
from batchicl.task.indicators import indicator_matrix
from batchicl.task.inputs import as_several
from batchicl.task.spelling import label_key
from batchicl.task.structured import parse_object

# A simulated calibration has this many rows. It is a rough choice of what a user might label.
CALIBRATION_ROWS = 300
# This many calibrations are simulated. It is a rough choice, which makes each count for one point of `promise_kept`.
CALIBRATIONS = 100


def truth_matrix(labels: Sequence[Any], classes: Sequence[Any]) -> np.ndarray:
    """Return the true labels as a boolean array [rows, labels]. Labels that no example has come after the classes."""
    rows = [[] if label is None else as_several(label) for label in labels]
    columns = list(dict.fromkeys([*classes, *chain.from_iterable(rows)]))
    return indicator_matrix(rows, columns)


def correct_labels(table: Predictions, truth: np.ndarray) -> np.ndarray:
    """Return whether each row got exactly its labels. A row with a label that no example has is always wrong."""
    classes = table.probabilities.shape[1]
    has_unknown_label = truth[:, classes:].any(1)
    return metrics.correct(table, truth[:, :classes]) & ~has_unknown_label


def measure_single_label(table: Predictions, truth: np.ndarray) -> dict[str, float]:
    """Measure the answers to rows that each have one label."""
    right = correct_labels(table, truth)
    probabilities = _pad_to_width(np.nan_to_num(table.probabilities), truth)
    return {
        "accuracy": 100 * right.mean(),
        "macro_f1": 100 * f1_score(truth.argmax(1), probabilities.argmax(1), average="macro", zero_division=0),
        "log_loss": metrics.log_loss(Predictions(probabilities), truth).mean(),
        "brier": ((probabilities - truth) ** 2).sum(1).mean(),
        "calibration_error": metrics.calibration_error(np.nan_to_num(table.confidence), right),
    }


def measure_multi_label(table: Predictions, truth: np.ndarray) -> dict[str, float]:
    """Measure the answers to rows that may have several labels. A label that is never given or wanted is left out."""
    chosen = _pad_to_width(table.chosen, truth)
    occurring = np.flatnonzero((truth | chosen).any(0))
    return {
        "micro_f1": 100 * f1_score(truth, chosen, labels=occurring, average="micro", zero_division=0),
        "macro_f1": 100 * f1_score(truth, chosen, labels=occurring, average="macro", zero_division=0),
        "exact_match": 100 * correct_labels(table, truth).mean(),
    }


def _pad_to_width(values: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Add a column of zeros for each true label that no example has."""
    return np.pad(values, [(0, 0), (0, truth.shape[1] - values.shape[1])])


def measure_abstention(table: Predictions, right: np.ndarray, precision: float, seed: int) -> dict[str, float]:
    """Measure how many rows are answered at a target precision, and how often the guarantee holds.

    The test rows stand for all real texts. Calibration rows are drawn from them, and each threshold is judged on all.
    """
    samples = np.random.default_rng(seed).integers(len(right), size=(CALIBRATIONS, CALIBRATION_ROWS))

    def answered_by(confidence: np.ndarray) -> np.ndarray:
        """Return whether each row is answered after each calibration, as an array [calibrations, rows]."""
        thresholds = [AbstentionThreshold.fit(confidence[rows], right[rows], precision) for rows in samples]
        return np.array([threshold.answers(confidence) for threshold in thresholds])

    answered = answered_by(table.confidence)
    answered_ignoring_scope = answered_by(replace(table, scope=None).confidence)
    reaches_target = (answered & right).sum(1) >= precision * answered.sum(1)
    return {
        "answered": 100 * answered.mean(),
        "answered_by_confidence": 100 * answered_ignoring_scope.mean(),
        "promise_kept": 100 * np.mean(reaches_target),
    }


def correct_spans(given: Sequence[str], wanted: Sequence[str]) -> np.ndarray:
    """Return whether each row got exactly its spans. A row's spans are a list in JSON."""
    return np.array([_parse_spans(ours) == _parse_spans(true) for ours, true in zip(given, wanted, strict=True)])


def measure_spans(given: Sequence[str], wanted: Sequence[str]) -> dict[str, float]:
    """Measure spans, each of which counts only with the exact offsets and the right label."""
    given_spans = _all_spans(given)
    wanted_spans = _all_spans(wanted)
    right = len(given_spans & wanted_spans)
    return {
        "span_f1": _f1(given_spans, wanted_spans),
        "precision": 100 * right / max(len(given_spans), 1),
        "recall": 100 * right / max(len(wanted_spans), 1),
    }


def _parse_spans(row: str) -> set[tuple[Any, ...]]:
    return {(span["start"], span["end"], label_key(span["label"])) for span in json.loads(row)}


def _all_spans(rows: Sequence[str]) -> set[tuple[Any, ...]]:
    """Return the spans of all the rows, each with its row's number."""
    return {(number, *span) for number, row in enumerate(rows) for span in _parse_spans(row)}


def correct_answers(given: Sequence[Any], wanted: Sequence[Any]) -> np.ndarray:
    """Return whether each generated answer is exactly the right one."""
    return np.array([_normalise(ours) == _normalise(true) for ours, true in zip(given, wanted, strict=True)])


def measure_answers(given: Sequence[Any], wanted: Sequence[Any]) -> dict[str, float]:
    """Measure generated answers. If every right answer is a JSON object, their fields are measured too."""
    given_texts = list(map(_normalise, given))
    wanted_texts = list(map(_normalise, wanted))
    measured = {
        "exact_match": 100 * correct_answers(given, wanted).mean(),
        "bleu": sacrebleu.corpus_bleu(given_texts, [wanted_texts], force=True).score,
        "chrf": sacrebleu.corpus_chrf(given_texts, [wanted_texts]).score,
    }
    if all(parse_object(text) is not None for text in wanted_texts):
        measured["field_f1"] = _f1(_all_fields(given_texts), _all_fields(wanted_texts))
        measured["valid"] = 100 * np.mean([parse_object(text) is not None for text in given_texts])
    return measured


def _normalise(answer: Any) -> str:
    """Return an answer as a string to compare. In a JSON object, neither spacing nor the order of keys counts."""
    value = parse_object(answer)
    if value is None:
        return str(answer).strip()
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _all_fields(answers: Sequence[str]) -> set[tuple[Any, ...]]:
    """Return the row's number, the key and the value of every field in the answers that are JSON objects."""
    fields = set()
    for number, answer in enumerate(answers):
        for key, value in (parse_object(answer) or {}).items():
            fields.add((number, key, json.dumps(value)))
    return fields


def _f1(given: set[tuple[Any, ...]], wanted: set[tuple[Any, ...]]) -> float:
    return 100 * 2 * len(given & wanted) / max(len(given) + len(wanted), 1)
