"""Each text has any number of labels, or none."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
from scipy.sparse import issparse

from batchicl.task.inputs import as_list, check_labels
from batchicl.task.kinds.base import EncodedLabels, TaskKind
from batchicl.task.kinds.classification import check_length, worded
from batchicl.task.spelling import flag_of, plain, shortened


def _read_labels(labels: list[Any], names: Mapping[Any, str], described: Sequence[Any]) -> EncodedLabels:
    labels = list(map(as_several, labels))
    for row, own in enumerate(labels):
        check_labels(own, f"labels[{row}]")
        for label in own:
            check_length(label, f"A label in labels[{row}]")
    named = [label for label in names if label is not None]
    wording_of = worded([*(label for own in labels for label in own), *named, *described], names)
    if len(wording_of) < 2:
        raise ValueError(f"At least two different labels are needed, but the examples have {list(wording_of)}.")
    place_of, wordings = {label: place for place, label in enumerate(wording_of)}, tuple(wording_of.values())
    members = [tuple(sorted({place_of[label] for label in own})) for own in labels]
    answers = [", ".join(sorted(wordings[place] for place in own)) or "none" for own in members]
    return EncodedLabels(answers, tuple(wording_of), wordings, members)


MULTI_LABEL = TaskKind("List the labels that apply to the text.", "Labels", "reader", "predict", 1, _read_labels)


def is_several(label: Any) -> bool:
    return isinstance(label, list | tuple | Set) or (isinstance(label, np.ndarray) and label.ndim == 1)


def as_several(label: Any) -> list[Any]:
    return list(label) if is_several(label) else [label]


def from_indicators(labels: Any) -> tuple[list[list[Any]], list[Any]] | None:
    """If this is a table with a column for each of several labels: each row's labels, and the columns' own."""
    table = labels.toarray() if issparse(labels) else labels
    if not isinstance(table, list | tuple) and getattr(table, "ndim", 0) != 2:
        return None
    rows = as_list(table, "labels")
    widths = {len(row) if is_several(row) and not isinstance(row, Set) else 0 for row in rows}
    if len(widths) != 1 or min(widths) < 2:
        return None
    flags = [list(map(flag_of, row)) for row in rows]
    if not (
        hasattr(table, "columns") or (hasattr(table, "ndim") and not isinstance(rows[0][0], str)) or _are_flags(rows)
    ):
        return None
    columns = list(getattr(labels, "columns", range(min(widths))))
    for number, row in enumerate(flags):
        if None in row:
            cell, column = shortened(str(rows[number][row.index(None)])), columns[row.index(None)]
            raise ValueError(
                f"Row {number} of labels has {cell!r} in the column {column!r}, where a label's own column takes 1 or "
                "0, or yes or no. If the cells are themselves labels, pass a set of them for each text."
            )
    return [[label for label, flag in zip(columns, row, strict=True) if flag] for row in flags], columns


def _are_flags(rows: list[Any]) -> bool:
    """Rows of equal length may also be lists of labels. Those have none twice, and few that could only be flags."""
    flags = [[plain(cell) for cell in row if flag_of(cell) is not None] for row in rows]
    clear = sum(cell not in ("x", "y", "n") for row in flags for cell in row)
    return any(len(set(row)) < len(row) for row in flags) or 4 * clear > 3 * len(rows) * len(rows[0])
