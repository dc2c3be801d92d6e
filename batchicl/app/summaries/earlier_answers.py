"""The answers in a file that `predict` has written."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from batchicl.data.columns import named_column
from batchicl.data.table import Table, is_blank
from batchicl.data.writing import without_guard
from batchicl.task.inputs import as_several, format_list
from batchicl.task.spelling import plain, usual_spellings

# `predict` gives its columns these titles.
PREDICTION = "prediction"
CONFIDENCE = "confidence"
IN_SCOPE = "in_scope"


@dataclass(frozen=True)
class EarlierAnswers:
    """A model's answers for the rows of a table."""

    table: pd.DataFrame
    """A table with `prediction`, which is None where there is no answer, and any `confidence` and `in_scope`."""
    notes: tuple[str, ...] = ()

    @classmethod
    def read(cls, table: Table, column: str | None = None) -> "EarlierAnswers":
        """Read the `column`, or else the newest answers of each file that the table was joined from."""
        parts = []
        notes = []
        for part in table.parts or [table]:
            at = named_column(part, column, "--prediction-column") if column else _find_newest(part)
            if not column and len(_find_numbered(part, PREDICTION)) > 1:
                notes.append(
                    f"{part.name} has several columns of answers, and these are the newest, {part.columns[at]!r}. "
                    "Name another with --prediction-column."
                )
            parts.append(_read_columns(part, at))
        answers = pd.concat(parts, ignore_index=True)
        answers[PREDICTION] = pd.Series(_parse_labels(answers[PREDICTION].tolist()), dtype=object)
        # A person may have corrected some answers, in another case or with a stray space.
        names = (name for name in _each_name(answers[PREDICTION].tolist()) if isinstance(name, str))
        return cls(answers, tuple(notes)).merge(usual_spellings(names, table.name))

    @property
    def multilabel(self) -> bool:
        """Whether the answers are lists of labels."""
        return any(isinstance(label, list) for label in self.table[PREDICTION])

    @property
    def classes(self) -> list[Any]:
        """The labels that occur in the answers, in the order of their names."""
        return sorted(set(_each_name(self.table[PREDICTION].tolist())), key=str)

    def merge(self, merged: Mapping[Any, Any]) -> "EarlierAnswers":
        """Replace the classes that `merged` has by those that they count as."""

        def rename(label: Any) -> Any:
            return list(dict.fromkeys(map(rename, label))) if isinstance(label, list) else merged.get(label, label)

        labels = pd.Series(list(map(rename, self.table[PREDICTION])), dtype=object)
        return replace(self, table=self.table.assign(**{PREDICTION: labels}))


def has_answers(table: Table) -> bool:
    """Tell whether a table, or any file that it was joined from, has a column of predictions."""
    return any(_find_numbered(part, PREDICTION) for part in table.parts or [table])


def _find_numbered(table: Table, name: str) -> dict[int, int]:
    """Return the number of each column with this title, by its place. A title that is taken gets _2, and so on."""
    matches = (re.fullmatch(rf"{name}(?:_(\d+))?", plain(title).replace(" ", "_")) for title in table.columns)
    return {at: int(match[1] or 1) for at, match in enumerate(matches) if match}


def _find_newest(table: Table) -> int:
    """Return the place of the newest answers.

    They are both the last and the highest in number, unless columns were moved or deleted.
    """
    numbers = _find_numbered(table, PREDICTION)
    if not numbers:
        raise ValueError(f"{table.name} has no column {PREDICTION!r}. Pass only output of predict, or name a --model.")
    *earlier, last = numbers
    if any(numbers[at] >= numbers[last] for at in earlier):
        titles = format_list([repr(table.columns[at]) for at in numbers])
        raise ValueError(f"{table.name} has the answers {titles}. Say which count with --prediction-column.")
    return last


def _find_companion(table: Table, at: int, name: str) -> int | None:
    """Find the column of this name that was written with the answers at `at`.

    Each title is numbered by itself, so `prediction_2` may go with a plain `in_scope`. What tells is the place: it
    follows its answers, before any others.
    """
    predictions = _find_numbered(table, PREDICTION)
    candidates = _find_numbered(table, name)
    if name == CONFIDENCE and at in predictions and sorted(candidates.values()) == sorted(predictions.values()):
        # Every run writes one, so where the numbers pair up, they hold even if the columns were moved.
        return next(place for place, number in candidates.items() if number == predictions[at])
    end = min((place for place in predictions if place > at), default=len(table.columns))
    return next((place for place in candidates if at < place < end), None)


def _read_columns(table: Table, at: int) -> pd.DataFrame:
    companions = {name: _find_companion(table, at, name) for name in (CONFIDENCE, IN_SCOPE)}
    places = {PREDICTION: at} | {name: place for name, place in companions.items() if place is not None}
    cells = ([row.cells[place] for place in places.values()] for row in table.rows())
    answers = pd.DataFrame(cells, columns=list(places), dtype=object)
    for name in answers.columns[1:]:  # a spreadsheet may have saved them with decimal commas
        answers[name] = pd.to_numeric(answers[name].astype(str).str.replace(",", "."), "coerce")
    return answers


def _parse_labels(cells: Sequence[Any]) -> list[Any]:
    """Turn cells into labels of one type, or into lists of them if every answer is a list."""
    labels = [None if is_blank(cell) else without_guard(cell) for cell in cells]
    lists = list(map(_parse_list, labels))
    if all(items is not None or label is None for label, items in zip(labels, lists, strict=True)):
        labels = lists
    names = list(_each_name(labels))
    if any(isinstance(name, list | dict) for name in names):
        raise ValueError("The predictions must be labels, or lists of labels.")
    if any(isinstance(name, str) for name in names):  # a CSV file has "1" where a JSON file beside it has 1
        labels = list(map(_as_text, labels))
    return labels


def _parse_list(cell: Any) -> list[Any] | None:
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        try:
            return json.loads(cell)
        except (ValueError, RecursionError):  # a class may be named "[urgent]"
            return None
    return cell if isinstance(cell, list) else None


def _as_text(label: Any) -> Any:
    if isinstance(label, list):
        return list(map(str, label))
    return None if label is None else str(label)


def _each_name(labels: Sequence[Any]) -> Iterator[Any]:
    return (name for label in labels if label is not None for name in as_several(label))
