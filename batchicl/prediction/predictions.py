"""A model's raw scores for some texts, and the table of answers that is made of them."""

import copy
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logit

# These name the columns of `Predictions.entropies`.
ENTROPIES = ("total_entropy", "expected_entropy", "mutual_information")
# Probabilities are kept this far from 0 and 1 before a logarithm, so that it is finite. Any tiny number would do.
MIN_PROBABILITY = 1e-12
# Probabilities are written with this many decimals. Later ones vary with the batch and the number of threads.
DECIMALS = 4
# A row with no answer holds this blank, by the kind of the column's dtype. Other columns hold 0 or False.
_BLANKS = {"f": np.nan, "O": None}


class Scores(NamedTuple):
    """Scores are a model's own output, before any rule is applied."""

    logits: np.ndarray
    """The logits [texts, classes] assume that the classes are equally common. More axes may stand between the two."""
    scope: np.ndarray | None = None
    """The scope [texts] is the probability that any class fits."""
    similarity: np.ndarray | None = None
    """The similarity [texts, examples] compares each text with each example."""
    points: np.ndarray | None = None
    """The points [texts, width] or [texts, views, width] are embeddings in which texts on one topic lie close."""

    @classmethod
    def join(cls, parts: Sequence["Scores"], rows: np.ndarray | slice = slice(None)) -> "Scores":
        """Concatenate the scores of several batches, and return the given `rows` of the whole."""
        columns: list[Any] = []
        for pieces in zip(*parts, strict=True):
            columns.append(None if pieces[0] is None else np.concatenate(pieces)[rows])
        return cls(*columns)


@dataclass(frozen=True)
class Predictions:
    """This table of answers has a row for each text. A column that was not asked for, or does not apply, is None."""

    probabilities: np.ndarray
    """The probabilities are an array [texts, classes]. Generation has no classes, so it has no columns."""
    threshold: float | None = None
    """In a multi-label task, a label is given from this probability on. Other tasks have None."""
    scope: np.ndarray | None = None
    """The scope [texts] is the probability that any class fits."""
    neighbours: np.ndarray | None = None
    """The neighbours [texts, count] are the positions of the most similar examples, in the caller's numbering."""
    similarity: np.ndarray | None = None
    """The similarity [texts, count] compares each text with its `neighbours`."""
    points: np.ndarray | None = None
    """The points [texts, width] or [texts, views, width] are embeddings in which texts on one topic lie close."""
    entropies: np.ndarray | None = None
    """The entropies [texts, 3] are those that `ENTROPIES` names and `analysis.uncertainty` describes."""
    generated: np.ndarray | None = None
    """This column [texts] holds the strings that were decoded."""
    answers: np.ndarray | None = None
    """The answers [texts] are the decoded strings, or under a schema the objects. An unfinished object is None."""
    finished: np.ndarray | None = None
    """This column [texts] tells whether each generated answer ended by itself."""
    likelihood: np.ndarray | None = None
    """The likelihood [texts] is the LM's probability of each generated answer."""
    spans: np.ndarray | None = None
    """Each text's spans are a list of dicts with `start`, `end`, `text`, `label` and `score`.

    In a JSON task, they mark the values of the copied fields.
    """
    abstained: np.ndarray | None = None
    """This column [texts] tells whether the model withholds each answer."""
    answered_by: np.ndarray | None = None
    """In a cascade, this column [texts] holds "student" or "lm"."""
    errors: dict[int, str] = field(default_factory=dict)
    """The errors map the row of each text that has no answer to the reason."""

    def __len__(self) -> int:
        return len(self.probabilities)

    def scattered(self, parts: Iterable[tuple[Sequence[int], "Predictions"]], count: int) -> "Predictions":
        """Return a table of `count` rows with this table's columns, filled from pairs of row numbers and their answers.

        A row that no part fills has NaN, None, 0 or False.
        """
        parts = list(parts)
        columns: dict[str, Any] = {}
        for column in fields(self):
            # This table may be empty, and only a table with rows knows the width of its points.
            source = parts[0][1] if parts and column.name == "points" else self
            values = getattr(source, column.name)
            if isinstance(values, np.ndarray):
                blank = _BLANKS.get(values.dtype.kind, 0)
                columns[column.name] = np.full((count, *values.shape[1:]), blank, values.dtype)

        errors: dict[int, str] = {}
        for rows, part in parts:
            errors |= {rows[row]: reason for row, reason in part.errors.items()}
            places = np.array(rows, int)
            for name, values in columns.items():
                values[places] = getattr(part, name)
        return replace(self, **columns, errors=errors)

    def take(self, rows: Sequence[int]) -> "Predictions":
        """Return a table of the given rows, any of which may be given several times."""
        places = np.array(rows, int)
        columns: dict[str, Any] = {}
        for name, values in vars(self).items():
            if not isinstance(values, np.ndarray):
                continue
            taken = values[places]
            if taken.dtype == object:  # repeated rows must not share a list or dict, since the caller may edit one
                taken = np.fromiter(map(copy.deepcopy, taken), object)
            columns[name] = taken
        errors = {at: self.errors[row] for at, row in enumerate(rows) if row in self.errors}
        return replace(self, **columns, errors=errors)

    @property
    def chosen(self) -> np.ndarray:
        """This boolean array [texts, classes] marks the labels that each text is given, before any abstention."""
        if self.threshold is None:
            is_best = self.probabilities.argmax(1)[:, None] == np.arange(self.probabilities.shape[1])
            return is_best & ~np.isnan(self.probabilities)
        return self.probabilities >= self.threshold

    @property
    def confidence(self) -> np.ndarray:
        """The confidence [texts] is the probability that each answer is right.

        With one label, some class must fit and be this one. With several, the whole set must be exact.
        """
        if self.likelihood is not None:
            return self.likelihood
        if self.threshold is not None:
            return np.where(self.chosen, self.probabilities, 1 - self.probabilities).prod(1)
        best = self.probabilities.max(1)
        return best if self.scope is None else best * self.scope

    @property
    def margins(self) -> np.ndarray:
        """The margins [texts] tell how far each text is from another answer, in nats. One with no answer has NaN."""
        probabilities = self.probabilities.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        if self.threshold is not None:
            return np.abs(logit(probabilities) - logit(self.threshold)).min(1)
        best_two = np.sort(probabilities, 1)[:, -2:]
        return np.diff(np.log(best_two))[:, 0]

    def abstaining(self, rows: np.ndarray) -> "Predictions":
        """Return this table with further abstentions, wherever the boolean array `rows` is true."""
        return replace(self, abstained=rows if self.abstained is None else rows | self.abstained)

    def strings(self) -> list[str]:
        """Return each text's generated answer, or its spans as JSON. A text with no answer gets an empty one."""
        if self.generated is None and self.spans is not None:
            return [json.dumps(spans or [], default=str) for spans in self.spans]
        assert self.generated is not None
        return [text or "" for text in self.generated]

    def labels(self, classes: np.ndarray) -> Any:
        """Return the answers as an array of `classes`, or for a multi-label task as a list of lists.

        A text with an error or an abstention gets None.
        """
        unanswered = list(self.errors)
        if self.abstained is not None:
            unanswered.extend(np.flatnonzero(self.abstained))
        if self.errors or self.abstained is not None:
            classes = classes.astype(object)  # so that the array can hold None

        labels: Any
        if self.threshold is None:
            labels = classes[self.probabilities.argmax(1)]
        else:
            labels = [classes[is_chosen].tolist() for is_chosen in self.chosen]
        for row in unanswered:
            labels[row] = None
        return labels
