"""Answers that are taken from the text: spans, and the copied fields of JSON."""

import copy
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from batchicl.prediction.predictions import Predictions
from batchicl.task import structured
from batchicl.task.copied import Scored
from batchicl.task.spans import Span
from batchicl.task.task import Task
from batchicl.task.template import Fields

Tag = Callable[[Sequence[str]], list[Scored]]


class Extractor:
    """The rules around any model that tags texts. A text that equals an example gets its spans, so corrections hold."""

    def __init__(self, task: Task, tag: Tag) -> None:
        self._tag = tag
        self.copied = task.copied_fields
        self._names = [field.name for field in self.copied.fields] if self.copied else task.class_array().tolist()
        self._known: dict[str, set[tuple[Span, ...]]] = {}
        for text, spans in zip(task.texts, self.copied.spans if self.copied else task.spans, strict=True):
            self._known.setdefault("\n".join(text), set()).add(spans)

    def with_tagger(self, tag: Tag) -> "Extractor":
        """Return the same rules around another function that tags texts."""
        other = copy.copy(self)
        other._tag = tag  # noqa: SLF001
        return other

    def spans(self, texts: Sequence[Fields]) -> Predictions:
        joined = list(map("\n".join, texts))
        return Predictions(np.zeros((len(texts), 0)), spans=self._column(joined, self._scored(joined)))

    def answers(self, texts: Sequence[Fields], generated: Predictions | None) -> Predictions:
        """For JSON: from the tagger alone, or from what was `generated`."""
        assert self.copied is not None
        copied = self.copied
        joined = list(map("\n".join, texts))
        if generated is None:
            generated = Predictions(np.zeros((len(texts), 0)), finished=np.ones(len(texts), bool))
        objects, scored, chances = [], [], []
        for row, (text, found) in enumerate(zip(joined, self._scored(joined), strict=True)):
            spans = copied.whole_values(text, found)
            if generated.answers is None:
                answer = copied.tagged(text, spans)
                spans = copied.located(text, answer, spans, 0.0)
                chance = 1.0 if self._is_example(text) else copied.chance_right(spans, found)
            else:
                written = generated.answers[row]
                chance = float(generated.confidence[row])
                answer = written and copied.grounded(text, written, spans)
                spans = copied.located(text, answer, spans, chance)
                if answer != written:  # the LM's likelihood was of another answer
                    chance = min(chance, copied.chance_right(spans, found))
            objects.append(answer)
            scored.append(spans)
            chances.append(chance)
        misfits = structured.misfits(objects, copied.schema)
        errors = {
            row: f"With its values taken from the text, the answer {problem}"
            for row, problem in misfits
            if objects[row] is not None
        }
        kept = [None if row in errors else answer for row, answer in enumerate(objects)]
        return replace(
            generated,
            generated=_objects("" if answer is None else json.dumps(answer, ensure_ascii=False) for answer in kept),
            answers=_objects(kept),
            spans=self._column(joined, scored),
            likelihood=np.array(chances),
            errors=generated.errors | errors,
        )

    def _is_example(self, text: str) -> bool:
        return len(self._known.get(text, ())) == 1

    def _scored(self, texts: Sequence[str]) -> list[Scored]:
        new = [text for text in texts if not self._is_example(text)]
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
