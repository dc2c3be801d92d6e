"""A task: what the caller gave to `fit`, checked and completed with defaults."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
import torch

from batchicl import inputs
from batchicl.inputs import Label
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
        self.instruction = DEFAULT_INSTRUCTIONS[self.kind] if options.instruction is None else options.instruction
        source = options.template
        if source is None:
            source = default_template(inputs.field_names(texts), DEFAULT_ANSWER_TITLES[self.kind])
        self.template = Template(source)
        self.options = replace(options, template=source)
        self.texts = inputs.read_texts(texts, self.template.fields)
        self.labels: list[Label] = labels
        if self.kind == "classification":
            self.classes = inputs.sorted_classes(labels)
            wording_of = _wordings(self.classes, options.label_names)
            self.wordings = tuple(wording_of.values())
            self.answers = [wording_of[label] for label in labels]
        else:
            self.classes, self.wordings = (), ()
            self.answers = [str(label).strip() for label in labels]

    def __len__(self) -> int:
        return len(self.texts)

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
        return np.array(self.classes, dtype=object if isinstance(self.classes[0], str) else None)


def paired_lists(texts: Any, labels: Any) -> tuple[list[Any], list[Any]]:
    texts, labels = inputs.as_list(texts, "texts"), inputs.as_list(labels, "labels")
    if len(texts) != len(labels):
        raise ValueError(f"There are {len(texts)} texts but {len(labels)} labels; the lengths must be equal.")
    return texts, labels


def _wordings(classes: Sequence[Label], names: Mapping[Any, str] | None) -> dict[Label, str]:
    if names is not None and not isinstance(names, Mapping):
        raise TypeError("label_names must be a dict from each label to its wording.")
    if names and not any(label in names for label in classes):
        raise ValueError(f"No key of label_names ({list(names)}) is one of the labels ({list(classes)}).")
    label_of: dict[str, Label] = {}
    for label in classes:
        wording = (str(names[label]) if names and label in names else _default_wording(label)).strip()
        if not wording:
            raise ValueError(f"The label {label!r} has an empty wording. Give it one with label_names.")
        if wording in label_of:
            raise ValueError(
                f"The labels {label_of[wording]!r} and {label!r} both read {wording!r}. "
                "Merge them, or tell them apart with label_names."
            )
        label_of[wording] = label
    return {label: wording for wording, label in label_of.items()}


def _default_wording(label: Label) -> str:
    if isinstance(label, float | np.floating) and label.is_integer():
        return str(int(label))
    return str(label).replace("_", " ")
