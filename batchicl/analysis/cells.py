"""One method on one draw of one task. Each result is a file, so that an interrupted run resumes."""

import json
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from batchicl.data.tasks import Rows, TaskData
from batchicl.prediction.predictions import Predictions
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
class Cell:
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
) -> Cell:
    drawn = task.draw(shots or int(not method.uses_examples), draw)  # from which such a method takes the classes
    examples, test = drawn.mislabelled(wrong_labels, random.Random(draw)), task.test.first(rows)
    if method.shuffles_labels:
        examples = examples.shuffled_labels(random.Random(draw))
    classes = [] if not task.kind.has_classes else sorted({*examples.classes(), *method.described})
    # Without examples, all draws of a classification task give the same result.
    shown = asdict(examples) if method.uses_examples or not classes else classes
    key = digest_of(method.identity, task.fit_options, shown, asdict(test))
    path = folder and folder / "cells" / f"{key}.json"
    if path and path.exists():
        with suppress(ValueError, TypeError):  # a damaged one is computed again
            stored = Cell(**json.loads(path.read_bytes()))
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
    cell = Cell(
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
