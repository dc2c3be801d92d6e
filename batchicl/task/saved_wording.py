"""A saved task's wording, as the default for new examples."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from batchicl.task.inputs import format_list, type_name
from batchicl.task.kinds import KINDS, default_wording
from batchicl.task.spec import TaskSpec
from batchicl.task.template import default_template


def apply_saved_wording(
    options: TaskSpec, record: TaskSpec | None, labels: list[Any], say: Callable[[str], None] | None = None
) -> TaskSpec:
    """With the saved options in place of those left out, if this is the saved task.

    Equal labels, such as 0 and 1, do not prove that it is, so `say` is told what is taken over.
    """
    if record is None:
        return options
    given = options.given()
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
    return replace(record, **given)


def other_task(options: TaskSpec, record: TaskSpec, labels: list[Any]) -> str | None:
    """What shows that these examples are not of the saved task, if anything does."""
    kind = KINDS[record.kind or "classification"]
    # Strings may be classes or answers, and no labels may be anything. Several labels would have shown as lists.
    implied = "classification" if labels and kind.has_classes else record.kind
    if (options.kind or implied) != record.kind:
        return f"it is for {record.kind}"
    for name in ("instruction", "template"):
        if getattr(options, name) not in (None, getattr(record, name)):
            return f"the {name} is another"
    if kind.generates:
        return None
    described = record.descriptions if options.descriptions is None else options.descriptions
    named = [*(each for label in labels for each in kind.names_in(label)), *(described or ())]
    named += [label for label in options.label_names or () if label is not None and kind.multilabel]
    # True equals 1, but they are not one label.
    ours, theirs = (
        {(type_name(label), label if type_name(label) else None) for label in part}
        for part in (named, record.classes or ())
    )
    return None if ours == theirs else f"its classes are {format_list(list(map(repr, record.classes or ())), 5)}"


def _unusual(record: TaskSpec) -> dict[str, str]:
    """The options that are not the defaults, in words."""
    kind = KINDS[record.kind or "classification"]
    template = default_template(["text"], kind.answer_title)
    defaults = {"instruction": kind.instruction, "template": template, "list_labels": None}
    values = {name: getattr(record, name) for name in defaults}
    unusual = {name: f"{name} {value!r}" for name, value in values.items() if value != defaults[name]}
    names = [
        f"{label!r} as {text!r}"
        for label, text in (record.label_names or {}).items()
        if label is None or text != default_wording(label)
    ]
    if described := list(record.descriptions or ()):
        unusual["descriptions"] = f"descriptions of {format_list(described, 5)}"
    if record.label_order:
        unusual["label_order"] = f"the order {format_list(record.label_order, 5)}"
    if record.schema is not None:
        unusual["schema"] = "its schema"
    return unusual | ({"label_names": f"label {format_list(names, 5)}"} if names else {})
