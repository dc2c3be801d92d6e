"""The columns that a job adds to each row."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from batchicl.fitted import Fitted
from batchicl.progress import no_bars
from batchicl.task.inputs import TextCutWarning

DECIMALS = 4


@dataclass(frozen=True)
class AnswerOptions:
    top_k: int = 0
    probabilities: bool = False
    uncertainty: bool = False
    min_confidence: float = 0.0

    def __post_init__(self) -> None:
        if self.top_k < 0 or not 0 <= self.min_confidence <= 1:
            raise ValueError("--top-k must not be negative, and --min-confidence is a probability from 0 to 1.")


class Answerer:
    def __init__(self, fit: Fitted, options: AnswerOptions) -> None:
        self.fit, self.options = fit, options
        self.classes = [label.item() if isinstance(label, np.generic) else label for label in fit.task.class_array()]
        label, number = _type_of(self.classes), pa.float64()
        self.columns = [("prediction", label), ("confidence", number)]
        for place in range(1, min(options.top_k, len(self.classes)) + 1):
            self.columns += [(f"top_{place}", label), (f"top_{place}_probability", number)]
        if options.probabilities:
            self.columns += [(f"probability_{name}", number) for name in self.classes]
        self.bootstrap = None
        if options.uncertainty:
            from batchicl.analysis.bootstrap import MEASURES, Bootstrap

            self.bootstrap = Bootstrap(fit)
            self.columns += [(name, number) for name in MEASURES]

    def __call__(self, rows: list[tuple[int, list[str]]]) -> dict[str, list[Any]]:
        """From numbered texts: the new `cells` of each, and the numbers of those that were out of the ordinary."""
        asked = {number: tuple(text) for number, text in rows if any(text)}
        numbers = list(asked)
        with warnings.catch_warnings(record=True) as caught, no_bars():  # the job has a bar of its own
            warnings.simplefilter("always", TextCutWarning)
            answered = dict(zip(numbers, self._cells(list(asked.values())), strict=True))
        cut: set[int] = set()
        for warning in caught:
            if isinstance(warning.message, TextCutWarning):
                cut.update(numbers[index] for index in warning.message.rows)
            else:
                warnings.warn(warning.message, stacklevel=1)
        return {
            "cells": [answered.get(number, [None] * len(self.columns)) for number, _ in rows],
            "empty": [number for number, _ in rows if number not in asked],
            "abstained": [number for number, cells in answered.items() if cells[0] is None],
            "cut": sorted(cut),
        }

    def _cells(self, texts: list[tuple[str, ...]]) -> list[list[Any]]:
        if self.bootstrap and texts:
            probabilities, entropies = self.bootstrap(texts)
        else:
            probabilities, entropies = self.fit.probabilities(texts), np.empty((len(texts), 0))
        rows = []
        for exact, last in zip(probabilities, entropies.round(DECIMALS).tolist(), strict=True):
            shown, order = exact.round(DECIMALS).tolist(), np.argsort(-exact, kind="stable")
            sure = shown[order[0]] >= self.options.min_confidence
            ranked = [cell for index in order[: self.options.top_k] for cell in (self.classes[index], shown[index])]
            cells = [self.classes[order[0]] if sure else None, shown[order[0]], *ranked]
            rows.append(cells + (shown if self.options.probabilities else []) + last)
        return rows


def _type_of(labels: list[Any]) -> pa.DataType:
    try:
        return pa.array(labels).type
    except (OverflowError, pa.ArrowInvalid):  # integers that no type of number holds
        return pa.string()
