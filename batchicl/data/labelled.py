"""From a table's cells to texts, and to their labels or answers."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from batchicl.data.json_answers import read_json_answers
from batchicl.data.label_sets import label_sets
from batchicl.data.levels import read_paths
from batchicl.data.nested import LISTED_FIELDS, find_nested_fields
from batchicl.data.rows import Rows
from batchicl.data.table import Row, Table, is_blank
from batchicl.task.inputs import format_list
from batchicl.task.levels import SEPARATOR
from batchicl.task.spelling import compose, label_key, shorten, tidy, usual_spellings
from batchicl.task.template import Fields


def texts_of(row: Row, columns: Sequence[int], table: Table, verbatim: bool = False) -> list[str]:
    """Return a row's cells in these columns as text, normalised to be the same whichever program saved the file.

    With `verbatim` the text is not normalised, so that offsets into it stay right.
    """
    texts = []
    for column in columns:
        cell = _single_value(row, column, table)
        if is_blank(cell):
            texts.append("")
        elif verbatim:
            texts.append(str(cell))
        else:
            texts.append(tidy(str(cell)))
    return texts


def texts_in(table: Table, found: list[int], without: Collection[int] = ()) -> Iterator[Fields]:
    """Yield the texts of the columns that were `found`, except in the rows numbered `without`."""
    rows = (row for row in table.rows() if row.number not in without)
    return (tuple(map(compose, texts_of(row, found, table))) for row in rows)


def labelled_rows(
    table: Table,
    columns: Sequence[int],
    label_columns: Sequence[int],
    *,
    fields: Sequence[str] = (),
    merge_spellings: bool = True,
    keep_blank: bool = False,
    separator: str | None = None,
    lists: bool = True,
    are_levels: bool = False,
) -> Rows:
    """Return the rows that have a text and a label.

    Args:
        table: The table to read.
        columns: The columns of the texts.
        label_columns: The columns of the labels.
        fields: A field's name for each text column. By default these are the columns' titles.
        merge_spellings: Whether the labels are classes, whose variants in case or spacing count as one.
        keep_blank: Whether to keep the rows that have no label, with None as their label.
        separator: What stands between several labels in a cell.
        lists: Whether a cell may hold several labels even though no separator is given.
        are_levels: Whether the label columns are the levels of a tree, from the top, which give each row one path.
    """
    labels: Iterable[Any] | None = None
    if are_levels:
        labels = read_paths(table, label_columns)
    elif (lists and table.kind != "classification") or separator or len(label_columns) > 1:
        labels = label_sets(table, label_columns, separator)
    if labels is None:
        labels = (_single_label(row, label_columns[0], table) for row in table.rows())

    rows = _pair_with_texts(table, columns, fields, labels, keep_blank)
    titles = [table.columns[at] for at in label_columns]
    title = SEPARATOR.join(titles) if are_levels else titles[0]
    place = f"the column {shorten(title)!r} of {table.name}"
    return rows.with_labels(consistent_labels(rows.labels, place, merge_spellings))


def answered_rows(
    table: Table, columns: Sequence[int], answer_columns: Sequence[int], schema: Any = None, fields: Sequence[str] = ()
) -> Rows:
    """Return the rows that have a text and an answer to generate.

    An answer that is an object, or that spans several columns, becomes JSON text.
    """
    answers = read_json_answers(table, answer_columns, schema)
    if answers is None:
        return labelled_rows(table, columns, answer_columns, fields=fields, merge_spellings=False, lists=False)
    return _pair_with_texts(table, columns, fields, answers)


def consistent_labels(labels: list[Any], place: str, are_classes: bool = True) -> list[Any]:
    """Give labels a consistent type, and classes a consistent spelling. A row may have a set of labels, or None."""
    multilabel = any(isinstance(label, set) for label in labels)
    flat = []
    for label in labels:
        if isinstance(label, set):
            flat.extend(sorted(label, key=str))
        elif label is not None:
            flat.append(label)

    if any(isinstance(label, str) for label in flat):
        flat = list(map(str, flat))  # a sheet may have 1 beside "2+"
        if are_classes:
            usual = usual_spellings(flat, place)
            flat = [usual[label] for label in flat]
    if are_classes and not multilabel:
        _warn_if_all_distinct(flat, place)

    remaining = iter(flat)
    if multilabel:
        return [None if label is None else {next(remaining) for _ in label} for label in labels]
    return [None if label is None else next(remaining) for label in labels]


def as_known(labels: list[Any], classes: Sequence[Any]) -> list[Any]:
    """Replace each label by the class that it matches, if any. A CSV file has "1" or "TRUE" for 1 or True."""
    by_spelling = {label_key(label): label for label in classes} | {label: label for label in classes}

    def known(label: Any) -> Any:
        if label is None:
            return None
        if isinstance(label, set):
            return set(map(known, label))
        if label in by_spelling:
            return by_spelling[label]
        return by_spelling.get(label_key(label), label)

    return list(map(known, labels))


def _pair_with_texts(
    table: Table, columns: Sequence[int], fields: Sequence[str], labels: Iterable[Any], keep_blank: bool = False
) -> Rows:
    """Pair each row's text with its entry in `labels`, which is None for no label. Rows with no text are left out."""
    fields = fields or [table.columns[at] for at in columns]
    texts = []
    kept_labels = []
    numbers = []
    empty = []
    for row, label in zip(table.rows(), labels, strict=True):
        if label is None and not keep_blank:
            continue
        values = texts_of(row, columns, table)
        if any(values):
            texts.append(dict(zip(fields, values, strict=True)))
            kept_labels.append(label)
            numbers.append(row.number)
        elif label is not None:
            empty.append(row.number)
    if empty:
        rows_that = "1 row that has" if len(empty) == 1 else f"{len(empty):,} rows that have"
        warnings.warn(f"In {table.name}, leaving out {rows_that} no text ({table.list_rows(empty)}).", stacklevel=2)
    return Rows(texts, kept_labels, numbers)


def _warn_if_all_distinct(labels: list[Any], place: str) -> None:
    # Two labels have to differ in any task, so they are no sign of a wrong column.
    if len(set(labels)) == len(labels) > 2:
        warnings.warn(
            f"In {place}, all {len(labels):,} labels are distinct, so each is a class with one example. "
            "If this is the wrong column, name the right one with --label-column.",
            stacklevel=2,
        )


def _single_label(row: Row, column: int, table: Table) -> Any:
    """Return a row's one label as a number or as text, or None if the cell is blank."""
    cell = _single_value(row, column, table)
    if is_blank(cell):
        return None
    if isinstance(cell, int | float):
        return cell
    return tidy(str(cell))


def _single_value(row: Row, column: int, table: Table) -> Any:
    """Return a cell, and refuse it if it is a list, an object or bytes."""
    cell = row.cells[column]
    if isinstance(cell, list | dict | bytes):
        nested = find_nested_fields(table, [column])
        remedy = f" Name one of its fields instead: {format_list(nested, LISTED_FIELDS)}." if nested else ""
        raise ValueError(
            f"In {table.locate(row.number)}, {table.columns[column]!r} is a {type(cell).__name__}. "
            f"It must be one piece of text or one number.{remedy}"
        )
    return cell
