"""Indicator matrices: the labels of a multi-label task, as a table with a column of flags for each label."""

from collections.abc import Iterable, Sequence, Set
from typing import Any

import numpy as np
from scipy.sparse import issparse

from batchicl.task.inputs import as_list, is_several
from batchicl.task.spelling import flag_of, plain, shorten

# These flags could as well be the names of labels.
_AMBIGUOUS_FLAGS = ("x", "y", "n")
# Nested lists are a table if more than this share of their cells can only be flags. It is a rough choice, not tuned.
_CLEAR_FLAG_SHARE = 0.75


def indicator_matrix(labels: Sequence[Iterable[Any]], classes: Sequence[Any]) -> np.ndarray:
    """Return a boolean matrix [texts, classes] that marks each text's labels. A label that is no class is ignored."""
    column_of = {label: column for column, label in enumerate(classes)}
    matrix = np.zeros((len(labels), len(classes)), bool)
    for row, given in zip(matrix, labels, strict=True):
        row[[column_of[label] for label in given if label in column_of]] = True
    return matrix


def from_indicators(labels: Any) -> tuple[list[list[Any]], list[Any]] | None:
    """Return each row's labels and each column's label, or None if `labels` is not an indicator matrix.

    The columns' labels are a DataFrame's titles, and otherwise the numbers from 0.
    """
    rows = _rows_of_matrix(labels)
    if rows is None:
        return None
    columns = list(getattr(labels, "columns", range(len(rows[0]))))
    labels_of_rows = []
    for number, row in enumerate(rows):
        flags = list(map(flag_of, row))
        if None in flags:
            stray = flags.index(None)
            raise ValueError(
                f"Row {number} of labels has {shorten(str(row[stray]))!r} in the column {columns[stray]!r}, where a "
                "label's own column takes 1 or 0, or yes or no. If the cells are themselves labels, pass a set of them "
                "for each text."
            )
        labels_of_rows.append([label for label, flag in zip(columns, flags, strict=True) if flag])
    return labels_of_rows, columns


def _rows_of_matrix(labels: Any) -> list[Any] | None:
    """Return the rows if the labels are meant as a table of flags, with at least two columns, and otherwise None."""
    table = labels.toarray() if issparse(labels) else labels
    if not isinstance(table, list | tuple) and getattr(table, "ndim", 0) != 2:
        return None
    rows = as_list(table, "labels")
    widths = {len(row) if is_several(row) and not isinstance(row, Set) else 0 for row in rows}
    if len(widths) != 1 or min(widths) < 2:
        return None
    is_data_frame = hasattr(table, "columns")
    is_numeric_array = hasattr(table, "ndim") and not isinstance(rows[0][0], str)
    return rows if is_data_frame or is_numeric_array or _are_flags(rows) else None


def _are_flags(rows: list[Any]) -> bool:
    """Tell rows of flags from equally long lists of labels, which repeat no label and have few that look like flags."""
    flags = [[plain(cell) for cell in row if flag_of(cell) is not None] for row in rows]
    has_repeats = any(len(set(row)) < len(row) for row in flags)
    clear_flags = sum(cell not in _AMBIGUOUS_FLAGS for row in flags for cell in row)
    return has_repeats or clear_flags > _CLEAR_FLAG_SHARE * len(rows) * len(rows[0])
