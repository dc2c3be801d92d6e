"""Answers that are taken from the text: spans, and the copied fields of JSON."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from batchicl.prediction.predictions import Predictions
from batchicl.task import structured
from batchicl.task.spans import Span
from batchicl.task.task import Task
from batchicl.task.template import Fields

Scored = list[tuple[Span, float]]
Tag = Callable[[Sequence[str]], list[Scored]]


class Extractor:
    """The rules around any model that tags texts. A text that equals an example gets its spans, so corrections hold."""

    def __init__(self, task: Task, tag: Tag) -> None:
        self._tag, self.copied = tag, task.copied_fields
        self._names = [field.name for field in self.copied.fields] if self.copied else task.class_array().tolist()
        self._known: dict[str, set[tuple[Span, ...]]] = {}
        for text, spans in zip(task.texts, self.copied.spans if self.copied else task.spans, strict=True):
            self._known.setdefault("\n".join(text), set()).add(spans)

    def spans(self, texts: Sequence[Fields]) -> Predictions:
        joined = list(map("\n".join, texts))
        return Predictions(np.zeros((len(texts), 0)), spans=self._column(joined, self._scored(joined)))

    def answers(self, texts: Sequence[Fields], generated: Predictions | None) -> Predictions:
        """For JSON: from the tagger alone, or from what was `generated`."""
        assert self.copied is not None
        copied, joined = self.copied, list(map("\n".join, texts))
        scored = self._scored(joined)
        if generated is None or generated.answers is None:
            objects = list(map(copied.tagged, joined, scored))
            scored = [copied.located(*row, 1.0) for row in zip(joined, objects, scored, strict=True)]
            likelihood = np.array([math.prod(score for _, score in spans) for spans in scored], float)
            generated = Predictions(
                np.zeros((len(texts), 0)), finished=np.ones(len(texts), bool), likelihood=likelihood
            )
        else:
            objects = [
                answer and copied.grounded(text, answer, spans)
                for text, answer, spans in zip(joined, generated.answers, scored, strict=True)
            ]
            scored = list(map(copied.located, joined, objects, scored, generated.confidence.tolist()))
        misfits = structured.misfits(objects, copied.schema)
        errors = {
            row: f"With its values taken from the text, the answer {problem}"
            for row, problem in misfits
            if objects[row] is not None
        }
        kept = [None if row in errors else answer for row, answer in enumerate(objects)]
        written = ("" if answer is None else json.dumps(answer, ensure_ascii=False) for answer in kept)
        columns = {"generated": _objects(written), "answers": _objects(kept), "spans": self._column(joined, scored)}
        return replace(generated, **columns, errors=generated.errors | errors)  # type: ignore[arg-type]

    def _scored(self, texts: Sequence[str]) -> list[Scored]:
        new = [text for text in texts if len(self._known.get(text, ())) != 1]
        found = dict(zip(new, self._tag(new), strict=True))
        return [found[text] if text in found else [(span, 1.0) for span in min(self._known[text])] for text in texts]

    def _column(self, texts: Sequence[str], scored: Sequence[Scored]) -> np.ndarray:
        return _objects(
            [
                {
                    "start": start,
                    "end": end,
                    "text": text[start:end],
                    "label": self._names[label],
                    "score": round(score, 4),
                }
                for (start, end, label), score in spans
            ]
            for text, spans in zip(texts, scored, strict=True)
        )


def _objects(values: Iterable[Any]) -> np.ndarray:
    return np.fromiter(values, object)
