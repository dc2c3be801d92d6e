"""The order of classes such as ratings and severities."""

from collections.abc import Sequence
from typing import Any

from batchicl.task.inputs import Label, as_list, check_labels, format_list
from batchicl.task.numbers import number_of
from batchicl.task.spelling import label_key

# An order says nothing about two classes, since neither lies between others.
MIN_CLASSES = 3


def categories_of(labels: Any) -> list[Any] | None:
    """Return the order that an ordered pandas Categorical brings with it, or None for other labels."""
    dtype: Any = getattr(labels, "dtype", None)
    return dtype.categories.tolist() if getattr(dtype, "ordered", False) else None


def checked_order(order: Any, classes: Sequence[Label]) -> list[Any] | None:
    """Check a `label_order`, and return it in the classes' own spelling. It may name labels that have no example."""
    if order is None:
        return None
    if isinstance(order, set | frozenset):
        raise ValueError("label_order must be a list, since a set has no order.")
    order = as_list(order, "label_order")
    check_labels(order, "The entry of label_order")
    class_of_key = {label_key(label): label for label in classes if isinstance(label, str)}

    def as_class(entry: Any) -> Any:
        if type(entry) is str and entry not in classes:
            return class_of_key.get(label_key(entry), entry)
        return entry

    order = list(map(as_class, order))
    if len(set(order)) < len(order):
        raise ValueError(f"The label order names a label twice: {format_list(order)}.")
    missing = [repr(label) for label in classes if label not in order]
    if missing:
        raise ValueError(f"The label order lacks {format_list(missing)}. Fit with one that has every class.")
    return order


def ranks_of(classes: Sequence[Label], order: Sequence[Any] | None) -> list[int]:
    """Return each class's place in the order. Without an order, numbers go by size, and other classes get no ranks."""
    if len(classes) < MIN_CLASSES:
        return []
    if not order:
        # Numbers from a CSV file are strings.
        values: dict[Label, Any] = {label: number_of(label) if isinstance(label, str) else label for label in classes}
        if None in values.values():
            return []
        order = sorted(classes, key=values.__getitem__)
    in_order = [label for label in order if label in classes]
    return list(map(in_order.index, classes))
