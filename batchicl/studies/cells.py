"""One method's answers on one draw of a task, cached on disk, and their measures."""

import json
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import sacrebleu
from sklearn.metrics import f1_score, roc_auc_score

from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.prediction import metrics
from batchicl.prediction.calibration import AbstentionThreshold
from batchicl.prediction.predictions import Predictions
from batchicl.task.inputs import as_several
from batchicl.task.kinds import indicator_matrix
from batchicl.task.spelling import label_key
from batchicl.task.structured import parse_object
from batchicl.utils.files import write_whole
from batchicl.utils.hashing import digest_of

Predict = Callable[[list[dict[str, str]]], Any]
"""Texts to `Predictions`, to probabilities [texts, sorted labels], or to generated strings."""


@dataclass(frozen=True)
class Method:
    name: str
    identity: Any
    """JSON data that changes whenever the method's results could."""
    fit: Callable[[TaskData, Rows], Predict]
    uses_examples: bool = True
    shuffles_labels: bool = False
    described: tuple[Any, ...] = ()
    """Labels that it knows even without an example."""


@dataclass(frozen=True)
class RunResult:
    task: str
    method: str
    shots: int
    draw: int
    classes: list[Any]
    """Empty for generation."""
    truth: list[Any]
    predictions: list[Any]
    fit_seconds: float
    query_seconds: float
    threshold: float | None = None
    scope: list[float] | None = None
    has_spans: bool = False

    @property
    def table(self) -> Predictions:
        return Predictions(
            np.array(self.predictions), self.threshold, None if self.scope is None else np.array(self.scope)
        )


def run_cell(
    method: Method, task: TaskData, shots: int, draw: int, rows: int, folder: Path | None, wrong_labels: float = 0.0
) -> RunResult:
    drawn = task.draw(shots or int(not method.uses_examples), draw)  # from which such a method takes the classes
    examples = drawn.mislabelled(wrong_labels, random.Random(draw))
    test = task.test.first(rows)
    if method.shuffles_labels:
        examples = examples.shuffled_labels(random.Random(draw))
    classes = [] if not task.kind.has_classes else sorted({*examples.classes(), *method.described})
    # Without examples, all draws of a classification task give the same result.
    shown = asdict(examples) if method.uses_examples or not classes else classes
    key = digest_of(method.identity, task.fit_options, shown, asdict(test))
    path = folder and folder / "cells" / f"{key}.json"
    if path and path.exists():
        with suppress(ValueError, TypeError):  # a damaged one is computed again
            stored = RunResult(**json.loads(path.read_bytes()))
            return replace(stored, task=task.name, method=method.name, shots=shots, draw=draw)

    start = time.perf_counter()
    predict = method.fit(task, examples)
    fitted = time.perf_counter()
    predictions = predict(test.texts)
    seconds = fitted - start, (time.perf_counter() - fitted) / len(test)
    others: tuple[Any, Any] = None, None
    if classes:
        table = predictions if isinstance(predictions, Predictions) else Predictions(predictions)
        predictions = table.probabilities.tolist()
        others = table.threshold, None if table.scope is None else table.scope.tolist()
    cell = RunResult(
        task.name,
        method.name,
        shots,
        draw,
        classes,
        test.labels,
        list(predictions),
        *seconds,
        *others,
        task.kind.has_spans,
    )
    if path:
        write_whole(path, json.dumps(asdict(cell)).encode())
    return cell


CALIBRATION_ROWS, CALIBRATIONS = 300, 100


def correct(cell: RunResult) -> np.ndarray:
    """Whether each test row was answered rightly."""
    if cell.has_spans:
        return np.array([a == b for a, b in zip(*_spans(cell), strict=True)])
    if not cell.classes:
        return np.array([a == b for a, b in zip(*_comparable(cell), strict=True)])
    truth = _truth(cell)
    table = cell.table
    return metrics.correct(table, truth[:, : len(cell.classes)]) & ~truth[:, len(cell.classes) :].any(1)


def in_scope(cell: RunResult) -> RunResult:
    """Without the rows that no class fits."""
    rows = [row for row, label in enumerate(cell.truth) if label is not None]
    truth, predictions = ([part[row] for row in rows] for part in (cell.truth, cell.predictions))
    return replace(cell, truth=truth, predictions=predictions, scope=cell.scope and [cell.scope[row] for row in rows])


def measures(cell: RunResult, precision: float | None = None) -> dict[str, float]:
    """All but the losses and the calibration error are out of 100."""
    if cell.has_spans:
        given, wanted = ({(row, *span) for row, spans in enumerate(part) for span in spans} for part in _spans(cell))
        right = 100 * len(given & wanted)
        found = {"span_f1": 2 * right / max(len(given) + len(wanted), 1), "precision": right / max(len(given), 1)}
        return found | {"recall": right / max(len(wanted), 1)}
    if not cell.classes:
        return _of_answers(cell)
    fits = np.array([label is not None for label in cell.truth])
    found = {} if not fits.any() else _of_one_label(in_scope(cell)) if cell.threshold is None else _of_several(cell)
    if fits.any() and not fits.all():
        found["scope_auroc"] = 100 * roc_auc_score(fits, np.nan_to_num(cell.scope or cell.table.confidence))
    return found | (_of_promise(cell, precision) if precision else {})


def _spans(cell: RunResult) -> list[list[set[tuple[Any, ...]]]]:
    """Those that were given, and the right ones."""
    return [
        [{(span["start"], span["end"], label_key(span["label"])) for span in json.loads(row)} for row in part]
        for part in (cell.predictions, cell.truth)
    ]


def _of_answers(cell: RunResult) -> dict[str, float]:
    given, wanted = _comparable(cell)
    found = {
        "exact_match": 100 * correct(cell).mean(),
        "bleu": sacrebleu.corpus_bleu(given, [wanted], force=True).score,
    }
    found["chrf"] = sacrebleu.corpus_chrf(given, [wanted]).score
    if any(parse_object(answer) is None for answer in wanted):
        return found
    ours, theirs = (
        {
            (row, key, json.dumps(value))
            for row, text in enumerate(texts)
            for key, value in (parse_object(text) or {}).items()
        }
        for texts in (given, wanted)
    )
    found["field_f1"] = 200 * len(ours & theirs) / max(len(ours) + len(theirs), 1)
    return found | {"valid": 100 * np.mean([parse_object(answer) is not None for answer in given])}


def _comparable(cell: RunResult) -> tuple[list[str], list[str]]:
    """The generated answers and the right ones. In a JSON object, neither spacing nor the order of keys counts."""

    def plain(answer: Any) -> str:
        value = parse_object(answer)
        return str(answer).strip() if value is None else json.dumps(value, sort_keys=True, ensure_ascii=False)

    return list(map(plain, cell.predictions)), list(map(plain, cell.truth))


def _of_one_label(cell: RunResult) -> dict[str, float]:
    right = correct(cell)
    truth = _truth(cell)
    probabilities = _widen(np.nan_to_num(cell.predictions), truth)
    return {
        "accuracy": 100 * right.mean(),
        "macro_f1": 100 * f1_score(truth.argmax(1), probabilities.argmax(1), average="macro", zero_division=0),
        "log_loss": metrics.log_loss(Predictions(probabilities), truth).mean(),
        "brier": ((probabilities - truth) ** 2).sum(1).mean(),
        "calibration_error": metrics.calibration_error(np.nan_to_num(cell.table.confidence), right),
    }


def _of_several(cell: RunResult) -> dict[str, float]:
    truth = _truth(cell)
    chosen = _widen(cell.table.chosen, truth)
    met = np.flatnonzero((truth | chosen).any(0))
    scores = {
        f"{mean}_f1": 100 * f1_score(truth, chosen, labels=met, average=mean, zero_division=0)
        for mean in ("micro", "macro")
    }
    return scores | {"exact_match": 100 * correct(cell).mean()}


def _of_promise(cell: RunResult, precision: float) -> dict[str, float]:
    """The test rows stand for all traffic: calibration rows are drawn from them, and each promise is judged on all."""
    right = correct(cell)
    predictions = cell.table
    draws = np.random.default_rng(cell.draw).integers(len(right), size=(CALIBRATIONS, CALIBRATION_ROWS))

    def answered(scores: np.ndarray) -> np.ndarray:
        return np.array(
            [AbstentionThreshold.fit(scores[rows], right[rows], precision).answers(scores) for rows in draws]
        )

    given = answered(predictions.confidence)
    return {
        "answered": 100 * given.mean(),
        "answered_by_confidence": 100 * answered(replace(predictions, scope=None).confidence).mean(),
        "promise_kept": 100 * np.mean((given & right).sum(1) >= precision * given.sum(1)),
    }


def _truth(cell: RunResult) -> np.ndarray:
    """[rows, labels] Boolean. The labels that no example has come last."""
    rows = [[] if label is None else as_several(label) for label in cell.truth]
    return indicator_matrix(rows, list(dict.fromkeys([*cell.classes, *chain.from_iterable(rows)])))


def _widen(values: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return np.pad(values, [(0, 0), (0, truth.shape[1] - values.shape[1])])
