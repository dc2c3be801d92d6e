"""From a table's cells to texts and labels."""

import re
import warnings
from collections.abc import Collection, Sequence
from typing import Any, Literal

from batchicl.data.label_sets import label_sets
from batchicl.data.table import Row, Table, is_blank
from batchicl.task.spelling import label_key, shortened, tidied, usual_spellings

Blank = Literal["error", "skip", "none"]

_LIST = re.compile(r"""[\[({] ?['"].*['"],? ?[\])}]|\[[^,]*,.*\]|\[\d+( +\d+)+\]""", re.DOTALL)


def texts_of(row: Row, columns: Sequence[int], table: Table) -> list[str]:
    """A row's cells in these columns as text, normalised to be the same whichever program saved the file."""
    cells = (_single(row, column, table) for column in columns)
    return ["" if is_blank(cell) else tidied(str(cell)) for cell in cells]


def labelled_rows(
    table: Table,
    columns: Sequence[int],
    label_columns: Sequence[int],
    classes: bool = True,
    blank: Blank = "error",
    separator: str | None = None,
    lists: bool = True,
) -> tuple[list[list[str]], list[Any]]:
    """Read each row's text and label. Multi-label rows get a set, perhaps empty; otherwise `blank` handles blanks."""
    label, title = label_columns[0], shortened(table.columns[label_columns[0]])
    place = f"the column {title!r} of {table.name}"
    if (lists or separator or len(label_columns) > 1) and (
        sets := label_sets(table, label_columns, separator)
    ) is not None:
        return [texts_of(row, columns, table) for row in table.rows()], consistent_labels(sets, place, classes)
    texts: list[list[str]] = []
    labels: list[Any] = []
    for row in table.rows():
        if not is_blank(cell := _single(row, label, table)):
            labels.append(cell if isinstance(cell, int | float) else texts_of(row, [label], table)[0])
        elif blank == "none":
            labels.append(None)
        elif blank == "skip":
            continue
        else:
            where = f"{table.unit.capitalize()} {row.number} of {table.name}"
            raise ValueError(f"{where} has no {title!r}. Fill it in, or delete the row.")
        texts.append(texts_of(row, columns, table))
    return texts, consistent_labels(labels, place, classes)


def consistent_labels(labels: list[Any], place: str, classes: bool = True) -> list[Any]:
    """Give labels a consistent type and spelling. Each may also be a set of labels, or None."""
    multilabel = any(isinstance(label, set) for label in labels)
    rows = [[] if label is None else sorted(label, key=str) if isinstance(label, set) else [label] for label in labels]
    flat = iter(_consistent([label for row in rows for label in row], place, classes, multilabel))
    return [{next(flat) for _ in row} if multilabel else next(flat) if row else None for row in rows]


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
    if classes and not multilabel and (doubt := _doubt(labels)):
        warnings.warn(f"In {place}, {doubt}", stacklevel=2)
    return labels


def _doubt(labels: list[Any]) -> str | None:
    """Why these may not be the classes that the user means."""
    distinct = dict.fromkeys(labels)
    for label in distinct:
        if isinstance(label, str) and (_LIST.fullmatch(label) or _joins_others(label, distinct)):
            return (
                f"{shortened(label)!r} looks like a list of several labels, but is read as one class. "
                "If so, name what separates them with --label-separator."
            )
    if len(distinct) == len(labels) > 2:  # two rows have to differ
        return (
            f"all {len(labels):,} labels are distinct, so each is a class with one example. "
            "If this is the wrong column, name the right one with --label-column."
        )
    return None


def _joins_others(label: str, labels: Collection[Any]) -> bool:
    parts = re.split(r"[,;|]", label, maxsplit=len(labels))
    return len(parts) > 1 and all(part.strip() in labels for part in parts)


def _single(row: Row, column: int, table: Table) -> Any:
    if isinstance(cell := row.cells[column], list | dict | bytes):
        raise ValueError(
            f"In {table.unit} {row.number} of {table.name}, {table.columns[column]!r} is a {type(cell).__name__}. "
            "It must be one piece of text or one number."
        )
    return cell
