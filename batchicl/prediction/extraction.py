"""Answers that are taken from the text: spans, and the copied fields of JSON."""

import copy
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from batchicl.prediction.predictions import Predictions
from batchicl.task import structured
from batchicl.task.copied import Scored
from batchicl.task.span_forms import Span
from batchicl.task.task import Task
from batchicl.task.template import Fields

# A span's score is rounded to this many decimal places, to keep output files readable.
SCORE_PLACES = 4

Tag = Callable[[Sequence[str]], list[Scored]]
"""A tagger is a function from texts to each text's spans, with their probabilities."""


class _JsonAnswer(NamedTuple):
    """This is one text's JSON object, with the spans of its copied values and the chance that it is right."""

    value: Any
    spans: Scored
    likelihood: float


class Extractor:
    """An extractor turns any tagger's spans into answers.

    A text that equals an example gets that example's spans, so that a user's corrections hold.
    """

    def __init__(self, task: Task, tag: Tag) -> None:
        self._tag = tag
        self.copied = task.copied_fields
        """These are the JSON fields whose values are copied from the text. A task of spans has None."""
        if self.copied:
            self._names = [field.name for field in self.copied.fields]
        else:
            self._names = task.class_array().tolist()

        # Examples with the same text may disagree, so each text has a set of annotations.
        self._known: dict[str, set[tuple[Span, ...]]] = {}
        example_spans = self.copied.spans if self.copied else task.spans
        for text, spans in zip(task.texts, example_spans, strict=True):
            self._known.setdefault("\n".join(text), set()).add(spans)

    def with_tagger(self, tag: Tag) -> "Extractor":
        """Return the same rules around another function that tags texts."""
        other = copy.copy(self)
        other._tag = tag  # noqa: SLF001
        return other

    def spans(self, texts: Sequence[Fields]) -> Predictions:
        """Return the table of answers for a task of spans."""
        joined = list(map("\n".join, texts))
        return Predictions(np.zeros((len(texts), 0)), spans=self._span_column(joined, self._find_spans(joined)))

    def answers(self, texts: Sequence[Fields], generated: Predictions | None) -> Predictions:
        """Return the table of answers for a JSON task.

        The answers that the LM `generated` are grounded in the text. Without those, the tagger alone fills each object.
        """
        assert self.copied is not None
        joined = list(map("\n".join, texts))
        if generated is None:
            generated = Predictions(np.zeros((len(texts), 0)), finished=np.ones(len(texts), bool))
        answers = []
        for row, (text, found) in enumerate(zip(joined, self._find_spans(joined), strict=True)):
            if generated.answers is None:
                answers.append(self._fill_from_tags(text, found))
            else:
                answers.append(self._ground(text, found, generated.answers[row], float(generated.confidence[row])))

        values = [answer.value for answer in answers]
        errors = {
            row: f"With its values taken from the text, the answer {problem}"
            for row, problem in structured.misfits(values, self.copied.schema)
            if values[row] is not None
        }
        valid = [None if row in errors else value for row, value in enumerate(values)]
        return replace(
            generated,
            generated=_object_array("" if value is None else json.dumps(value, ensure_ascii=False) for value in valid),
            answers=_object_array(valid),
            spans=self._span_column(joined, [answer.spans for answer in answers]),
            likelihood=np.array([answer.likelihood for answer in answers]),
            errors=generated.errors | errors,
        )

    def _fill_from_tags(self, text: str, found: Scored) -> _JsonAnswer:
        """Build a text's object from the spans that the tagger found."""
        assert self.copied is not None
        candidates = self.copied.whole_values(text, found)
        value = self.copied.tagged(text, candidates)
        spans = self.copied.located(text, value, candidates, 0.0)
        likelihood = 1.0 if self._is_example(text) else self.copied.chance_right(spans, found)
        return _JsonAnswer(value, spans, likelihood)

    def _ground(self, text: str, found: Scored, written: Any, likelihood: float) -> _JsonAnswer:
        """Take the copied values of the object that the LM has `written` from the text."""
        assert self.copied is not None
        candidates = self.copied.whole_values(text, found)
        value = self.copied.grounded(text, written, candidates) if written else written
        spans = self.copied.located(text, value, candidates, likelihood)
        if value != written:  # the LM's likelihood was of another answer
            likelihood = min(likelihood, self.copied.chance_right(spans, found))
        return _JsonAnswer(value, spans, likelihood)

    def _is_example(self, text: str) -> bool:
        """Return whether the text is an example's, and all the examples with that text agree on its spans."""
        return len(self._known.get(text, ())) == 1

    def _find_spans(self, texts: Sequence[str]) -> list[Scored]:
        """Return each text's spans, from the examples if it is one, and otherwise from the tagger."""
        new = [text for text in texts if not self._is_example(text)]
        tagged = dict(zip(new, self._tag(new), strict=True))
        found = []
        for text in texts:
            if text in tagged:
                found.append(tagged[text])
            else:
                (example_spans,) = self._known[text]
                found.append([(span, 1.0) for span in example_spans])
        return found

    def _span_column(self, texts: Sequence[str], scored: Sequence[Scored]) -> np.ndarray:
        """Return the column `Predictions.spans`, which has a list of dicts for each text."""
        return _object_array(self._as_dicts(text, spans) for text, spans in zip(texts, scored, strict=True))

    def _as_dicts(self, text: str, spans: Scored) -> list[dict[str, Any]]:
        return [
            {
                "start": start,
                "end": end,
                "text": text[start:end],
                "label": self._names[label],
                "score": round(score, SCORE_PLACES),
            }
            for (start, end, label), score in spans
        ]


def _object_array(values: Iterable[Any]) -> np.ndarray:
    """Return an array with one element for each value, even where the values are lists."""
    return np.fromiter(values, object)
