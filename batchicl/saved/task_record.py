"""A task as JSON data. Labels are values in lists, never keys, so they keep their types."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from batchicl.task import Task, TaskOptions


def describe(task: Task) -> dict[str, Any]:
    """All but the examples."""
    wordings = {**(task.options.label_names or {}), **dict(zip(task.classes, task.wordings, strict=True))}
    return {
        "kind": task.kind,
        "instruction": task.instruction,
        "template": task.options.template,
        "list_labels": task.options.list_labels,
        "classes": list(task.classes),
        "label_names": [[label, str(wording)] for label, wording in wordings.items()] if task.classes else [],
    }


def describe_examples(task: Task) -> dict[str, Any]:
    numeric = all(isinstance(label, np.number | np.bool_) for label in task.classes)
    return {
        "texts": [dict(zip(task.template.fields, text, strict=True)) for text in task.texts],
        "labels": task.labels if task.classes else task.answers,
        "label_dtype": task.class_array().dtype.name if task.classes and numeric else None,
    }


def restore(record: dict[str, Any], examples: dict[str, Any]) -> Task:
    labels, dtype = examples["labels"], examples["label_dtype"]
    return Task(examples["texts"], list(np.array(labels, dtype)) if dtype else labels, _options(record))


def completed(given: dict[str, Any], record: dict[str, Any] | None, labels: list[Any]) -> TaskOptions:
    """The arguments of `fit`, with a saved task's in place of those left out, unless this is plainly another task."""
    given = {name: value for name, value in given.items() if value is not None}
    if record is None or given.get("kind", record["kind"]) != record["kind"]:
        return TaskOptions(**given)
    if record["classes"] and not any(np.isscalar(label) and label in record["classes"] for label in labels):
        return TaskOptions(**given)
    return replace(_options(record), **given)


def _options(record: dict[str, Any]) -> TaskOptions:
    options = {name: record[name] for name in asdict(TaskOptions())}
    return replace(TaskOptions(**options), label_names=dict(record["label_names"]))
