"""A saved task's wording, as the default for new examples."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from batchicl.task.classes import default_wording
from batchicl.task.inputs import format_list, type_name
from batchicl.task.kinds import KINDS
from batchicl.task.spec import TaskSpec
from batchicl.task.template import default_template

# One message may list labels several times, so each list is kept this short.
_MAX_LISTED = 5


def apply_saved_wording(
    options: TaskSpec, record: TaskSpec | None, labels: list[Any], say: Callable[[str], None] | None = None
) -> TaskSpec:
    """Return the options with those that were left out taken from the saved `record`, if this is the saved task.

    Equal labels, such as 0 and 1, do not prove that it is, so `say` is told what is taken over.
    """
    if record is None:
        return options
    given = options.given()
    unusual = "; ".join(text for name, text in _describe_unusual(record).items() if name not in given)
    difference = _find_difference(options, record, labels)
    if difference:
        if say and unusual:
            say(f"Not using the wording that was saved with this model, since {difference}.")
        return options
    if say and unusual:
        say(
            f"Using the wording that was saved with this model: {unusual}. For another task, drop it with "
            "from_pretrained(..., saved_wording=False) or --no-saved-wording."
        )
    return replace(record, **given)


def _find_difference(options: TaskSpec, record: TaskSpec, labels: list[Any]) -> str | None:
    """Say what shows that these examples are not of the saved task, or return None if nothing does."""
    kind = KINDS[record.kind or "classification"]
    # Strings may be classes or answers, and no labels may be anything. Several labels would have shown as lists.
    implied_kind = "classification" if labels and kind.has_classes else record.kind
    if (options.kind or implied_kind) != record.kind:
        return f"it is for {record.kind}"
    for name in ("instruction", "template"):
        if getattr(options, name) not in (None, getattr(record, name)):
            return f"the {name} is another"
    if kind.generates:
        return None

    classes = [name for label in labels for name in kind.names_in(label)]
    described = record.descriptions if options.descriptions is None else options.descriptions
    classes.extend(described or ())
    if kind.multilabel:
        classes.extend(label for label in options.label_names or () if label is not None)
    saved_classes = record.classes or ()
    if _with_types(classes) == _with_types(saved_classes):
        return None
    return f"its classes are {format_list(list(map(repr, saved_classes)), _MAX_LISTED)}"


def _with_types(labels: Iterable[Any]) -> set[tuple[str | None, Any]]:
    """Pair each label with its type, since True equals 1 but is another label. A value that is no label is None."""
    return {(type_name(label), label if type_name(label) else None) for label in labels}


def _describe_unusual(record: TaskSpec) -> dict[str, str]:
    """Put each saved option that is not the default into words, by the option's name."""
    kind = KINDS[record.kind or "classification"]
    template = default_template(["text"], kind.answer_title)
    defaults = {"instruction": kind.instruction, "template": template, "list_labels": None}
    values = {name: getattr(record, name) for name in defaults}
    unusual = {name: f"{name} {value!r}" for name, value in values.items() if value != defaults[name]}
    if record.descriptions:
        unusual["descriptions"] = f"descriptions of {format_list(list(record.descriptions), _MAX_LISTED)}"
    if record.label_order:
        unusual["label_order"] = f"the order {format_list(record.label_order, _MAX_LISTED)}"
    if record.schema is not None:
        unusual["schema"] = "its schema"
    renamed = [
        f"{label!r} as {text!r}"
        for label, text in (record.label_names or {}).items()
        if label is None or text != default_wording(label)
    ]
    if renamed:
        unusual["label_names"] = f"label {format_list(renamed, _MAX_LISTED)}"
    return unusual
