"""What every kind of answer does with a page of rows."""

import warnings
from abc import ABC, abstractmethod
from argparse import Namespace
from dataclasses import dataclass, fields
from typing import Any, Self

from batchicl.aggregators.base import Aggregator
from batchicl.fitted import Fitted
from batchicl.progress import no_bars
from batchicl.task.inputs import TextCutWarning
from batchicl.task.task import Task

DECIMALS = 4


class Answerer(ABC):
    fit: Fitted
    columns: list[tuple[str, Any]]
    """The names and Arrow types of the new cells. A type of None is left to the cells."""

    @abstractmethod
    def cells(self, texts: list[tuple[str, ...]]) -> list[list[Any]]: ...

    @abstractmethod
    def remark(self, cells: list[Any]) -> str | None:
        """What is out of the ordinary about a row's answer."""

    def __call__(self, rows: list[tuple[int, list[str]]]) -> dict[str, list[Any]]:
        """From numbered texts: the new `cells` of each, and the numbers of those that were out of the ordinary."""
        asked = {number: tuple(text) for number, text in rows if any(text)}
        numbers = list(asked)
        with warnings.catch_warnings(record=True) as caught, no_bars():  # the job has a bar of its own
            warnings.simplefilter("always", TextCutWarning)
            answered = dict(zip(numbers, self.cells(list(asked.values())), strict=True))
        cut: set[int] = set()
        for warning in caught:
            if isinstance(warning.message, TextCutWarning):
                cut.update(numbers[index] for index in warning.message.rows)
            else:
                warnings.warn(warning.message, stacklevel=1)
        page: dict[str, list[Any]] = {
            "cells": [answered.get(number, [None] * len(self.columns)) for number, _ in rows],
            "empty": [number for number, _ in rows if number not in asked],
            "cut": sorted(cut),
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
    def answerer(self, fit: Fitted) -> Answerer: ...
