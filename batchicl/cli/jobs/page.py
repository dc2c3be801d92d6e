"""What every kind of answer does with a page of rows."""

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from batchicl.aggregators.base import Aggregator
from batchicl.lm_predictor import LMPredictor
from batchicl.task.task import Task
from batchicl.utils.progress import no_bars

DECIMALS = 4
# The column, or the key, that says why a row has no answer. It is there only if some row needs it.
ERROR = "error"


class Answerer(ABC):
    fit: LMPredictor
    columns: list[tuple[str, Any]]
    """The names and Arrow types of the new cells. A type of None is left to the cells."""

    @abstractmethod
    def cells(self, texts: list[tuple[str, ...]]) -> Sequence[list[Any] | str]:
        """For each text its cells, or else the reason that it has none."""

    @abstractmethod
    def remark(self, cells: list[Any]) -> str | None:
        """What is out of the ordinary about a row's answer."""

    def __call__(self, rows: list[tuple[int, list[str]]]) -> dict[str, list[Any]]:
        """From numbered texts: each one's new `cells` and any `errors`, and the numbers of the unusual ones."""
        asked = {number: tuple(text) for number, text in rows if any(text)}
        with no_bars():  # the job has a bar of its own
            results = dict(zip(asked, self.cells(list(asked.values())), strict=True))
        answered = {number: cells for number, cells in results.items() if not isinstance(cells, str)}
        errors = {number: reason for number, reason in results.items() if isinstance(reason, str)}
        page: dict[str, list[Any]] = {
            "cells": [answered.get(number, [None] * len(self.columns)) for number, _ in rows],
            "errors": [errors.get(number) for number, _ in rows],
            "empty": [number for number, _ in rows if number not in asked],
            "failed": list(errors),
        }
        for number, cells in answered.items():
            if remark := self.remark(cells):
                page.setdefault(remark, []).append(number)
        return page


@dataclass(frozen=True)
class Options(ABC):
    """Its fields are flags."""

    @classmethod
    def of(cls, flags: Namespace) -> Self:
        return cls(**{field.name: getattr(flags, field.name) for field in fields(cls)})

    @abstractmethod
    def check(self, task: Task, aggregator: Aggregator) -> None:
        """Before the LM is loaded."""

    @abstractmethod
    def answerer(self, fit: LMPredictor) -> Answerer: ...
