"""From a table's cells to texts and labels."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

from batchicl.tables.table import Row, Table, is_blank, plain

_PLAIN_SPACING = str.maketrans("\r\N{NO-BREAK SPACE}", "\n ")


def texts_of(row: Row, columns: Sequence[int], table: Table) -> list[str]:
    """The same whichever program saved the file."""
    cells = (_single(row, column, table) for column in columns)
    return [
        "" if is_blank(cell) else str(cell).replace("\r\n", "\n").translate(_PLAIN_SPACING).strip() for cell in cells
    ]


def labelled_rows(
    table: Table, columns: Sequence[int], label: int, classes: bool = True, skip_unlabelled: bool = False
) -> tuple[list[list[str]], list[Any]]:
    texts: list[list[str]] = []
    labels: list[Any] = []
    for row in table.rows():
        if not is_blank(cell := _single(row, label, table)):
            texts.append(texts_of(row, columns, table))
            labels.append(cell if isinstance(cell, int | float) else texts_of(row, [label], table)[0])
        elif not skip_unlabelled:
            title = table.columns[label]
            raise ValueError(f"Row {row.number} of {table.name} has no {title!r}. Fill it in, or delete the row.")
    return texts, consistent_labels(labels, table.name, classes)


def consistent_labels(labels: list[Any], name: str, classes: bool = True) -> list[Any]:
    if not any(isinstance(label, str) for label in labels):
        return labels
    labels = list(map(str, labels))  # a sheet may have 1 beside "2+"
    return _one_spelling(labels, name) if classes else labels


def _single(row: Row, column: int, table: Table) -> Any:
    if isinstance(cell := row.cells[column], list | dict | bytes):
        raise ValueError(
            f"In row {row.number} of {table.name}, {table.columns[column]!r} is a {type(cell).__name__}. "
            "It must be one piece of text or one number."
        )
    return cell


def _one_spelling(labels: list[str], name: str) -> list[str]:
    """Spellings that differ in case, spaces or a full stop become the commonest, whatever the order of the rows."""
    counts = Counter(labels)
    keys = {label: plain(label).removesuffix(".") for label in counts}
    usual = {keys[label]: label for label in sorted(counts, key=lambda label: (counts[label], -len(label), label))}
    if merged := [f"{label!r} as {usual[key]!r}" for label, key in keys.items() if usual[key] != label]:
        warnings.warn(f"In {name}, reading the label {', '.join(merged[:8])}.", stacklevel=2)
    return [usual[keys[label]] for label in labels]
