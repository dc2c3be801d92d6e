"""Values such as -1, which stand for "no label" in some files and are a class in others."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from batchicl.data.rows import Rows
from batchicl.data.table import Row, Table
from batchicl.task.inputs import as_several
from batchicl.task.markers import judge_marker, marker_key

NO_MARKER = "none"
"""This value of --missing-label says that every label which the flag does not name is a class."""


def without_markers(table: Table, columns: Sequence[int], markers: Collection[str]) -> Table:
    """Return the table with blanks where its label columns have one of the user's markers."""
    keys = {marker_key(marker) for marker in markers if marker != NO_MARKER}
    if not keys:
        return table

    def rows() -> Iterator[Row]:
        for number, cells in table.rows():
            cleared = [None if at in columns and marker_key(cell) in keys else cell for at, cell in enumerate(cells)]
            yield Row(number, cleared)

    return replace(table, rows=rows)


def check_for_markers(table: Table, rows: Rows, classes: Iterable[Any], markers: Collection[str] | None) -> None:
    """Refuse a label that likely means "no label", and warn of one that may. The known `classes` are beyond doubt.

    `markers` are the values that the user has named, which say nothing of any other label. They are None where the
    command has no flag to answer with, and then a likely marker only gets a warning too.
    """
    if NO_MARKER in (markers or ()):
        return
    named = set(map(marker_key, markers or ()))
    counts = Counter(marker_key(label) for row in rows.labels if row is not None for label in as_several(row))
    for key in sorted(counts.keys() - set(map(marker_key, classes))):
        is_likely = judge_marker(key, counts)
        if is_likely is None:
            continue
        label, numbers = _find_marked_rows(rows, key)
        doubt = f"In {table.name}, the label {label!r} ({table.list_rows(numbers)}) may mean that a row has no label."
        flag = f"--missing-label={label!r}"
        if key in named:
            advice = "--missing-label clears only a cell that holds nothing else, so remove it from those lists."
        elif markers is None:
            advice = "To leave those rows unlabelled, clear their label cells."
        elif is_likely:
            raise ValueError(f"{doubt} If so, add {flag}. If it is a class, add --missing-label {NO_MARKER}.")
        else:
            advice = (
                f"To leave those rows unlabelled, add {flag}. "
                f"To keep the class with no warning, add --missing-label {NO_MARKER}."
            )
        warnings.warn(f"{doubt} It is read as a class. {advice}", stacklevel=2)


def _find_marked_rows(rows: Rows, key: str) -> tuple[str, list[int]]:
    """Return the marker with this key as it is first written, and the numbers of the rows that have it."""
    spellings = []
    numbers = []
    for number, labels in zip(rows.numbers, rows.labels, strict=True):
        for label in as_several(labels):
            if label is not None and marker_key(label) == key:
                spellings.append(label)
                numbers.append(number)
    return str(spellings[0]), numbers
