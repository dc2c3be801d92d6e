"""From a table's cells to texts and labels."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from batchicl.data.label_sets import label_sets
from batchicl.data.table import Row, Table, is_blank
from batchicl.task.inputs import listed
from batchicl.task.spelling import label_key, shortened, tidied, usual_spellings


def texts_of(row: Row, columns: Sequence[int], table: Table, verbatim: bool = False) -> list[str]:
    """A row's cells in these columns as text, normalised to be the same whichever program saved the file."""
    cells = (_single(row, column, table) for column in columns)
    return ["" if is_blank(cell) else str(cell) if verbatim else tidied(str(cell)) for cell in cells]


class Labelled(NamedTuple):
    """A table's examples."""

    texts: list[list[str]]
    labels: list[Any]
    """A set for each row of a multi-label table."""
    numbers: list[int]
    """Where each is in the table."""


def labelled_rows(
    table: Table,
    columns: Sequence[int],
    label_columns: Sequence[int],
    classes: bool = True,
    keep_blank: bool = False,
    separator: str | None = None,
    lists: bool = True,
) -> Labelled:
    """The rows that have a text and a label. With `keep_blank`, those without a label too, which then is None."""
    label, sets = label_columns[0], None
    if (lists and table.kind != "classification") or separator or len(label_columns) > 1:
        sets = label_sets(table, label_columns, separator)

    def single(row: Row) -> Any:
        cell = _single(row, label, table)
        return None if is_blank(cell) else cell if isinstance(cell, int | float) else texts_of(row, [label], table)[0]

    found = with_texts(table, columns, map(single, table.rows()) if sets is None else sets, keep_blank)
    place = f"the column {shortened(table.columns[label])!r} of {table.name}"
    return found._replace(labels=consistent_labels(found.labels, place, classes))


def with_texts(table: Table, columns: Sequence[int], labels: Iterable[Any], keep_blank: bool = False) -> Labelled:
    """`labels` has an entry for every row, which is None where it has none."""
    found, empty = Labelled([], [], []), []
    for row, label in zip(table.rows(), labels, strict=True):
        if (label is not None or keep_blank) and any(text := texts_of(row, columns, table)):
            found.texts.append(text)
            found.labels.append(label)
            found.numbers.append(row.number)
        elif label is not None:
            empty.append(row.number)
    if empty:
        where = f"{table.unit} {listed(empty, 5)}"
        warnings.warn(f"In {table.name}, leaving out {len(empty)} rows that have no text ({where}).", stacklevel=2)
    return found


def consistent_labels(labels: list[Any], place: str, classes: bool = True) -> list[Any]:
    """Give labels a consistent type and spelling. Each may also be a set of labels, or None."""
    multilabel = any(isinstance(label, set) for label in labels)
    rows = [[] if label is None else sorted(label, key=str) if isinstance(label, set) else [label] for label in labels]
    flat = iter(_consistent([label for row in rows for label in row], place, classes, multilabel))
    return [None if label is None else {next(flat) for _ in label} if multilabel else next(flat) for label in labels]


def as_known(labels: list[Any], classes: Sequence[Any]) -> list[Any]:
    """Replace each label by the class that it matches, if any. A CSV file has "1" or "TRUE" for 1 or True."""
    by_spelling = {label_key(label): label for label in classes} | {label: label for label in classes}

    def known(label: Any) -> Any:
        if isinstance(label, set):
            return set(map(known, label))
        return label if label is None else by_spelling.get(label, by_spelling.get(label_key(label), label))

    return list(map(known, labels))


def _consistent(labels: list[Any], place: str, classes: bool, multilabel: bool) -> list[Any]:
    if any(isinstance(label, str) for label in labels):
        labels = list(map(str, labels))  # a sheet may have 1 beside "2+"
        labels = list(map(usual_spellings(labels, place).get, labels)) if classes else labels
    if classes and not multilabel and len(set(labels)) == len(labels) > 2:  # two rows have to differ
        warnings.warn(
            f"In {place}, all {len(labels):,} labels are distinct, so each is a class with one example. "
            "If this is the wrong column, name the right one with --label-column.",
            stacklevel=2,
        )
    return labels


def _single(row: Row, column: int, table: Table) -> Any:
    if isinstance(cell := row.cells[column], list | dict | bytes):
        raise ValueError(
            f"In {table.unit} {row.number} of {table.name}, {table.columns[column]!r} is a {type(cell).__name__}. "
            "It must be one piece of text or one number."
        )
    return cell
