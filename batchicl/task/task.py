"""A task: what the caller gave to `fit`, checked and completed with defaults."""

import hashlib
import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from typing import Any

import numpy as np
import torch

from batchicl.protocol import Examples, Kind, Query
from batchicl.task import inputs
from batchicl.task.inputs import Label, WrongTypeError, as_text, composed
from batchicl.task.kinds import KINDS
from batchicl.task.options import TaskOptions
from batchicl.task.saved_wording import Record, completed, options_of
from batchicl.task.template import Fields, Template, default_template
from batchicl.task.traffic import Boilerplate, sample_of


class Task:
    """Examples in the caller's order, with the wording of their labels. Every source of examples ends here.

    A `saved` task supplies the options that are left out, and `say` is told which.
    """

    def __init__(
        self,
        texts: Any,
        labels: Any,
        options: TaskOptions,
        saved: Record | None = None,
        say: Callable[[str], None] | None = None,
        *,
        unlabelled: Any = None,
    ) -> None:
        if options.label_names is None:
            options = replace(options, label_names=inputs.class_label_names(labels))
        texts, labels = inputs.paired_lists(texts, labels)
        options = completed(options, saved, labels, say)
        self.kind: Kind = options.kind or "classification"
        if (kind := KINDS.get(self.kind)) is None:
            raise ValueError(f"kind must be {' or '.join(map(repr, KINDS))}, not {self.kind!r}.")
        if not texts:
            raise ValueError("There are no examples. At least one is needed, and two classes for classification.")
        if not isinstance(options.label_names, Mapping | None):
            raise WrongTypeError("label_names must be a dict from each label to its wording.")

        names = {label: as_text(wording) for label, wording in (options.label_names or {}).items()}
        self.labels: list[Label] = labels
        self.answers, self.classes, self.wordings = kind.read_labels(labels, names)
        instruction = kind.instruction if options.instruction is None else options.instruction
        self.instruction = composed(as_text(instruction or ""))
        source = options.template
        if source is None:
            source = default_template(inputs.field_names(texts), kind.answer_title)
        self.template = Template(source)
        self.options = replace(options, kind=self.kind, template=source, label_names=names)
        self.texts = inputs.read_texts(texts, self.template.fields)
        self.unlabelled = [] if unlabelled is None else sample_of(self.read_texts(unlabelled, "unlabelled"))
        if self.unlabelled and not self.classes:
            raise ValueError("unlabelled= is for classification. Generation makes no use of it.")
        self.boilerplate = Boilerplate.find(self.unlabelled, self.texts, self.answers)

    def with_examples(self, texts: Any, labels: Any) -> "Task":
        return Task(texts, labels, self.options, unlabelled=self.unlabelled)

    @classmethod
    def restore(cls, record: Record | None, examples: dict[str, Any]) -> "Task":
        if record is None:
            raise ValueError("there are examples, but no task")
        labels, dtype = examples["labels"], examples["label_dtype"]
        labels = list(np.array(labels, dtype)) if dtype else labels
        return cls(examples["texts"], labels, options_of(record), unlabelled=examples.get("unlabelled"))

    def record(self) -> Record:
        """All but the examples, as JSON data. Labels are values in lists, never keys, so they keep their types."""
        wordings = {**(self.options.label_names or {}), **dict(zip(self.classes, self.wordings, strict=True))}
        names = [[label, wording] for label, wording in wordings.items() if self.classes]
        return vars(self.options) | {
            "instruction": self.instruction,
            "label_names": names,
            "classes": list(self.classes),
        }

    def examples_record(self) -> dict[str, Any]:
        numeric = all(isinstance(label, np.number | np.bool_) for label in self.classes)
        return {
            "texts": [dict(zip(self.template.fields, text, strict=True)) for text in self.texts],
            "labels": self.labels if self.classes else self.answers,
            "label_dtype": self.class_array().dtype.name if self.classes and numeric else None,
            "unlabelled": [dict(zip(self.template.fields, text, strict=True)) for text in self.unlabelled],
        }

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

    def read_texts(self, texts: Any, name: str = "texts") -> list[Fields]:
        return inputs.read_texts(inputs.as_list(texts, name), self.template.fields, name)

    def cleaned(self, texts: Sequence[Fields]) -> list[Fields]:
        """As they are read: without boilerplate."""
        return list(map(self.boilerplate.without, texts))

    def content_order(self) -> list[int]:
        """Example indices, sorted by a hash so that any prefix is a fair sample."""
        keys = [json.dumps(pair).encode() for pair in zip(self.texts, self.answers, strict=True)]
        return sorted(range(len(self)), key=lambda index: hashlib.sha256(keys[index]).digest())

    def canonical_order(self) -> list[int]:
        """The order in which examples are processed. Fixing it removes rounding noise, and nothing else."""
        return self.content_order()

    def as_examples(
        self,
        order: Sequence[int],
        texts: Sequence[Fields],
        targets: Sequence[int],
        unlabelled: Sequence[Fields],
        device: torch.device,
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
            unlabelled=[Query(text) for text in unlabelled],
        )

    def class_array(self) -> np.ndarray:
        """Of objects, unless NumPy's own types hold the labels as they are."""
        if not any(isinstance(label, str | Enum) for label in self.classes):
            array = np.array(self.classes)
            floats = any(isinstance(label, float | np.floating) for label in self.classes)
            if array.tolist() == list(self.classes) and (floats or array.dtype.kind != "f"):
                return array
        return np.array(self.classes, dtype=object)
