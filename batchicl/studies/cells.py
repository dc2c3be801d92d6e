"""The cell of an evaluation: one method's answers on one draw of a task's examples, cached on disk."""

import json
import random
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.prediction.predictions import Predictions
from batchicl.studies import scoring
from batchicl.utils.files import write_whole
from batchicl.utils.hashing import digest_of

Predict = Callable[[list[dict[str, str]]], Any]
"""A fitted method maps texts to `Predictions`, to probabilities [texts, sorted labels], or to generated strings."""


@dataclass(frozen=True)
class Method:
    """A method is any way to learn a task from examples, whether or not it uses this library."""

    name: str
    identity: Any
    """The identity is JSON data that changes whenever the method's results could."""
    fit: Callable[[TaskData, Rows], Predict]
    """This function learns a task from some examples, and returns a function that answers texts."""
    uses_examples: bool = True
    shuffles_labels: bool = False
    """If this is true, the labels are dealt to the examples at random, as a control."""
    described: tuple[Any, ...] = ()
    """The method knows these labels from their descriptions, even without an example."""


@dataclass(frozen=True)
class RunResult:
    """A run's result holds one method's answers to the test rows, after one draw of examples."""

    task: str
    method: str
    shots: int
    draw: int
    classes: list[Any]
    """The classes are sorted. Generation and spans have none."""
    truth: list[Any]
    """The truth is each test row's label, which is None where no class fits."""
    predictions: list[Any]
    """Each test row has its probabilities of the `classes`, or if there are none, a string."""
    fit_seconds: float
    query_seconds: float
    """Answering took this long for each test row."""
    threshold: float | None = None
    """In a multi-label task, a label is given from this probability on."""
    scope: list[float] | None = None
    """If the method can tell, each test row has this probability that any class fits."""
    has_spans: bool = False

    @property
    def table(self) -> Predictions:
        """The table holds the answers to a task with classes, as `Predictions`."""
        scope = None if self.scope is None else np.array(self.scope)
        return Predictions(np.array(self.predictions), self.threshold, scope)


def run_cell(
    method: Method, task: TaskData, shots: int, draw: int, rows: int, folder: Path | None, wrong_labels: float = 0.0
) -> RunResult:
    """Fit a method on one draw of examples, and answer the first `rows` test rows. The `folder` caches the result."""
    examples = _draw_examples(method, task, shots, draw, wrong_labels)
    test = task.test.first(rows)
    classes = sorted({*examples.classes(), *method.described}) if task.kind.has_classes else []

    # Without examples, all draws of a classification task give the same result, so they share a key.
    shown = asdict(examples) if method.uses_examples or not classes else classes
    key = digest_of(method.identity, task.fit_options, shown, asdict(test))
    path = folder / "cells" / f"{key}.json" if folder else None
    stored = _load_cell(path) if path else None
    if stored:
        return replace(stored, task=task.name, method=method.name, shots=shots, draw=draw)

    started_at = time.perf_counter()
    predict = method.fit(task, examples)
    fitted_at = time.perf_counter()
    answers = predict(test.texts)
    answered_at = time.perf_counter()

    threshold = None
    scope = None
    if classes:
        table = answers if isinstance(answers, Predictions) else Predictions(answers)
        answers = table.probabilities.tolist()
        threshold = table.threshold
        scope = None if table.scope is None else table.scope.tolist()
    cell = RunResult(
        task=task.name,
        method=method.name,
        shots=shots,
        draw=draw,
        classes=classes,
        truth=test.labels,
        predictions=list(answers),
        fit_seconds=fitted_at - started_at,
        query_seconds=(answered_at - fitted_at) / len(test),
        threshold=threshold,
        scope=scope,
        has_spans=task.kind.has_spans,
    )
    if path:
        write_whole(path, json.dumps(asdict(cell)).encode())
    return cell


def _draw_examples(method: Method, task: TaskData, shots: int, draw: int, wrong_labels: float) -> Rows:
    if shots == 0 and not method.uses_examples:
        shots = 1  # such a method still takes its classes from the examples
    examples = task.draw(shots, draw).mislabelled(wrong_labels, random.Random(draw))
    if method.shuffles_labels:
        return examples.shuffled_labels(random.Random(draw))
    return examples


def _load_cell(path: Path) -> RunResult | None:
    """Return a cached result, or None if its file is missing or damaged."""
    if not path.exists():
        return None
    try:
        return RunResult(**json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        return None


def correct(cell: RunResult) -> np.ndarray:
    """Return whether each test row was answered rightly."""
    if cell.has_spans:
        return scoring.correct_spans(cell.predictions, cell.truth)
    if not cell.classes:
        return scoring.correct_answers(cell.predictions, cell.truth)
    return scoring.correct_labels(cell.table, scoring.truth_matrix(cell.truth, cell.classes))


def in_scope(cell: RunResult) -> RunResult:
    """Return the result without the test rows that no class fits."""
    rows = [row for row, label in enumerate(cell.truth) if label is not None]
    return replace(
        cell,
        truth=[cell.truth[row] for row in rows],
        predictions=[cell.predictions[row] for row in rows],
        scope=None if cell.scope is None else [cell.scope[row] for row in rows],
    )


def measures(cell: RunResult, precision: float | None = None) -> dict[str, float]:
    """Return the measures that suit the cell's kind of task. With a target `precision`, abstention is measured too."""
    if cell.has_spans:
        return scoring.measure_spans(cell.predictions, cell.truth)
    if not cell.classes:
        return scoring.measure_answers(cell.predictions, cell.truth)

    measured: dict[str, float] = {}
    has_class = np.array([label is not None for label in cell.truth])
    if has_class.any():
        measured |= _measure_labels(cell)
        if not has_class.all():
            scope = cell.scope or cell.table.confidence
            measured["scope_auroc"] = 100 * roc_auc_score(has_class, np.nan_to_num(scope))
    if precision:
        measured |= scoring.measure_abstention(cell.table, correct(cell), precision, seed=cell.draw)
    return measured


def _measure_labels(cell: RunResult) -> dict[str, float]:
    """Measure the labels that were given. With one label a text, only the rows that some class fits count."""
    if cell.threshold is not None:
        return scoring.measure_multi_label(cell.table, scoring.truth_matrix(cell.truth, cell.classes))
    cell = in_scope(cell)
    return scoring.measure_single_label(cell.table, scoring.truth_matrix(cell.truth, cell.classes))
