"""The columns of answers that a job writes and the server sends, which are made from a model's `Predictions`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from batchicl.app.summaries.topics.new_topics import RunningSample
from batchicl.prediction.levels import answers_by_level
from batchicl.prediction.model import Model
from batchicl.prediction.predictions import DECIMALS, ENTROPIES, Predictions
from batchicl.prediction.predictor import check_new_tokens
from batchicl.task.structured import fields_of
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.utils.hashing import strings_digest
from batchicl.utils.progress import no_bars

# The latest answers are kept, up to this many cells, so that a repeated text is computed once. The limit is a rough
# choice that bounds memory.
KEPT_CELLS = 400_000
# Against that limit, each answer counts as this many cells more, and a long value as one more for so many characters.
OVERHEAD_CELLS = 2
CHARACTERS_A_CELL = 32
# This column, or key, says why a row has no answer. It is there only if some row needs it.
ERROR = "error"


@dataclass(frozen=True)
class OutputOptions:
    """The options that choose the columns of answers. Each is a flag, and the last four are for generation."""

    top_k: int = 0
    probabilities: bool = False
    uncertainty: bool = False
    min_confidence: float = 0.0
    in_scope: bool = False
    explain: bool = False
    max_new_tokens: int | None = None
    confidence: bool = False
    field_columns: bool = False
    offsets: bool = False

    def __post_init__(self) -> None:
        check_new_tokens(self.max_new_tokens)
        if self.top_k < 0 or not 0 <= self.min_confidence <= 1:
            raise ValueError("--top-k must not be negative, and --min-confidence is a probability from 0 to 1.")

    def check(self, task: Task, check_has_scope: Callable[[str], None]) -> None:
        """Refuse options that the task cannot serve. This needs no loaded model.

        `check_has_scope` is given a flag's name, and raises if the aggregator cannot tell whether a text is in scope.
        """
        if not task.kind.has_classes:
            if self.field_columns and not fields_of(task.schema or {}):
                raise ValueError("--field-columns needs answers that are JSON objects with named fields.")
            if self.offsets and not (task.kind.has_spans or task.copied_fields):
                raise ValueError("--offsets needs answers in JSON with a field that is always a part of the text.")
            return
        if self.in_scope or self.explain:
            check_has_scope("--in-scope" if self.in_scope else "--explain")
        if self.uncertainty and task.kind.multilabel:
            raise ValueError("--uncertainty needs one label for each text. With several, use --probabilities.")
        if self.explain and not len(task):
            raise ValueError("--explain names the nearest example, and there are none.")


class Column(NamedTuple):
    """One column of answers."""

    name: str
    type: pa.DataType | None
    """The Arrow type, or None if it is to be inferred from the values."""
    values: Sequence[Any]


class Answer(NamedTuple):
    """The cells that are added to one row, with any remark on why they are incomplete, and any error's message."""

    values: list[Any]
    remark: Literal["empty", "abstained", "unfinished", "failed"] | None = None
    error: str | None = None


class OutputColumns:
    """A callable that asks any model for what the options need, and returns each text's cells.

    If a `sample` is given, the texts and their answers are also offered to it, for a later search for new topics.
    """

    def __init__(self, model: Model, options: OutputOptions, sample: RunningSample | None = None) -> None:
        self.sample = sample
        predictor = model.predictor_
        self.predictor = predictor
        self.options = options
        self._bootstrap = None
        self._threshold = predictor.abstention_threshold()
        task = predictor.task
        if options.uncertainty and task.kind.has_classes:
            from batchicl.studies.bootstrap import Bootstrap

            self._bootstrap = Bootstrap(cast(Any, predictor))
        self.columns = list(self._columns_of(self.predict([])))
        """The columns' names and types, with no values."""
        self._kept: LRUCache[str, Answer] = LRUCache(KEPT_CELLS, _cells)

    def __call__(self, texts: Sequence[Fields]) -> list[Answer]:
        """Return an answer for each text. A text that was answered lately is not computed again."""
        if self.sample:
            self.sample.add_rows(texts)
        keys = list(map(strings_digest, texts))
        known = {key: self._kept[key] for key in keys if key in self._kept}
        new = {key: text for key, text in zip(keys, texts, strict=True) if key not in known}
        for key, answer in zip(new, self._answers(list(new.values())), strict=True):
            known[key] = answer
            if not answer.error and _cells(answer) < KEPT_CELLS:  # a text that ran out of memory may succeed later
                self._kept[key] = answer
        return [known[key] for key in keys]

    def _answers(self, texts: Sequence[Fields]) -> list[Answer]:
        # Markup that shows nothing, such as "<p>&nbsp;</p>", is as blank as an empty cell.
        asked = [row for row, text in enumerate(texts) if any(map(str.strip, self.predictor.task.shown(text)))]
        with no_bars():  # a job has a bar of its own
            predictions = self.predict([texts[row] for row in asked])
        if self.sample:
            self.sample.add_answers([texts[row] for row in asked], predictions)
        blank = Answer([None] * len(self.columns), "empty")
        answers = [blank] * len(texts)
        by_row = zip(*(column.values for column in self._columns_of(predictions)), strict=True)
        for at, (row, values) in enumerate(zip(asked, by_row, strict=True)):
            if at in predictions.errors:
                answers[row] = Answer(blank.values, "failed", predictions.errors[at])
            elif predictions.finished is not None:
                answers[row] = Answer(list(values), None if predictions.finished[at] else "unfinished")
            else:
                answers[row] = Answer(list(values), "abstained" if values[0] is None else None)
        return answers

    def predict(self, texts: Sequence[Fields]) -> Predictions:
        """Return the model's predictions, with all that the options need."""
        options = self.options
        if not self.predictor.task.kind.has_classes:
            return self.predictor.predict(texts, max_new_tokens=options.max_new_tokens)
        table = self.predictor.predict(
            texts, scope=True, neighbours=int(options.explain), abstain=bool(self._threshold), points=bool(self.sample)
        )
        table = table.abstaining(table.confidence.round(DECIMALS) < options.min_confidence)
        if self._bootstrap is None:
            return table
        entropies = np.full((len(texts), len(ENTROPIES)), np.nan)
        rows = [row for row in range(len(texts)) if row not in table.errors]
        if rows:
            entropies[rows] = self._bootstrap([texts[row] for row in rows])[1]
        return replace(table, entropies=entropies)

    def _columns_of(self, table: Predictions) -> Iterator[Column]:
        kind = self.predictor.task.kind
        if kind.has_spans:
            return self._span_columns(table)
        if kind.has_classes:
            return self._label_columns(table)
        return self._generated_columns(table)

    def _label_columns(self, table: Predictions) -> Iterator[Column]:
        task = self.predictor.task
        options = self.options
        labels = [label.item() if isinstance(label, np.generic) else label for label in task.class_array()]
        classes = np.array(labels, object)
        label_type = _type_of(labels)
        answer_type = pa.list_(label_type) if task.kind.multilabel else label_type
        yield Column("prediction", answer_type, table.labels(classes))
        yield _numbers("confidence", table.confidence)
        yield from self._level_columns(table)
        if table.answered_by is not None:
            yield Column("answered_by", pa.string(), table.answered_by.tolist())
        if options.in_scope and table.scope is not None:
            yield _numbers("in_scope", table.scope)
        ranking = np.argsort(-table.probabilities, 1, kind="stable").T  # [classes, texts], from the likeliest
        for place, indices in enumerate(ranking[: options.top_k], 1):
            yield Column(f"top_{place}", label_type, classes[indices].tolist())
            yield _numbers(f"top_{place}_probability", table.probabilities[np.arange(len(table)), indices])
        if options.probabilities:
            for label, probabilities in zip(labels, table.probabilities.T, strict=True):
                yield _numbers(f"probability_{label}", probabilities)
        if table.neighbours is not None:
            nearest = table.neighbours[:, 0]
            given = [classes[list(task.members[at])].tolist() for at in nearest]
            yield Column("nearest_example", pa.string(), [" / ".join(task.texts[at]) for at in nearest])
            yield Column("nearest_label", answer_type, given if task.kind.multilabel else [label for (label,) in given])
        if table.entropies is not None:
            yield from map(_numbers, ENTROPIES, table.entropies.T)

    def _level_columns(self, table: Predictions) -> Iterator[Column]:
        # A precision is guaranteed for whole paths only, so no part is given of a path that it withholds.
        withheld = ~self._threshold.answers(table.confidence) if self._threshold else None
        for answers in answers_by_level(self.predictor.task, table, self.options.min_confidence, withheld):
            name_title, confidence_title = answers.titles
            yield Column(name_title, pa.string(), answers.names.tolist())
            yield _numbers(confidence_title, answers.confidence)

    def _generated_columns(self, table: Predictions) -> Iterator[Column]:
        assert table.answers is not None and table.finished is not None
        yield Column("answer", pa.string(), table.answers.tolist())
        yield Column("finished", pa.bool_(), table.finished.tolist())
        if self.options.confidence:
            yield Column("confidence", pa.float64(), [float(f"{value:.4g}") for value in table.confidence])
        if self.options.field_columns:
            for name in fields_of(self.predictor.task.schema or {}):
                values = [answer.get(name) if isinstance(answer, dict) else answer for answer in table.answers]
                yield Column(name, None, values)
        if self.options.offsets and table.spans is not None:
            yield from self._span_columns(table)

    def _span_columns(self, table: Predictions) -> Iterator[Column]:
        assert table.spans is not None
        label_type = _type_of(self.predictor.task.class_array().tolist() or [""])
        span_type = pa.struct(
            {"start": pa.int64(), "end": pa.int64(), "text": pa.string(), "label": label_type, "score": pa.float64()}
        )
        kept = []
        for spans in table.spans:
            if spans:  # a text that failed has None
                spans = [span for span in spans if span["score"] >= self.options.min_confidence]
            kept.append(spans)
        yield Column("spans", pa.list_(span_type), kept)


def _cells(answer: Answer) -> int:
    """Estimate an answer's size in cells. A long value, such as a list of spans, counts as several."""
    cells = OVERHEAD_CELLS + len(answer.values)
    for value in answer.values:
        if not isinstance(value, float):
            cells += len(str(value)) // CHARACTERS_A_CELL
    return cells


def _numbers(name: str, values: np.ndarray) -> Column:
    return Column(name, pa.float64(), values.round(DECIMALS).tolist())


def _type_of(labels: list[Any]) -> pa.DataType:
    try:
        return pa.array(labels).type
    except (OverflowError, pa.ArrowInvalid):  # integers that no type of number holds
        return pa.string()
