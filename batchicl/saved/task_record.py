"""A task as JSON data. Labels are values in lists, never keys, so they keep their types."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from batchicl.inputs import listed
from batchicl.task import DEFAULT_ANSWER_TITLES, DEFAULT_INSTRUCTIONS, Task, TaskOptions, default_wording
from batchicl.template import default_template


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


def restore(record: dict[str, Any] | None, examples: dict[str, Any]) -> Task:
    if record is None:
        raise ValueError("there are examples, but no task")
    labels, dtype = examples["labels"], examples["label_dtype"]
    return Task(examples["texts"], list(np.array(labels, dtype)) if dtype else labels, _options(record))


def completed(
    given: dict[str, Any], record: dict[str, Any] | None, labels: list[Any], say: Callable[[str], None] | None = None
) -> TaskOptions:
    """The arguments of `fit`, with a saved task's in place of those left out, unless this is plainly another task.

    Equal labels, such as 0 and 1, do not show that it is the same task, so `say` is told what is taken over.
    """
    given = {name: value for name, value in given.items() if value is not None}
    if record is None or given.get("kind", record["kind"]) != record["kind"]:
        return TaskOptions(**given)
    if record["classes"] and not any(np.isscalar(label) and label in record["classes"] for label in labels):
        return TaskOptions(**given)
    if say and (taken := [text for name, text in _own_wording(record).items() if name not in given]):
        say(
            f"Using the wording that was saved with this model: {'; '.join(taken)}. For another task, drop it with "
            "from_pretrained(..., saved_wording=False) or --no-saved-wording."
        )
    return replace(_options(record), **given)


def _own_wording(record: dict[str, Any]) -> dict[str, str]:
    """The options that are not the defaults, in words."""
    kind = record["kind"]
    defaults = {
        "instruction": DEFAULT_INSTRUCTIONS.get(kind),
        "template": default_template(["text"], DEFAULT_ANSWER_TITLES.get(kind, "")),
        "list_labels": None,
    }
    own = {name: f"{name} {record[name]!r}" for name, default in defaults.items() if record[name] != default}
    names = [f"{label!r} as {text!r}" for label, text in record["label_names"] if text != default_wording(label)]
    return own | ({"label_names": f"label {listed(names, 5)}"} if names else {})


def _options(record: dict[str, Any]) -> TaskOptions:
    options = {name: record[name] for name in asdict(TaskOptions())}
    return replace(TaskOptions(**options), label_names=dict(record["label_names"]))
