"""Each text has one of a few labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchicl.task.inputs import Label, WrongTypeError, as_text, check_labels, type_name
from batchicl.task.kinds.base import EncodedLabels, TaskKind
from batchicl.task.spelling import composed

MAX_LABEL_CHARACTERS = 1_000


def _read_labels(labels: list[Any], names: Mapping[Any, str], described: Sequence[Any]) -> EncodedLabels:
    check_labels(labels)
    for row, label in enumerate(labels):
        check_length(label, f"labels[{row}]")
    wording_of = worded([*labels, *described], names)
    classes = tuple(wording_of)
    if len(classes) < 2:
        raise ValueError(f"Classification needs at least two classes, but every example is labelled {classes[0]!r}.")
    place_of = {label: place for place, label in enumerate(classes)}
    members = [(place_of[label],) for label in labels]
    return EncodedLabels([wording_of[label] for label in labels], classes, tuple(wording_of.values()), members)


CLASSIFICATION = TaskKind("Classify the text.", "Label", "reader", "predict", 1, _read_labels)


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
