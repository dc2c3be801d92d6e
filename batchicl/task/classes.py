"""The classes that the examples' labels name: one spelling for each, and its wording in prompts."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from batchicl.task.inputs import Label, WrongTypeError, as_several, as_text, is_several, type_name
from batchicl.task.spec import TaskSpec
from batchicl.task.spelling import check_new_labels, compose, label_key, usual_spellings

# A longer label is likely a text from the wrong column. The limit is a rough choice, not tuned.
MAX_LABEL_CHARACTERS = 1_000


def with_usual_spellings(labels: list[Any], spec: TaskSpec, new_classes: Collection[Any] | None) -> list[Any]:
    """Merge the spellings of each label, and refuse a key of `descriptions` that only nearly spells a label.

    `new_classes` is as in `Task.parse`.
    """
    if new_classes is None:
        return labels
    names = spec.label_names or {}
    meant = [*new_classes, *names]
    labels = respell(labels, meant, names)
    classes = dict.fromkeys(name for label in labels for name in as_several(label) if isinstance(name, str))
    check_new_labels(spec.descriptions or {}, classes, meant, "The key of descriptions")
    return labels


def respell(labels: list[Any], meant: Collection[Any], named: Collection[Any] = ()) -> list[Any]:
    """Return the labels with one spelling for each class: the spelling in `named`, or else the commonest.

    A label in `meant` stays as it is spelled. The labels of a file follow the same rule.
    """
    # The types are compared exactly, which leaves the members of a string enum alone.
    strings = [name for label in labels for name in as_several(label) if type(name) in (str, np.str_)]
    named_strings = sorted(name for name in named if type(name) is str)
    named_by_key = {label_key(name): name for name in named_strings}
    commonest = usual_spellings((name for name in strings if name not in meant), "labels")
    spelling_of = {name: named_by_key.get(label_key(name), spelling) for name, spelling in commonest.items()}

    def spelled(label: Any) -> Any:
        return spelling_of.get(label, label) if isinstance(label, str) else label

    return [list(map(spelled, label)) if is_several(label) else spelled(label) for label in labels]


def word_classes(labels: Sequence[Any], names: Mapping[Any, str]) -> dict[Label, str]:
    """Return the sorted classes among the labels, each with its wording in prompts. `names` has the caller's wordings.

    A wording's accents and spaces are normalised, unless only their encoding tells two classes apart.
    """
    for label, wording in names.items():
        check_length(wording, f"The wording of {label!r:.30}")
    types = sorted({str(type_name(label)) for label in labels})
    if len(types) > 1:
        raise WrongTypeError(f"The labels mix {' and '.join(types)}. Use one type.")

    classes = sorted(set(labels))
    given = [names.get(label, default_wording(label)).strip() for label in classes]
    normalised = [compose(wording).replace("\N{NO-BREAK SPACE}", " ") for wording in given]
    counts = Counter(normalised)
    label_of: dict[str, Label] = {}
    for label, as_given, as_normalised in zip(classes, given, normalised, strict=True):
        wording = as_normalised if counts[as_normalised] == 1 else as_given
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
    """Return how prompts show a label that has no name: 3.0 as "3", and "card_lost" as "card lost"."""
    if isinstance(label, float | np.floating) and label.is_integer():
        return str(int(label))
    return as_text(label).replace("_", " ")


def check_length(label: Any, where: str) -> None:
    """Refuse a string that is too long to name a class. `where` starts the error's message."""
    if isinstance(label, str) and len(label) > MAX_LABEL_CHARACTERS:
        raise ValueError(
            f"{where} has {len(label):,} characters ({label[:30]!r}...), and a class may have "
            f"{MAX_LABEL_CHARACTERS:,}. Check that these are the labels."
        )
