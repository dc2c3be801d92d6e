"""Each text has any number of labels, or none."""

from collections.abc import Collection, Sequence, Set
from typing import Any

from scipy.sparse import issparse

from batchicl.task.inputs import Label, as_list, as_several, check_labels, is_several
from batchicl.task.kinds.base import EncodedLabels, TaskKind
from batchicl.task.kinds.classification import check_length, with_usual_spellings, worded
from batchicl.task.options import TaskOptions
from batchicl.task.prior import Prior
from batchicl.task.spelling import flag_of, plain, shortened


class MultiLabel(TaskKind):
    """Each text has a set of the classes, which may be empty."""

    name, instruction = "multi_label", "List the labels that apply to the text."
    answer_title, multilabel = "Labels", True

    def recognises(self, labels: list[Any], options: TaskOptions) -> bool:
        return any(map(is_several, labels))

    def check_extras(self, given: Sequence[str], prior: Prior | None) -> None:
        if "off_topic" in given:
            raise ValueError("With several labels, give off-topic texts as examples whose list of labels is empty.")
        if prior not in (None, "examples"):
            raise ValueError("With several labels, each is taken to be as common as in the examples. Leave out prior.")

    def encode(self, labels: list[Any], options: TaskOptions, new_classes: Collection[Any] | None) -> EncodedLabels:
        labels, names = (
            list(map(as_several, with_usual_spellings(labels, options, new_classes))),
            options.label_names or {},
        )
        for row, given in enumerate(labels):
            check_labels(given, f"labels[{row}]")
            for label in given:
                check_length(label, f"A label in labels[{row}]")
        named = [label for label in names if label is not None]
        wording_of = worded(
            [*(label for given in labels for label in given), *named, *(options.descriptions or ())], names
        )
        if len(wording_of) < 2:
            raise ValueError(f"At least two different labels are needed, but the examples have {list(wording_of)}.")
        classes, wordings = tuple(wording_of), tuple(wording_of.values())
        index_of = {label: index for index, label in enumerate(classes)}
        members = [tuple(sorted({index_of[label] for label in given})) for given in labels]
        answers = [", ".join(sorted(wordings[index] for index in indices)) or "none" for indices in members]
        sets = [{classes[index] for index in indices} for indices in members]
        return EncodedLabels(sets, answers, classes, wordings, members)

    def further_labels(self, labels: Any, classes: Sequence[Label]) -> Any:
        """An indicator matrix must have a column for each class."""
        if not (matrix := from_indicators(labels)):
            return labels
        (rows, columns), is_named = matrix, hasattr(labels, "columns")
        if not is_named and len(columns) != len(classes):
            raise ValueError(
                f"labels has {len(columns)} columns, and the model {len(classes)} labels. Give a column for "
                "each, a DataFrame that names them, or a set of labels for each text."
            )
        label_of = dict(zip(columns, columns if is_named else classes, strict=True))
        if lacking := [label for label in classes if label not in label_of.values()]:
            raise ValueError(f"labels has no column for {lacking[0]!r}. Give one for each of the model's labels.")
        return [set(map(label_of.get, row)) for row in rows]

    def kept_form(self, label: Any) -> set[Any]:
        """A set, which is never taken for a row of an indicator matrix."""
        return set() if label is None else set(as_several(label))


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
