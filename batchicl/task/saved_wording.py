"""A saved task's wording, as the default for new examples."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from batchicl.task.inputs import listed, type_name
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
    """With the saved options in place of those left out, if this is the saved task.

    Equal labels, such as 0 and 1, do not prove that it is, so `say` is told what is taken over.
    """
    if record is None:
        return options
    given = {name: value for name, value in vars(options).items() if value is not None}
    unusual = "; ".join(text for name, text in _unusual(record).items() if name not in given)
    if other := other_task(options, record, labels):
        if say and unusual:
            say(f"Not using the wording that was saved with this model, since {other}.")
        return options
    if say and unusual:
        say(
            f"Using the wording that was saved with this model: {unusual}. For another task, drop it with "
            "from_pretrained(..., saved_wording=False) or --no-saved-wording."
        )
    return replace(options_of(record), **given)


def other_task(options: TaskOptions, record: Record, labels: list[Any]) -> str | None:
    """What shows that these examples are not of the saved task, if anything does."""
    saved = options_of(record)
    # Strings may be classes or answers, and no labels may be anything. Several labels would have shown as lists.
    implied = saved.kind if saved.kind == "generation" or not labels else "classification"
    if (options.kind or implied) != saved.kind:
        return f"it is for {saved.kind}"
    for name in ("instruction", "template"):
        if getattr(options, name) not in (None, record[name]):
            return f"the {name} is another"
    if saved.kind == "generation":
        return None
    described = saved.descriptions if options.descriptions is None else options.descriptions
    named = [*(each for label in labels for each in as_several(label)), *(described or ())]
    named += [label for label in options.label_names or () if label is not None and saved.kind == "multi_label"]
    # True equals 1, but they are not one label.
    ours, theirs = (
        {(type_name(label), label if type_name(label) else None) for label in part}
        for part in (named, record["classes"])
    )
    return None if ours == theirs else f"its classes are {listed(list(map(repr, record['classes'])), 5)}"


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
