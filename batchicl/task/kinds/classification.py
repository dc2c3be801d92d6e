"""Each text has one of a few labels."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from batchicl.task.inputs import (
    Label,
    WrongTypeError,
    as_list,
    as_several,
    as_text,
    check_labels,
    is_several,
    type_name,
)
from batchicl.task.kinds.base import EncodedLabels, TaskKind
from batchicl.task.options import TaskOptions
from batchicl.task.spelling import check_new_labels, composed, label_key, usual_spellings

MAX_LABEL_CHARACTERS = 1_000


class Classification(TaskKind):
    """Each text has exactly one of the classes."""

    name, instruction, answer_title, single_label = "classification", "Classify the text.", "Label", True

    def encode(self, labels: list[Any], options: TaskOptions, new_classes: Collection[Any] | None) -> EncodedLabels:
        labels = with_usual_spellings(labels, options, new_classes)
        check_labels(labels)
        for row, label in enumerate(labels):
            check_length(label, f"labels[{row}]")
        wording_of = worded([*labels, *(options.descriptions or ())], options.label_names or {})
        classes = tuple(wording_of)
        if len(classes) < 2:
            raise ValueError(
                f"Classification needs at least two classes, but every example is labelled {classes[0]!r}."
            )
        index_of = {label: index for index, label in enumerate(classes)}
        answers, members = [wording_of[label] for label in labels], [(index_of[label],) for label in labels]
        return EncodedLabels(labels, answers, classes, tuple(wording_of.values()), members)

    def further_labels(self, labels: Any, classes: Sequence[Label]) -> list[Any]:
        if any(map(is_several, labels := as_list(labels, "labels"))):
            raise WrongTypeError("This model gives each text one label, so it takes no lists of labels.")
        return labels

    def stratum(self, label: Any) -> Any:
        return label


def with_usual_spellings(labels: list[Any], options: TaskOptions, new_classes: Collection[Any] | None) -> list[Any]:
    """Merges the spellings of each label, and refuses a key of `descriptions` that only nearly spells one."""
    if new_classes is None:
        return labels
    names = options.label_names or {}
    labels = respelled(labels, meant := [*new_classes, *names], names)
    classes = [each for label in labels for each in as_several(label) if isinstance(each, str)]
    check_new_labels(options.descriptions or {}, dict.fromkeys(classes), meant, "The key of descriptions")
    return labels


def respelled(labels: list[Any], meant: Collection[Any], named: Collection[Any] = ()) -> list[Any]:
    """With one spelling for each label, as in a file: a `named` one, or else the commonest. Those `meant` stay."""
    free = [each for label in labels for each in as_several(label) if type(each) in (str, np.str_)]
    name_of = {label_key(name): name for name in sorted(name for name in named if type(name) is str)}
    usual = usual_spellings((each for each in free if each not in meant), "labels")
    usual = {label: name_of.get(label_key(label), spelling) for label, spelling in usual.items()}

    def spelled(label: Any) -> Any:
        return usual.get(label, label) if isinstance(label, str) else label

    return [list(map(spelled, label)) if is_several(label) else spelled(label) for label in labels]


def worded(labels: Sequence[Any], names: Mapping[Any, str]) -> dict[Label, str]:
    """The sorted classes, in their usual spelling, except those that only their spelling tells apart."""
    for label, wording in names.items():
        check_length(wording, f"The wording of {label!r:.30}")
    if len(types := sorted({str(type_name(label)) for label in labels})) > 1:
        raise WrongTypeError(f"The labels mix {' and '.join(types)}. Use one type.")
    classes = sorted(set(labels))
    given = [names.get(label, default_wording(label)).strip() for label in classes]
    usual = [composed(wording).replace("\N{NO-BREAK SPACE}", " ") for wording in given]
    counts = Counter(usual)
    label_of: dict[str, Label] = {}
    for label, as_given, as_usual in zip(classes, given, usual, strict=True):
        wording = as_usual if counts[as_usual] == 1 else as_given
        if not wording:
            raise ValueError(f"The label {label!r} has an empty wording. Give it one with label_names.")
        if wording in label_of:
            raise ValueError(
                f"The labels {label_of[wording]!r} and {label!r} both read {wording!r}. "
                "Merge them, or tell them apart with label_names."
            )
        label_of[wording] = label
    return {label: wording for wording, label in label_of.items()}


def default_wording(label: Label) -> str:
    if isinstance(label, float | np.floating) and label.is_integer():
        return str(int(label))
    return as_text(label).replace("_", " ")


def check_length(label: Any, where: str) -> None:
    if isinstance(label, str) and len(label) > MAX_LABEL_CHARACTERS:
        raise ValueError(
            f"{where} has {len(label):,} characters ({label[:30]!r}...), and a class may have "
            f"{MAX_LABEL_CHARACTERS:,}. Check that these are the labels."
        )
