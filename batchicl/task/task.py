"""A task: what the caller gave to `fit`, checked and completed with defaults."""

import copy
import hashlib
import json
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import replace
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from batchicl.format.schema import TaskRecord
from batchicl.task import inputs, structured
from batchicl.task.copied import CopiedFields, closed_sets
from batchicl.task.inputs import Label, WrongTypeError, as_text
from batchicl.task.kinds import KINDS, kind_named
from batchicl.task.kinds.classification import check_length, default_wording, respelled
from batchicl.task.kinds.generation import written_answers
from batchicl.task.kinds.multi_label import from_indicators
from batchicl.task.options import TaskOptions
from batchicl.task.ordering import categories_of, checked_order, ranks_of
from batchicl.task.prior import Prior, checked_prior, stated_shares
from batchicl.task.saved_wording import completed
from batchicl.task.sentences import SharedSentences
from batchicl.task.spans import recount
from batchicl.task.spelling import check_new_labels, composed
from batchicl.task.template import Fields, Template, as_given, default_template
from batchicl.task.unlabelled import UnlabelledSummary, sample_of
from batchicl.utils.hashing import digest_of, row_digest


class Example(NamedTuple):
    """A labelled text, as the caller gave it."""

    text: str | dict[str, str]
    label: Any


class Task:
    """Examples in the caller's order, with the wording of their labels. Every source of examples ends here.

    A `saved` task supplies the options that are left out, and `say` is told which. `new_classes` are labels that are
    meant as they are spelled, and None takes all labels, and any schema, as they are.
    """

    def __init__(
        self,
        texts: Any,
        labels: Any,
        options: TaskOptions,
        saved: TaskRecord | None = None,
        say: Callable[[str], None] | None = None,
        *,
        unlabelled: Any = None,
        off_topic: Any = None,
        prior: Prior | None = None,
        new_classes: Collection[Any] | None = (),
    ) -> None:
        texts, labels, options = _understood(texts, labels, options)
        options = completed(options, saved, labels, say)
        self.kind = kind = kind_named(options.kind or "classification")
        self.descriptions = _checked_descriptions(options.descriptions or {})
        if not texts and not self.descriptions:
            raise ValueError("There are no examples. At least one is needed, and two classes for classification.")
        names = {label: as_text(wording) for label, wording in (options.label_names or {}).items()}
        options = replace(
            kind.checked_options(options), kind=kind.name, label_names=names, descriptions=self.descriptions
        )
        instruction = kind.instruction if options.instruction is None else options.instruction
        self.instruction = composed(as_text(instruction or ""))
        source = options.template
        if source is None:
            source = default_template(inputs.field_names(texts), kind.answer_title)
        self.template = Template(source)
        self.options = replace(options, template=source)
        self.texts = self.read_texts(texts)
        if kind.has_spans and new_classes is not None:
            labels = recount([text[0] for text in self.texts], labels, "labels")
        encoded = kind.encode(kind.aligned(self.texts, labels), options, new_classes)
        self.labels, self.answers, self.classes, self.wordings, self.members, self.schema, self.spans = encoded
        if options.label_order is not None and not kind.single_label:
            raise ValueError("label_order is for tasks with one label for each text.")
        self.options = replace(self.options, label_order=checked_order(options.label_order, self.classes))
        self.class_ranks = ranks_of(self.classes, self.options.label_order) if kind.single_label else []
        if self.schema and options.schema is None:
            self.schema = structured.with_choices(
                self.schema, closed_sets(self.texts, structured.as_objects(self.labels))
            )
        self.saved_texts: frozenset[Fields] = frozenset()
        """Those that came from a save, which must open whatever their length."""
        self.picked: frozenset[str] = frozenset()
        """Row digests of the examples that were picked for what they teach, and so are no fair sample."""
        self.shared = SharedSentences()
        """The sentences that `as_support` has taken out of its texts."""
        self.unlabelled: list[Fields] = []
        self.self_training = False
        """See `Examples`."""
        self.unlabelled_summary: UnlabelledSummary | None = None
        if isinstance(unlabelled, UnlabelledSummary):
            self.unlabelled_summary = unlabelled
        elif unlabelled is not None:
            self.unlabelled = sample_of(self.read_texts(unlabelled, "unlabelled"))
        self.off_topic = [] if off_topic is None else sample_of(self.read_texts(off_topic, "off_topic"))
        self.prior = checked_prior(prior, self.classes, self.has_unlabelled)
        kind.check_extras([*self.extras, *["unlabelled"] * self.has_unlabelled], self.prior)

    @property
    def has_unlabelled(self) -> bool:
        return bool(self.unlabelled or self.unlabelled_summary)

    @property
    def traffic(self) -> dict[str, Any]:
        """What it knows of real texts, as keywords."""
        unlabelled = self.unlabelled_summary or self.unlabelled
        return {"unlabelled": unlabelled, "off_topic": self.off_topic, "prior": self.prior}

    def is_like(self, other: "Task") -> bool:
        """Whether it asks the same question, whatever its examples."""
        ours, theirs = (
            (task.kind.name, task.classes, task.instruction, task.options.template) for task in (self, other)
        )
        return ours == theirs

    def unlabelled_digest(self, self_training: bool = False) -> str:
        return digest_of(self.unlabelled, self_training)

    def identity(self) -> dict[str, str]:
        """All about it that answers depend on, by names that the user knows. The examples' order is no part of it."""
        options, summary = self.options, self.unlabelled_summary
        wording = [options.kind, self.instruction, options.template, options.list_labels, options.schema]
        wording += self.class_ranks if options.label_order else []
        descriptions = [self.descriptions.get(label) for label in self.classes]
        return {
            "the examples": digest_of(sorted(zip(self.texts, self.answers, strict=True))),
            "the wording": digest_of(wording, self.wordings, descriptions),
            "the unlabelled texts": summary.digest if summary else self.unlabelled_digest(self.self_training),
            "the off-topic texts": digest_of(self.off_topic),
            "the prior": digest_of(stated_shares(self.prior, self.sizes()), self.prior == "unlabelled"),
        }

    @property
    def extras(self) -> list[str]:
        """Those of the optional arguments that are in use."""
        prior = self.prior not in (None, "balanced")
        given = {"descriptions": self.descriptions, "off_topic": self.off_topic, "prior": prior}
        return [name for name, value in given.items() if value]

    def with_examples(self, texts: Any, labels: Any) -> "Task":
        """Their labels are taken as they are."""
        return self.changed(texts=texts, labels=labels)

    def changed(self, **changes: Any) -> "Task":
        """With other arguments of the constructor."""
        texts = [as_given(self.template.fields, text) for text in self.texts]
        kept: dict[str, Any] = {"texts": texts, "labels": self.labels, "options": self.options, "new_classes": None}
        task = Task(**kept | self.traffic | changes)
        task.saved_texts, task.self_training = self.saved_texts, self.self_training and "unlabelled" not in changes
        return task.with_picked(self.picked)

    def with_picked(self, digests: Set[str]) -> "Task":
        other = copy.copy(self)
        other.picked = frozenset(self.picked | digests).intersection(
            map(row_digest, self.texts if self.picked or digests else ())
        )
        return other

    def corrected(self, texts: Any, labels: Any, new_classes: Collection[Any]) -> "Task":
        """With these examples after the others. A text that is an example already stays, and takes its new label."""
        texts, labels = self.paired(texts, labels)
        if self.classes:
            labels = (
                self.kind.aligned(texts, recount([text[0] for text in texts], labels, "labels"))
                if self.kind.has_spans
                else respelled(labels, [*new_classes, *self.classes])
            )
            named = (each for label in labels for each in self.kind.names_in(label) if isinstance(each, str))
            check_new_labels(named, self.classes, new_classes, "The label")
        as_read = self.shared_sentences().without  # with or without the examples' footer, it is the same text
        known, label_of = set(map(as_read, self.texts)), dict(zip(map(as_read, texts), labels, strict=True))
        new = [row for row, text in enumerate(texts) if as_read(text) not in known]
        kept = [label_of.get(as_read(text), label) for text, label in zip(self.texts, self.labels, strict=True)]
        task = self.with_examples(self.texts + [texts[row] for row in new], kept + [labels[row] for row in new])
        if task.schema is not None:
            structured.check_enforceable(task.answers_for(labels), task.schema)
        return task

    def without(self, texts: Set[Fields]) -> "Task":
        kept = [at for at, text in enumerate(self.texts) if text not in texts]
        return self.with_examples([self.texts[at] for at in kept], [self.labels[at] for at in kept])

    def listed(self) -> list[Example]:
        pairs = zip(self.texts, copy.deepcopy(self.plain_labels()), strict=True)
        return [Example(as_given(self.template.fields, text), label) for text, label in pairs]

    def with_stand_ins(self) -> "Task":
        """With its description as an example, after the others, for each described class that has none."""
        lacking = [label for label, size in self.sizes().items() if not size and label in self.descriptions]
        if not lacking:
            return self
        texts = [(self.descriptions[label],) * len(self.template.fields) for label in lacking]
        return self.with_examples(self.texts + texts, self.labels + lacking)

    def shared_sentences(self) -> SharedSentences:
        task = self.with_stand_ins()
        return SharedSentences.find(task.texts, task.members) if self.kind.has_classes else SharedSentences()

    def as_support(self, without_shared: bool = True) -> "Task":
        """What a model learns from: with stand-ins, and without the sentences that all classes share."""
        other = copy.copy(self.with_stand_ins())
        other.shared = shared = self.shared_sentences() if without_shared else SharedSentences()
        parts = other.texts, other.unlabelled, other.off_topic, other.saved_texts
        other.texts, other.unlabelled, other.off_topic, saved = (list(map(shared.without, part)) for part in parts)
        other.saved_texts = frozenset(saved)
        return other

    def with_prior(self, prior: Prior | None) -> "Task":
        other = copy.copy(self)
        other.prior = prior
        return other

    def answers_for(self, labels: list[Any]) -> list[str]:
        """For generation: as other examples with these labels would be written."""
        return written_answers(labels, self.schema)

    def plain_labels(self) -> list[Any]:
        return [sorted(label) if isinstance(label, set) else label for label in self.labels]

    def paired(self, texts: Any, labels: Any) -> tuple[list[Fields], list[Any]]:
        """Further labelled texts, checked against this task."""
        texts, labels = inputs.paired_lists(texts, self.kind.further_labels(labels, self.classes))
        return self.read_texts(texts), labels

    def sizes(self) -> dict[Label, int]:
        counts = Counter(place for indices in self.members for place in indices)
        return {label: counts[place] for place, label in enumerate(self.classes)}

    def record(self) -> TaskRecord:
        """All but the examples."""
        options = self.options
        wordings = {**(options.label_names or {}), **dict(zip(self.classes, self.wordings, strict=True))}
        return TaskRecord(
            kind=self.kind.name,
            instruction=self.instruction,
            template=str(options.template),
            list_labels=options.list_labels,
            classes=list(self.classes),
            label_names=[(label, wording) for label, wording in wordings.items() if self.classes],
            descriptions=list(self.descriptions.items()),
            schema=options.schema,
            label_order=list(options.label_order) if options.label_order else None,
        )

    def __len__(self) -> int:
        return len(self.texts)

    @cached_property
    def copied_fields(self) -> CopiedFields | None:
        """For answers in JSON of which some values are always parts of their texts."""
        return CopiedFields.find(self.texts, structured.as_objects(self.labels), self.schema) if self.schema else None

    def check_label_names(self) -> None:
        """For new examples only: later changes may leave none of the named classes."""
        names = self.options.label_names
        used = [label for label, size in self.sizes().items() if size or label in self.descriptions]
        if names and used and not any(label in names for label in used):
            raise ValueError(f"No key of label_names ({list(names)}) is one of the labels ({used}).")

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
        return inputs.read_texts(inputs.as_list(texts, name), self.template.fields, name, self.kind.has_spans)

    def content_order(self) -> list[int]:
        """Example indices, sorted by a hash so that any prefix is a fair sample."""
        keys = [json.dumps(pair).encode() for pair in zip(self.texts, self.answers, strict=True)]
        return sorted(range(len(self)), key=lambda index: hashlib.sha256(keys[index]).digest())

    def canonical_order(self) -> list[int]:
        """The order in which examples are processed. Fixing it removes rounding noise, and nothing else."""
        return self.content_order()

    def class_array(self) -> np.ndarray:
        """Of objects, unless NumPy's own types hold the labels as they are."""
        if not any(isinstance(label, str | Enum) for label in self.classes):
            array = np.array(self.classes)
            floats = any(isinstance(label, float | np.floating) for label in self.classes)
            if array.tolist() == list(self.classes) and (floats or array.dtype.kind != "f"):
                return array
        return np.array(self.classes, dtype=object)


def _understood(texts: Any, labels: Any, options: TaskOptions) -> tuple[list[Any], list[Any], TaskOptions]:
    """Plain lists, and the options with what the form of the labels tells."""
    if not isinstance(options.label_names, Mapping | None):
        raise WrongTypeError("label_names must be a dict from each label to its wording.")
    if not isinstance(options.descriptions, Mapping | None):
        raise WrongTypeError("descriptions must be a dict from a label to a sentence.")
    if options.label_names is None:
        options = replace(options, label_names=inputs.class_label_names(labels))
    if options.label_order is None and options.kind in (None, "classification"):
        options = replace(options, label_order=categories_of(labels))
    if options.kind in (None, "multi_label") and (matrix := from_indicators(labels)):
        labels, names = matrix[0], {label: default_wording(label) for label in matrix[1]}
        options = replace(options, label_names={**names, **(options.label_names or {})})
    texts, labels = inputs.paired_lists(texts, labels)
    recognised = (kind.name for kind in KINDS.values() if kind.recognises(labels, options))
    return texts, labels, replace(options, kind=options.kind or next(recognised, None))


def _checked_descriptions(descriptions: Mapping[Any, str]) -> dict[Label, str]:
    inputs.check_labels(list(descriptions), "The key of descriptions")
    for label, text in descriptions.items():
        check_length(label, "A key of descriptions")
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"The description of {label!r} must be a sentence, not {text!r:.60}.")
        check_length(text, f"The description of {label!r:.30}")
    return {label: composed(as_text(text)).strip() for label, text in descriptions.items()}
