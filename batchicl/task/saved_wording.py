"""A saved task's wording, as the default for new examples."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import numpy as np

from batchicl.task.inputs import listed
from batchicl.task.kinds import KINDS
from batchicl.task.kinds.classification import default_wording
from batchicl.task.kinds.multi_label import as_several
from batchicl.task.options import TaskOptions
from batchicl.task.template import default_template

Record = dict[str, Any]
"""A task without its examples, as `Task.record` writes it."""


def options_of(record: Record) -> TaskOptions:
    options = {field.name: record[field.name] for field in fields(TaskOptions)}
    options |= {name: dict(record[name]) for name in ("label_names", "descriptions")}
    return TaskOptions(**options)


def completed(
    options: TaskOptions, record: Record | None, labels: list[Any], say: Callable[[str], None] | None = None
) -> TaskOptions:
    """With the saved options in place of those left out, unless this is plainly another task.

    Equal labels, such as 0 and 1, do not show that it is the same task, so `say` is told what is taken over.
    """
    if record is None or options.kind not in (None, record["kind"]):
        return options
    named = [each for label in labels for each in as_several(label)] or list(options.descriptions or record["classes"])
    if record["classes"] and not any(np.isscalar(label) and label in record["classes"] for label in named):
        return options
    given = {name: value for name, value in vars(options).items() if value is not None}
    if say and (taken := [text for name, text in _unusual(record).items() if name not in given]):
        say(
            f"Using the wording that was saved with this model: {'; '.join(taken)}. For another task, drop it with "
            "from_pretrained(..., saved_wording=False) or --no-saved-wording."
        )
    return replace(options_of(record), **given)


def _unusual(record: Record) -> dict[str, str]:
    """The options that are not the defaults, in words."""
    kind = KINDS.get(record["kind"], KINDS["classification"])
    template = default_template(["text"], kind.answer_title)
    defaults = {"instruction": kind.instruction, "template": template, "list_labels": None}
    own = {name: f"{name} {record[name]!r}" for name, default in defaults.items() if record[name] != default}
    names = [f"{label!r} as {text!r}" for label, text in record["label_names"] if text != default_wording(label)]
    if described := [label for label, _ in record["descriptions"]]:
        own["descriptions"] = f"descriptions of {listed(described, 5)}"
    if record["schema"] is not None:
        own["schema"] = "its schema"
    return own | ({"label_names": f"label {listed(names, 5)}"} if names else {})
