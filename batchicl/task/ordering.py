"""The order of classes such as ratings and severities."""

from collections.abc import Sequence
from typing import Any

from batchicl.task.inputs import Label, as_list, check_labels, format_list
from batchicl.task.numbers import number_of
from batchicl.task.spelling import label_key

MIN_CLASSES = 3


def categories_of(labels: Any) -> list[Any] | None:
    """The order that an ordered pandas Categorical brings with it."""
    dtype: Any = getattr(labels, "dtype", None)
    return dtype.categories.tolist() if getattr(dtype, "ordered", False) else None


def checked_order(order: Any, classes: Sequence[Label]) -> list[Any] | None:
    """In the classes' own spelling. It may name labels that have no example yet."""
    if order is None:
        return None
    if isinstance(order, set | frozenset):
        raise ValueError("label_order must be a list, since a set has no order.")
    check_labels(order := as_list(order, "label_order"), "The entry of label_order")
    spelled = {label_key(label): label for label in classes if isinstance(label, str)}
    order = [
        spelled.get(label_key(each), each) if type(each) is str and each not in classes else each for each in order
    ]
    if len(set(order)) < len(order):
        raise ValueError(f"The label order names a label twice: {format_list(order)}.")
    if missing := [label for label in classes if label not in order]:
        raise ValueError(
            f"The label order lacks {format_list(list(map(repr, missing)))}. Fit with one that has every class."
        )
    return order


def ranks_of(classes: Sequence[Label], order: Sequence[Any] | None) -> list[int]:
    """Each of the sorted classes' place. Empty unless an order is given or they are numbers."""
    # A CSV file has strings.
    values: dict[Label, Any] = {label: number_of(label) if isinstance(label, str) else label for label in classes}
    if len(classes) < MIN_CLASSES or not (order or None not in values.values()):
        return []
    in_order = [label for label in order or sorted(classes, key=values.__getitem__) if label in classes]
    return list(map(in_order.index, classes))
