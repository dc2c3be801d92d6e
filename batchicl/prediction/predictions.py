"""What a predictor computes for some texts, and the table of answers that is made of it."""

import copy
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logit

ENTROPIES = ("total_entropy", "expected_entropy", "mutual_information")


class Scores(NamedTuple):
    """A model's own output, before any rule."""

    logits: np.ndarray
    """[texts, classes] They assume that the classes are equally common. The rules allow more axes between the two."""
    scope: np.ndarray | None = None
    """[texts] The probability that any class fits."""
    similarity: np.ndarray | None = None
    """[texts, examples]"""
    points: np.ndarray | None = None
    """[texts, width] or [texts, views, width] Where texts on one topic lie close together."""

    @classmethod
    def join(cls, parts: Sequence["Scores"], rows: np.ndarray | slice = slice(None)) -> "Scores":
        """These `rows` of all the parts, one after another."""
        columns: list[Any] = [None if own[0] is None else np.concatenate(own)[rows] for own in zip(*parts, strict=True)]
        return cls(*columns)


@dataclass(frozen=True)
class Predictions:
    """A row for each text. A column that was not asked for, or that the kind of task lacks, is None."""

    probabilities: np.ndarray
    """[texts, classes] Generation has no classes."""
    threshold: float | None = None
    """For multi-label tasks, the probability from which a label is given."""
    scope: np.ndarray | None = None
    """[texts] The probability that any class fits."""
    neighbours: np.ndarray | None = None
    """[texts, count] The most similar examples, in the caller's numbering."""
    similarity: np.ndarray | None = None  # [texts, count]
    points: np.ndarray | None = None
    """See `Scores`."""
    entropies: np.ndarray | None = None
    """[texts, 3] Those of `ENTROPIES`: see `analysis.uncertainty`."""
    generated: np.ndarray | None = None
    """[texts] The decoded strings."""
    answers: np.ndarray | None = None
    """[texts] Those strings; or under a schema the objects, which are None unless they are finished."""
    finished: np.ndarray | None = None
    """[texts] Whether a generated answer ended by itself."""
    likelihood: np.ndarray | None = None
    """[texts] The LM's probability of a generated answer."""
    spans: np.ndarray | None = None
    """[texts] Lists of dicts with `start`, `end`, `text`, `label` and `score`. For JSON, those of the copied fields."""
    abstained: np.ndarray | None = None  # [texts]
    answered_by: np.ndarray | None = None
    """[texts] In a cascade, "student" or "lm"."""
    errors: dict[int, str] = field(default_factory=dict)
    """For each text that has no answer, the reason."""

    def __len__(self) -> int:
        return len(self.probabilities)

    def scattered(self, parts: Iterable[tuple[Sequence[int], "Predictions"]], count: int) -> "Predictions":
        """A table of `count` rows with these columns, and each part in its rows. Others have NaN, None, 0 or False."""
        parts = list(parts)
        columns = {}
        for name in (column.name for column in fields(self)):
            # Only a table with rows knows the width of its points.
            if isinstance(values := getattr(parts[0][1] if parts and name == "points" else self, name), np.ndarray):
                blank = {"f": np.nan, "O": None}.get(values.dtype.kind, 0)
                columns[name] = np.full((count, *values.shape[1:]), blank, values.dtype)
        errors: dict[int, str] = {}
        for rows, part in parts:
            errors |= {rows[row]: reason for row, reason in part.errors.items()}
            for name, values in columns.items():
                values[list(rows)] = getattr(part, name)
        return replace(self, **columns, errors=errors)  # type: ignore[arg-type]

    def take(self, rows: Sequence[int]) -> "Predictions":
        """These rows, any of which may be given several times."""
        columns: dict[str, Any] = {
            name: values[list(rows)] for name, values in vars(self).items() if isinstance(values, np.ndarray)
        }
        for name in (name for name, values in columns.items() if values.dtype == object):
            columns[name] = np.fromiter(map(copy.deepcopy, columns[name]), object)  # the caller may edit one
        return replace(
            self, **columns, errors={at: self.errors[row] for at, row in enumerate(rows) if row in self.errors}
        )

    @property
    def chosen(self) -> np.ndarray:
        """[texts, classes] Boolean."""
        if self.threshold is None:
            best = self.probabilities.argmax(1)[:, None] == np.arange(self.probabilities.shape[1])
            return best & ~np.isnan(self.probabilities)
        return self.probabilities >= self.threshold

    @property
    def confidence(self) -> np.ndarray:
        """[texts] The probability that the answer is right: that a class fits and is this one, or this set is exact."""
        if self.likelihood is not None:
            return self.likelihood
        if self.threshold is None:
            return self.probabilities.max(1) * (1 if self.scope is None else self.scope)
        return np.where(self.chosen, self.probabilities, 1 - self.probabilities).prod(1)

    @property
    def margins(self) -> np.ndarray:
        """[texts] How far each is from getting another answer, in nats. NaN where there is none."""
        kept = self.probabilities.clip(1e-12, 1 - 1e-12)
        if self.threshold is not None:
            return np.abs(logit(kept) - logit(self.threshold)).min(1)
        return np.diff(np.log(np.sort(kept, 1)[:, -2:]))[:, 0]

    def abstaining(self, rows: np.ndarray) -> "Predictions":
        """With no label in these rows too. `rows` is boolean."""
        return replace(self, abstained=rows if self.abstained is None else rows | self.abstained)

    def strings(self) -> list[str]:
        """Generated answers, or spans as JSON. A text with no answer has an empty one."""
        if self.generated is None and self.spans is not None:
            return [json.dumps(spans or [], default=str) for spans in self.spans]
        assert self.generated is not None
        return [text or "" for text in self.generated]

    def labels(self, classes: np.ndarray) -> Any:
        """An array; for multi-label tasks, a list of lists. It has None where there is an error or an abstention."""
        blank = [*self.errors, *(() if self.abstained is None else np.flatnonzero(self.abstained))]
        classes = classes.astype(object) if blank or self.abstained is not None else classes
        labels: Any = classes[self.probabilities.argmax(1)]
        if self.threshold is not None:
            labels = [classes[row].tolist() for row in self.chosen]
        for row in blank:
            labels[row] = None
        return labels
