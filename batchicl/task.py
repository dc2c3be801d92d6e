"""A task: what the caller gave to `fit`, checked and completed with defaults."""

import hashlib
import json
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, get_args

import numpy as np
import torch

from batchicl import inputs
from batchicl.inputs import Label, WrongTypeError, as_text, composed
from batchicl.protocol import Examples, Kind, Query
from batchicl.template import Fields, Template, default_template

DEFAULT_INSTRUCTIONS = {"classification": "Classify the text.", "generation": "Give the answer for the text."}
DEFAULT_ANSWER_TITLES = {"classification": "Label", "generation": "Answer"}


@dataclass(frozen=True)
class TaskOptions:
    """The keyword arguments of `fit`."""

    kind: Kind = "classification"
    instruction: str | None = None
    template: str | None = None
    label_names: Mapping[Any, str] | None = None
    list_labels: bool | None = None


class Task:
    """Examples in the caller's order, with the wording of their labels."""

    def __init__(self, texts: Any, labels: Any, options: TaskOptions) -> None:
        if options.kind not in get_args(Kind):
            raise ValueError(f"kind must be 'classification' or 'generation', not {options.kind!r}.")
        texts, labels = paired_lists(texts, labels)
        if not texts:
            raise ValueError("There are no examples. At least one is needed, and two classes for classification.")
        inputs.check_labels(labels)

        self.kind = options.kind
        instruction = DEFAULT_INSTRUCTIONS[self.kind] if options.instruction is None else options.instruction
        self.instruction = composed(as_text(instruction or ""))
        source = options.template
        if source is None:
            source = default_template(inputs.field_names(texts), DEFAULT_ANSWER_TITLES[self.kind])
        self.template = Template(source)
        self.options = replace(options, template=source, label_names=_copied(options.label_names))
        self.texts = inputs.read_texts(texts, self.template.fields)
        self.labels: list[Label] = labels
        if self.kind == "classification":
            self.classes = inputs.sorted_classes(labels)
            wording_of = _wordings(self.classes, self.options.label_names or {})
            self.wordings = tuple(wording_of.values())
            self.answers = [wording_of[label] for label in labels]
        else:
            self.classes, self.wordings = (), ()
            self.answers = [composed(as_text(label)).strip() for label in labels]

    def __len__(self) -> int:
        return len(self.texts)

    def check_label_names(self) -> None:
        """For new examples only: later changes may leave none of the named classes."""
        if (names := self.options.label_names) and self.classes and not any(label in names for label in self.classes):
            raise ValueError(f"No key of label_names ({list(names)}) is one of the labels ({list(self.classes)}).")

    def warn_of_contradictions(self, unit: str = "index", numbers: Sequence[int] = (), start: int = 0) -> None:
        """Of texts with several labels, from example `start` on. `numbers` are what the user calls the examples."""
        copies = defaultdict(list)
        for index, text in enumerate(self.texts if self.classes else ()):
            copies[text].append(index)
        groups = [
            " and ".join(str(numbers[index] if numbers else index) for index in indices[:10])
            for indices in copies.values()
            if indices[-1] >= start and len({self.answers[index] for index in indices}) > 1
        ]
        if groups:
            warnings.warn(f"The same text has different labels ({unit} {inputs.listed(groups)}).", stacklevel=3)

    def read_texts(self, texts: Any) -> list[Fields]:
        return inputs.read_texts(inputs.as_list(texts, "texts"), self.template.fields)

    def with_examples(self, texts: Sequence[Fields], labels: Sequence[Label]) -> "Task":
        return Task([dict(zip(self.template.fields, text, strict=True)) for text in texts], labels, self.options)

    def content_order(self) -> list[int]:
        """Example indices, sorted by a hash so that any prefix is a fair sample."""
        keys = [json.dumps(pair).encode() for pair in zip(self.texts, self.answers, strict=True)]
        return sorted(range(len(self)), key=lambda index: hashlib.sha256(keys[index]).digest())

    def canonical_order(self) -> list[int]:
        """The order in which examples are processed. Fixing it removes rounding noise, and nothing else."""
        return self.content_order()

    def as_examples(
        self, order: Sequence[int], texts: Sequence[Fields], targets: Sequence[int], device: torch.device
    ) -> Examples:
        """What the aggregator sees. `texts` (cut to length) and `targets` are already in `order`."""
        rank_of = {index: rank for rank, index in enumerate(self.content_order())}
        text_ids: dict[Fields, int] = {}
        return Examples(
            queries=[Query(text) for text in texts],
            targets=torch.tensor(targets, device=device),
            weights=torch.ones(len(self), device=device),
            text_ids=torch.tensor([text_ids.setdefault(text, len(text_ids)) for text in texts], device=device),
            ranks=torch.tensor([rank_of[index] for index in order], device=device),
            num_classes=len(self.classes) or None,
            class_queries=[Query((wording,) * len(self.template.fields)) for wording in self.wordings],
        )

    def class_array(self) -> np.ndarray:
        """Of objects, unless NumPy's own types hold the labels as they are."""
        if not any(isinstance(label, str | Enum) for label in self.classes):
            array = np.array(self.classes)
            floats = any(isinstance(label, float | np.floating) for label in self.classes)
            if array.tolist() == list(self.classes) and (floats or array.dtype.kind != "f"):
                return array
        return np.array(self.classes, dtype=object)


def paired_lists(texts: Any, labels: Any) -> tuple[list[Any], list[Any]]:
    texts, labels = inputs.as_list(texts, "texts"), inputs.as_list(labels, "labels")
    if len(texts) != len(labels):
        raise ValueError(f"There are {len(texts)} texts but {len(labels)} labels; the lengths must be equal.")
    return texts, labels


def _copied(names: Mapping[Any, str] | None) -> dict[Any, str] | None:
    if names is not None and not isinstance(names, Mapping):
        raise WrongTypeError("label_names must be a dict from each label to its wording.")
    for label, wording in (names or {}).items():
        inputs.check_length(wording, f"The wording of {label!r:.30}")
    return None if names is None else {label: as_text(wording) for label, wording in names.items()}


def _wordings(classes: Sequence[Label], names: Mapping[Any, str]) -> dict[Label, str]:
    """In their usual spelling, except those that only their spelling tells apart."""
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
