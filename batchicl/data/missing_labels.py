"""Values such as -1, which stand for "no label" in some files and are a class in others."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from batchicl.data.labelled import Labelled
from batchicl.data.table import Row, Table
from batchicl.task.inputs import as_several
from batchicl.task.markers import judge_marker, marker_key

NO_MARKER = "none"
"""The value of --missing-label by which every label that it does not name is a class."""


def without_markers(table: Table, columns: Sequence[int], markers: Collection[str]) -> Table:
    """Return the table with blanks where its label columns have one of the user's markers."""
    keys = {marker_key(marker) for marker in markers if marker != NO_MARKER}

    def rows() -> Iterator[Row]:
        for number, cells in table.rows():
            yield Row(
                number, [None if at in columns and marker_key(cell) in keys else cell for at, cell in enumerate(cells)]
            )

    return replace(table, rows=rows) if keys else table


def check_for_markers(table: Table, rows: Labelled, classes: Iterable[Any], markers: Collection[str] | None) -> None:
    """Refuse a label that likely means "no label", and warn of one that may. The known `classes` are beyond doubt.

    `markers` are those that the user has named, which say nothing of any other label. They are None where the command
    has no flag to answer with, and then a likely marker only gets a warning too.
    """
    if NO_MARKER in (markers or ()):
        return
    named = set(map(marker_key, markers or ()))
    counts = Counter(marker_key(label) for row in rows.labels if row is not None for label in as_several(row))
    for key in sorted(counts.keys() - set(map(marker_key, classes))):
        if (is_likely := judge_marker(key, counts)) is None:
            continue
        marked = [
            (number, label)
            for number, row in zip(rows.numbers, rows.labels, strict=True)
            for label in as_several(row)
            if label is not None and marker_key(label) == key
        ]
        label = str(marked[0][1])
        where = table.list_rows([number for number, _ in marked])
        doubt = f"In {table.name}, the label {label!r} ({where}) may mean that a row has no label."
        if key in named:
            advice = "--missing-label clears only a cell that holds nothing else, so remove it from those lists."
        elif markers is None:
            advice = "To leave those rows unlabelled, clear their label cells."
        else:
            flag = f"--missing-label={label!r}"
            if is_likely:
                raise ValueError(f"{doubt} If so, add {flag}. If it is a class, add --missing-label {NO_MARKER}.")
            advice = (
                f"To leave those rows unlabelled, add {flag}. "
                f"To keep the class with no warning, add --missing-label {NO_MARKER}."
            )
        warnings.warn(f"{doubt} It is read as a class. {advice}", stacklevel=2)
