"""From a table's cells to texts, and their labels or answers."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from batchicl.data.label_sets import label_sets
from batchicl.data.nested import find_nested_fields
from batchicl.data.table import Row, Table, is_blank
from batchicl.task.inputs import format_list
from batchicl.task.numbers import decimal_mark, number_of
from batchicl.task.spelling import label_key, plain, shorten, tidy, usual_spellings
from batchicl.task.structured import RECORDS, are_records, as_answer, parse_object


def texts_of(row: Row, columns: Sequence[int], table: Table, verbatim: bool = False) -> list[str]:
    """A row's cells in these columns as text, normalised to be the same whichever program saved the file."""
    cells = (_single(row, column, table) for column in columns)
    return ["" if is_blank(cell) else str(cell) if verbatim else tidy(str(cell)) for cell in cells]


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
    label = label_columns[0]
    sets = None
    if (lists and table.kind != "classification") or separator or len(label_columns) > 1:
        sets = label_sets(table, label_columns, separator)

    def single(row: Row) -> Any:
        cell = _single(row, label, table)
        return None if is_blank(cell) else cell if isinstance(cell, int | float) else texts_of(row, [label], table)[0]

    found = with_texts(table, columns, map(single, table.rows()) if sets is None else sets, keep_blank)
    place = f"the column {shorten(table.columns[label])!r} of {table.name}"
    return found._replace(labels=consistent_labels(found.labels, place, classes))


def with_texts(table: Table, columns: Sequence[int], labels: Iterable[Any], keep_blank: bool = False) -> Labelled:
    """`labels` has an entry for every row, which is None where it has none."""
    found = Labelled([], [], [])
    empty = []
    for row, label in zip(table.rows(), labels, strict=True):
        if (label is not None or keep_blank) and any(text := texts_of(row, columns, table)):
            found.texts.append(text)
            found.labels.append(label)
            found.numbers.append(row.number)
        elif label is not None:
            empty.append(row.number)
    if empty:
        rows_that = "1 row that has" if len(empty) == 1 else f"{len(empty):,} rows that have"
        warnings.warn(f"In {table.name}, leaving out {rows_that} no text ({table.list_rows(empty)}).", stacklevel=2)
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
        nested = find_nested_fields(table, [column])
        remedy = f" Name one of its fields instead: {format_list(nested, 8)}." if nested else ""
        raise ValueError(
            f"In {table.locate(row.number)}, {table.columns[column]!r} is a {type(cell).__name__}. "
            f"It must be one piece of text or one number.{remedy}"
        )
    return cell


_MISSING = ("", "-", "n/a", "na", "null", "none", "nan")


def answered_rows(table: Table, columns: Sequence[int], answer_columns: Sequence[int], schema: Any = None) -> Labelled:
    """The rows that have a text and an answer. An object, or several answer columns, become JSON text."""
    rows = [row for row in table.rows() if not all(is_blank(row.cells[at]) for at in answer_columns)]
    if len(answer_columns) > 1:
        names = [table.columns[at].strip() for at in answer_columns]
        known = {}
        with suppress(TypeError, KeyError):
            known = dict(schema["properties"])
        values = [
            _convert_column([row.cells[at] for row in rows], known.get(name))
            for name, at in zip(names, answer_columns, strict=True)
        ]
        answers = [
            {name: cell for name, cell in zip(names, cells, strict=True) if not is_blank(cell)}
            for cells in zip(*values, strict=True)
        ]
    else:
        answers = [_as_object(row.cells[answer_columns[0]]) for row in rows]
        if are_records(answers):
            answers = [{RECORDS: answer} if isinstance(answer, list) else answer for answer in answers]
    objects = sum(isinstance(answer, dict) for answer in answers)
    broken = sum(isinstance(answer, str) and re.match(r"""\s*\{\s*["']""", answer) is not None for answer in answers)
    if not objects or 2 * (objects + broken) <= len(answers):
        return labelled_rows(table, columns, answer_columns, classes=False, lists=False)
    written = {}
    for row, answer in zip(rows, answers, strict=True):
        written[row.number] = json.dumps(answer, ensure_ascii=False, default=str)
        if parse_object(written[row.number]) is None:
            raise ValueError(
                f"{table.place(row.number)} has no valid JSON object as its answer, as other rows do, but "
                f"{shorten(str(answer))!r}. Mend it, or delete the row."
            )
    # Among fields that may be missing, a row with none is an example, unless most of the file is blank.
    blank = "{}" if len(answer_columns) > 1 and 2 * len(rows) >= table.count else None
    return with_texts(table, columns, (written.get(row.number, blank) for row in table.rows()))


def are_objects(answers: Sequence[Any]) -> bool:
    return bool(answers) and None not in map(parse_object, answers)


def _as_object(cell: Any) -> Any:
    """Parse a cell that holds JSON, or a dict's repr as pandas writes it to CSV. Other cells are returned unchanged."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if isinstance(cell, str) and cell.lstrip().startswith(("{", "[{", "[]")):
            return (
                parse_object(cell)
                or as_answer(parse_object(f'{{"{RECORDS}": {cell}}}'))
                or ast.literal_eval(cell.strip())
            )
    return cell


def _convert_column(cells: list[Any], schema: Any) -> list[Any]:
    """Read a column as numbers or booleans, unless its schema has strings or, without one, it looks like codes."""
    texts = {cell for cell in cells if isinstance(cell, str) and plain(cell) not in _MISSING}
    point = decimal_mark(texts)
    values = {text: {"true": True, "false": False}.get(plain(text), number_of(text, point)) for text in texts}
    if None in values.values() or (
        _are_codes(list(map(str.strip, texts))) if schema is None else '"string"' in json.dumps(schema)
    ):
        return [str(cell) if texts and isinstance(cell, int | float) and not is_blank(cell) else cell for cell in cells]
    return [values.get(cell) if isinstance(cell, str) else cell for cell in cells]


def _are_codes(texts: list[str]) -> bool:
    """Postcodes, phone numbers and ids. As numbers, later ones would lose their leading zeros."""
    has_one_width = len(set(map(len, texts))) == 1 and all(text.isdigit() and len(text) >= 5 for text in texts)
    is_round = all(text.endswith("00") for text in texts)
    return any(re.match(r"0\d|\+\d{6}", text) for text in texts) or (has_one_width and not is_round)
