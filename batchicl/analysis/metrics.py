"""The measures of one cell."""

import json
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import sacrebleu
from sklearn.metrics import f1_score, roc_auc_score

from batchicl.analysis.cells import Cell
from batchicl.prediction import metrics
from batchicl.prediction.abstention import AbstentionThreshold
from batchicl.prediction.predictions import Predictions
from batchicl.task.inputs import as_several
from batchicl.task.kinds.base import indicator_matrix
from batchicl.task.spelling import label_key
from batchicl.task.structured import parsed

CALIBRATION_ROWS, CALIBRATIONS = 300, 100


def correct(cell: Cell) -> np.ndarray:
    """Whether each test row was answered rightly."""
    if cell.has_spans:
        return np.array([a == b for a, b in zip(*_spans(cell), strict=True)])
    if not cell.classes:
        return np.array([a == b for a, b in zip(*_comparable(cell), strict=True)])
    truth, table = _truth(cell), cell.table
    return metrics.correct(table, truth[:, : len(cell.classes)]) & ~truth[:, len(cell.classes) :].any(1)


def in_scope(cell: Cell) -> Cell:
    """Without the rows that no class fits."""
    rows = [row for row, label in enumerate(cell.truth) if label is not None]
    truth, predictions = ([part[row] for row in rows] for part in (cell.truth, cell.predictions))
    return replace(cell, truth=truth, predictions=predictions, scope=cell.scope and [cell.scope[row] for row in rows])


def measures(cell: Cell, precision: float | None = None) -> dict[str, float]:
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


def _spans(cell: Cell) -> list[list[set[tuple[Any, ...]]]]:
    """Those that were given, and the right ones."""
    return [
        [{(span["start"], span["end"], label_key(span["label"])) for span in json.loads(row)} for row in part]
        for part in (cell.predictions, cell.truth)
    ]


def _of_answers(cell: Cell) -> dict[str, float]:
    given, wanted = _comparable(cell)
    found = {
        "exact_match": 100 * correct(cell).mean(),
        "bleu": sacrebleu.corpus_bleu(given, [wanted], force=True).score,
    }
    found["chrf"] = sacrebleu.corpus_chrf(given, [wanted]).score
    if any(parsed(answer) is None for answer in wanted):
        return found
    ours, theirs = (
        {(row, key, json.dumps(value)) for row, text in enumerate(texts) for key, value in (parsed(text) or {}).items()}
        for texts in (given, wanted)
    )
    found["field_f1"] = 200 * len(ours & theirs) / max(len(ours) + len(theirs), 1)
    return found | {"valid": 100 * np.mean([parsed(answer) is not None for answer in given])}


def _comparable(cell: Cell) -> tuple[list[str], list[str]]:
    """The generated answers and the right ones. In a JSON object, neither spacing nor the order of keys counts."""

    def plain(answer: Any) -> str:
        value = parsed(answer)
        return str(answer).strip() if value is None else json.dumps(value, sort_keys=True, ensure_ascii=False)

    return list(map(plain, cell.predictions)), list(map(plain, cell.truth))


def _of_one_label(cell: Cell) -> dict[str, float]:
    right, truth = correct(cell), _truth(cell)
    probabilities = _widened(np.nan_to_num(cell.predictions), truth)
    return {
        "accuracy": 100 * right.mean(),
        "macro_f1": 100 * f1_score(truth.argmax(1), probabilities.argmax(1), average="macro", zero_division=0),
        "log_loss": metrics.log_loss(Predictions(probabilities), truth).mean(),
        "brier": ((probabilities - truth) ** 2).sum(1).mean(),
        "calibration_error": metrics.calibration_error(np.nan_to_num(cell.table.confidence), right),
    }


def _of_several(cell: Cell) -> dict[str, float]:
    truth = _truth(cell)
    chosen = _widened(cell.table.chosen, truth)
    met = np.flatnonzero((truth | chosen).any(0))
    scores = {
        f"{mean}_f1": 100 * f1_score(truth, chosen, labels=met, average=mean, zero_division=0)
        for mean in ("micro", "macro")
    }
    return scores | {"exact_match": 100 * correct(cell).mean()}


def _of_promise(cell: Cell, precision: float) -> dict[str, float]:
    """The test rows stand for all traffic: calibration rows are drawn from them, and each promise is judged on all."""
    right, predictions = correct(cell), cell.table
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


def _truth(cell: Cell) -> np.ndarray:
    """[rows, labels] Boolean. The labels that no example has come last."""
    rows = [[] if label is None else as_several(label) for label in cell.truth]
    return indicator_matrix(rows, list(dict.fromkeys([*cell.classes, *chain.from_iterable(rows)])))


def _widened(values: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return np.pad(values, [(0, 0), (0, truth.shape[1] - values.shape[1])])
