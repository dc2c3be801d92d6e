"""The options that a caller left out, inferred from the form of the labels or taken from the task's kind."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from batchicl.task import inputs
from batchicl.task.classes import check_length, default_wording
from batchicl.task.indicators import from_indicators
from batchicl.task.inputs import Label, WrongTypeError, as_text
from batchicl.task.kinds import KINDS, kind_named
from batchicl.task.levels import from_levels
from batchicl.task.ordering import categories_of
from batchicl.task.spec import TaskSpec
from batchicl.task.spelling import compose
from batchicl.task.template import default_template

# A description may be a whole labelling guideline. This is some ten pages, and only keeps a wrong file from being read.
MAX_DESCRIPTION_CHARACTERS = 30_000


def infer_from_labels(texts: Any, labels: Any, spec: TaskSpec) -> tuple[list[Any], list[Any], TaskSpec]:
    """Return the texts and labels as plain lists, and the spec with what the form of the labels shows.

    A data set's column may bring the labels' names, a Categorical their order, an indicator matrix its classes, and a
    DataFrame its levels. The kind stays None unless some kind recognises the labels.
    """
    if not isinstance(spec.label_names, Mapping | None):
        raise WrongTypeError("label_names must be a dict from each label to its wording.")
    if not isinstance(spec.descriptions, Mapping | None):
        raise WrongTypeError("descriptions must be a dict from a label to a sentence.")

    if spec.label_names is None:
        spec = replace(spec, label_names=inputs.class_label_names(labels))
    if spec.label_order is None and spec.kind in (None, "classification"):
        spec = replace(spec, label_order=categories_of(labels))
    tree = from_levels(labels, is_stated=bool(spec.kind)) if spec.kind in (None, "classification") else None
    if tree:
        labels, levels = tree
        spec = replace(spec, levels=levels)
    indicators = from_indicators(labels) if spec.kind in (None, "multi_label") else None
    if indicators:
        labels, columns = indicators
        column_names = {label: default_wording(label) for label in columns}
        spec = replace(spec, label_names={**column_names, **(spec.label_names or {})})

    texts, labels = inputs.paired_lists(texts, labels)
    if not spec.kind:
        recognising = (kind.name for kind in KINDS.values() if kind.recognises(labels, spec))
        spec = replace(spec, kind=next(recognising, None))
    return texts, labels, spec


def fill_defaults(spec: TaskSpec, texts: list[Any]) -> TaskSpec:
    """Return the spec with its kind and template filled in, and its label names and descriptions checked."""
    kind = kind_named(spec.kind or "classification")
    descriptions = _checked_descriptions(spec.descriptions or {})
    if not texts and not descriptions:
        raise ValueError("There are no examples. At least one is needed, and two classes for classification.")
    names = {label: as_text(wording) for label, wording in (spec.label_names or {}).items()}
    template = spec.template
    if template is None:
        template = default_template(inputs.field_names(texts), kind.answer_title)
    spec = kind.checked_options(spec)
    return replace(spec, kind=kind.name, label_names=names, descriptions=descriptions, template=template)


def _checked_descriptions(descriptions: Mapping[Any, str]) -> dict[Label, str]:
    inputs.check_labels(list(descriptions), "The key of descriptions")
    for label, text in descriptions.items():
        check_length(label, "A key of descriptions")
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"The description of {label!r} must be a sentence, not {text!r:.60}.")
        if len(text) > MAX_DESCRIPTION_CHARACTERS:
            raise ValueError(
                f"The description of {label!r:.30} has {len(text):,} characters, and may have "
                f"{MAX_DESCRIPTION_CHARACTERS:,}."
            )
    return {label: compose(as_text(text)).strip() for label, text in descriptions.items()}
