"""The columns that `generate` adds to each row."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from batchicl.aggregators.base import Aggregator
from batchicl.cli.jobs.page import Answerer, Options
from batchicl.lm_predictor import LMPredictor, check_new_tokens
from batchicl.task.structured import fields_of
from batchicl.task.task import Task


@dataclass(frozen=True)
class GenerationOptions(Options):
    max_new_tokens: int | None = None
    confidence: bool = False
    field_columns: bool = False

    def check(self, task: Task, aggregator: Aggregator) -> None:
        check_new_tokens(self.max_new_tokens)
        if self.field_columns and not (task.schema and fields_of(task.schema)):
            raise ValueError("--field-columns needs answers that are JSON objects with named fields.")

    def answerer(self, fit: LMPredictor) -> "Generator":
        return Generator(fit, self)


class Generator(Answerer):
    def __init__(self, fit: LMPredictor, options: GenerationOptions) -> None:
        self.fit, self.options = fit, options
        self.fields = fields_of(fit.task.schema or {}) if options.field_columns else []
        self.columns = [("answer", pa.string()), ("finished", pa.bool_())]
        self.columns += [("confidence", pa.float64())] * options.confidence + [(name, None) for name in self.fields]

    def cells(self, texts: list[tuple[str, ...]]) -> list[list[Any] | str]:
        rows: list[list[Any] | str] = []
        for own in self.fit.generate(texts, self.options.max_new_tokens):
            confidence = [float(f"{own.confidence:.4g}")] * self.options.confidence
            fields = [(own.answer or {}).get(key) for key in self.fields]
            rows.append(own.error or [own.answer, own.finished, *confidence, *fields])
        return rows

    def remark(self, cells: list[Any]) -> str | None:
        return None if cells[1] else "unfinished"
