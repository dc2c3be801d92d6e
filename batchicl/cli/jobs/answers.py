"""The columns that `predict` adds to each row."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from batchicl.aggregators.base import Aggregator
from batchicl.aggregators.registry import check_assesses
from batchicl.cli.jobs.page import DECIMALS, Answerer, Options
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.predictions import Predictions
from batchicl.task.task import Task


@dataclass(frozen=True)
class AnswerOptions(Options):
    top_k: int = 0
    probabilities: bool = False
    uncertainty: bool = False
    min_confidence: float = 0.0
    in_scope: bool = False
    explain: bool = False

    def __post_init__(self) -> None:
        if self.top_k < 0 or not 0 <= self.min_confidence <= 1:
            raise ValueError("--top-k must not be negative, and --min-confidence is a probability from 0 to 1.")

    def check(self, task: Task, aggregator: Aggregator) -> None:
        if self.in_scope or self.explain:
            check_assesses(aggregator, "--in-scope" if self.in_scope else "--explain")
        if self.uncertainty and task.kind == "multi_label":
            raise ValueError("--uncertainty needs one label for each text. With several, use --probabilities.")
        if self.explain and not len(task):
            raise ValueError("--explain names the nearest example, and there are none.")

    def answerer(self, fit: LMPredictor) -> "Labeller":
        return Labeller(fit, self)


class Labeller(Answerer):
    def __init__(self, fit: LMPredictor, options: AnswerOptions) -> None:
        self.fit, self.options, self.promise, self.bootstrap = fit, options, fit.promise(), None
        self.classes = [label.item() if isinstance(label, np.generic) else label for label in fit.task.class_array()]
        label, number = _type_of(self.classes), pa.float64()
        answer = label if fit.task.kind == "classification" else pa.list_(label)
        self.columns = [("prediction", answer), ("confidence", number), *[("in_scope", number)] * options.in_scope]
        for place in range(1, min(options.top_k, len(self.classes)) + 1):
            self.columns += [(f"top_{place}", label), (f"top_{place}_probability", number)]
        if options.probabilities:
            self.columns += [(f"probability_{name}", number) for name in self.classes]
        if options.explain:
            self.columns += [("nearest_example", pa.string()), ("nearest_label", answer)]
        if options.uncertainty:
            from batchicl.analysis.bootstrap import MEASURES, Bootstrap

            self.bootstrap = Bootstrap(fit)
            self.columns += [(name, number) for name in MEASURES]

    def remark(self, cells: list[Any]) -> str | None:
        return "abstained" if cells[0] is None else None

    def cells(self, texts: list[tuple[str, ...]]) -> list[list[Any] | str]:
        options, promise = self.options, self.promise
        predictions = self.fit.predictions(texts, assessed=True, nearest=int(options.explain))
        entropies = self._entropies(texts, predictions)
        confidence = predictions.confidence.round(DECIMALS)
        sure = (confidence >= options.min_confidence) & (promise.answers(predictions.confidence) if promise else True)
        rows: list[list[Any] | str] = []
        for row, (exact, chosen) in enumerate(zip(predictions.probabilities, predictions.chosen, strict=True)):
            if row in predictions.errors:
                rows.append(predictions.errors[row])
                continue
            shown, order = exact.round(DECIMALS).tolist(), np.argsort(-exact, kind="stable")
            cells = [self._answer(np.flatnonzero(chosen)) if sure[row] else None, float(confidence[row])]
            if options.in_scope and predictions.scope is not None:
                cells.append(round(float(predictions.scope[row]), DECIMALS))
            cells += [cell for index in order[: options.top_k] for cell in (self.classes[index], shown[index])]
            cells += shown if options.probabilities else []
            if options.explain and predictions.nearest is not None:
                example = predictions.nearest[row, 0]
                cells += [" / ".join(self.fit.task.texts[example]), self._answer(self.fit.task.members[example])]
            rows.append(cells + entropies.get(row, []))
        return rows

    def _entropies(self, texts: list[tuple[str, ...]], predictions: Predictions) -> dict[int, list[float]]:
        rows = [row for row in range(len(texts)) if row not in predictions.errors]
        if not (self.bootstrap and rows):
            return {}
        return dict(zip(rows, self.bootstrap([texts[row] for row in rows])[1].round(DECIMALS).tolist(), strict=True))

    def _answer(self, places: Iterable[int]) -> Any:
        labels = [self.classes[place] for place in places]
        return labels[0] if self.fit.task.kind == "classification" else labels


def _type_of(labels: list[Any]) -> pa.DataType:
    try:
        return pa.array(labels).type
    except (OverflowError, pa.ArrowInvalid):  # integers that no type of number holds
        return pa.string()
