"""Labels that were typed as text, in a flag or a CSV file, brought to the type and spelling of a task's classes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from batchicl.data.labelled import as_known
from batchicl.task.inputs import as_several, format_list
from batchicl.task.spec import TaskSpec


def with_typed_labels(spec: TaskSpec, classes: Sequence[Any]) -> TaskSpec:
    """Return the spec with the labels in its order and its descriptions in the type and spelling of the classes."""
    order = spec.label_order
    if order:
        order = [label for given in order for label in with_typed_keys({given: None}, classes)]
    return replace(spec, descriptions=with_typed_keys(spec.descriptions, classes), label_order=order)


def with_typed_keys(values: Any, classes: Sequence[Any]) -> Any:
    """Return a dict with its keys in the type and spelling of the classes. Anything else is returned unchanged."""
    if not isinstance(values, dict):
        return values
    keys = list(values)
    try:
        labels = [_convert_label(label, classes) for label in as_known(keys, classes)]
    except ValueError as error:
        raise ValueError(f"The labels {format_list(keys)} are not of the kind of {format_list(classes)}.") from error
    return dict(zip(labels, values.values(), strict=True))


def as_saved(labels: list[Any], classes: list[Any]) -> list[Any]:
    """Return the labels in the type and spelling of a saved model's classes.

    They stay as they are if none of them is among the classes, or if they cannot all take one type.
    """
    given = list({label for row in labels for label in as_several(row)})
    known = as_known(given, classes)
    if not any(label in classes for label in known):
        return labels
    try:
        converted = [_convert_label(label, classes) for label in known]
    except ValueError:
        return labels
    if len(set(map(type, converted))) != 1:
        return labels
    saved_as = dict(zip(given, converted, strict=True))
    return [set(map(saved_as.get, label)) if isinstance(label, set) else saved_as[label] for label in labels]


def _convert_label(label: Any, classes: Sequence[Any]) -> Any:
    """Return a new label in the type of the classes. Beside booleans it stays text, since any text would be True."""
    if not classes or label in classes:
        return label
    if isinstance(classes[0], bool):
        return str(label)
    return type(classes[0])(str(label))
