"""A task: what the caller gave to `fit`, checked and completed with defaults."""

import copy
import hashlib
import json
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch

from batchicl.protocol import Examples, Kind, Query
from batchicl.task import inputs, structured
from batchicl.task.inputs import Label, WrongTypeError, as_text
from batchicl.task.kinds import KINDS
from batchicl.task.kinds.classification import check_length, default_wording
from batchicl.task.kinds.multi_label import as_several, from_indicators, is_several
from batchicl.task.options import TaskOptions
from batchicl.task.prior import Prior, checked_prior, stated_shares
from batchicl.task.saved_wording import Record, completed, options_of
from batchicl.task.sentences import SharedSentences
from batchicl.task.spelling import check_new_labels, composed, label_key, usual_spellings
from batchicl.task.template import Fields, Template, as_given, default_template
from batchicl.task.traffic import UnlabelledSummary, sample_of
from batchicl.utils.fingerprint import digest_of

# From this many classes on, format 2 trained on its own guesses at the unlabelled texts, which it held.
SELF_TRAINING_CLASSES = 8


class Example(NamedTuple):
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
        saved: Record | None = None,
        say: Callable[[str], None] | None = None,
        *,
        unlabelled: Any = None,
        off_topic: Any = None,
        prior: Prior | None = None,
        new_classes: Collection[Any] | None = (),
    ) -> None:
        texts, labels, options = _understood(texts, labels, options)
        options = completed(options, saved, labels, say)
        self.kind: Kind = options.kind or "classification"
        if (kind := KINDS.get(self.kind)) is None:
            raise ValueError(f"kind must be {' or '.join(map(repr, KINDS))}, not {self.kind!r}.")
        self.descriptions = _checked_descriptions(options.descriptions or {})
        if not texts and not self.descriptions:
            raise ValueError("There are no examples. At least one is needed, and two classes for classification.")

        names = {label: as_text(wording) for label, wording in (options.label_names or {}).items()}
        self.schema: structured.Schema | None = None
        if options.schema is not None and self.kind != "generation":
            raise ValueError("schema= is for kind='generation'.")
        if self.kind == "generation" and (options.schema is not None or any(map(structured.is_object, labels))):
            options = replace(options, schema=None if options.schema is None else structured.as_schema(options.schema))
            labels = structured.as_objects(labels)
            self.schema = structured.settled(labels, options.schema)
        if new_classes is not None and self.kind != "generation":
            meant = [*new_classes, *names]
            labels = _respelled(labels, meant, names)
            classes = [each for label in labels for each in as_several(label) if isinstance(each, str)]
            check_new_labels(self.descriptions, dict.fromkeys(classes), meant, "The key of descriptions")
        self.answers, self.classes, self.wordings, self.members = kind.read_labels(
            self._written(labels), names, [*self.descriptions]
        )
        if new_classes is not None and self.schema is not None:
            structured.check_enforceable(self._written(labels), self.schema)
        self.labels: list[Any] = labels
        if self.kind == "multi_label":  # as sets, they are never taken for a matrix of 0s and 1s
            self.labels = [{self.classes[place] for place in own} for own in self.members]
        instruction = kind.instruction if options.instruction is None else options.instruction
        self.instruction = composed(as_text(instruction or ""))
        source = options.template
        if source is None:
            source = default_template(inputs.field_names(texts), kind.answer_title)
        self.template = Template(source)
        self.options = replace(
            options, kind=self.kind, template=source, label_names=names, descriptions=self.descriptions
        )
        self.texts = inputs.read_texts(texts, self.template.fields)
        self.saved_texts: frozenset[Fields] = frozenset()
        """Those that came from a save, which must open whatever their length."""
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
        self._check_extras()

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
        ours, theirs = ((task.kind, task.classes, task.instruction, task.options.template) for task in (self, other))
        return ours == theirs

    def unlabelled_digest(self, self_training: bool = False) -> str:
        return digest_of(self.unlabelled, self_training)

    def identity(self) -> dict[str, str]:
        """All about it that answers depend on, by names that the user knows. The examples' order is no part of it."""
        record, summary = self.record(), self.unlabelled_summary
        wording = [record[name] for name in ("kind", "instruction", "template", "list_labels", "schema")]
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
        """The arguments in use that not every aggregator takes."""
        prior = self.prior not in (None, "balanced")
        given = {"descriptions": self.descriptions, "off_topic": self.off_topic, "prior": prior}
        return [name for name, value in given.items() if value]

    def _check_extras(self) -> None:
        if not self.classes and (given := [*self.extras, *["unlabelled"] * self.has_unlabelled]):
            raise ValueError(f"{given[0]}= is for classification. Generation makes no use of it.")
        if self.kind == "multi_label" and self.off_topic:
            raise ValueError("With several labels, give off-topic texts as examples whose list of labels is empty.")
        if self.kind == "multi_label" and self.prior not in (None, "examples"):
            raise ValueError("With several labels, each is taken to be as common as in the examples. Leave out prior.")

    def with_examples(self, texts: Any, labels: Any) -> "Task":
        """Their labels are taken as they are."""
        return self.changed(texts=texts, labels=labels)

    def changed(self, **changes: Any) -> "Task":
        """With other arguments of the constructor."""
        texts = [as_given(self.template.fields, text) for text in self.texts]
        own: dict[str, Any] = {"texts": texts, "labels": self.labels, "options": self.options, "new_classes": None}
        task = Task(**own | self.traffic | changes)
        task.saved_texts, task.self_training = self.saved_texts, self.self_training and "unlabelled" not in changes
        return task

    def corrected(self, texts: Any, labels: Any, new_classes: Collection[Any]) -> "Task":
        """With these examples after the others. A text that is an example already stays, and takes its new label."""
        texts, labels = self.paired(texts, labels)
        if self.classes:
            labels = _respelled(labels, [*new_classes, *self.classes])
            named = (each for label in labels for each in as_several(label))
            check_new_labels(named, self.classes, new_classes, "The label")
        as_read = self.shared_sentences().without  # with or without the examples' footer, it is the same text
        known, label_of = set(map(as_read, self.texts)), dict(zip(map(as_read, texts), labels, strict=True))
        new = [row for row, text in enumerate(texts) if as_read(text) not in known]
        kept = [label_of.get(as_read(text), label) for text, label in zip(self.texts, self.labels, strict=True)]
        task = self.with_examples(self.texts + [texts[row] for row in new], kept + [labels[row] for row in new])
        if task.schema is not None:
            structured.check_enforceable(task.answers_for(labels), task.schema)
        return task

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
        return SharedSentences.find(task.texts, task.members) if self.classes else SharedSentences()

    def without(self, shared: SharedSentences) -> "Task":
        other = copy.copy(self)
        parts = self.texts, self.unlabelled, self.off_topic, self.saved_texts
        other.texts, other.unlabelled, other.off_topic, saved = (list(map(shared.without, part)) for part in parts)
        other.saved_texts = frozenset(saved)
        return other

    def with_prior(self, prior: Prior) -> "Task":
        other = copy.copy(self)
        other.prior = prior
        return other

    def answers_for(self, labels: list[Any]) -> list[str]:
        """As other examples with these labels would be written."""
        return KINDS[self.kind].read_labels(self._written(labels), {}, ()).of_examples

    def _written(self, labels: list[Any]) -> list[Any]:
        if self.schema is None:
            return labels
        return [structured.written(value, self.schema) for value in structured.as_objects(labels)]

    def plain_labels(self) -> list[Any]:
        return [sorted(label) if isinstance(label, set) else label for label in self.labels]

    def paired(self, texts: Any, labels: Any) -> tuple[list[Fields], list[Any]]:
        """Further labelled texts. A matrix of 0s and 1s has a column for each class."""
        if self.kind == "multi_label" and (matrix := from_indicators(labels)):
            rows, columns = matrix
            if not hasattr(labels, "columns") and len(columns) != len(self.classes):
                raise ValueError(
                    f"labels has {len(columns)} columns, and the model {len(self.classes)} labels. Give a column for "
                    "each, a DataFrame that names them, or a set of labels for each text."
                )
            label_of = dict(zip(columns, columns if hasattr(labels, "columns") else self.classes, strict=True))
            if lacking := [label for label in self.classes if label not in label_of.values()]:
                raise ValueError(f"labels has no column for {lacking[0]!r}. Give one for each of the model's labels.")
            labels = [set(map(label_of.get, own)) for own in rows]
        texts, labels = inputs.paired_lists(texts, labels)
        if self.kind == "classification" and any(map(is_several, labels)):
            raise WrongTypeError("This model gives each text one label, so it takes no lists of labels.")
        return self.read_texts(texts), labels

    def sizes(self) -> dict[Label, int]:
        counts = Counter(place for own in self.members for place in own)
        return {label: counts[place] for place, label in enumerate(self.classes)}

    @classmethod
    def restore(cls, record: Record | None, examples: dict[str, Any], summary: UnlabelledSummary | None) -> "Task":
        if record is None:
            raise ValueError("there are examples, but no task")
        labels, options, prior = examples["labels"], options_of(record), examples.get("prior")
        if dtype := examples["label_dtype"]:
            labels = [np.array(label, dtype)[()] for label in labels]
        if options.kind == "multi_label":
            labels = [set(as_several(own)) for own in labels]
        task = cls(
            examples["texts"],
            labels,
            options,
            unlabelled=summary or examples.get("unlabelled"),
            off_topic=examples.get("off_topic"),
            prior=dict(prior) if isinstance(prior, list) else prior,
            new_classes=None,
        )
        task.saved_texts = frozenset(task.texts)
        is_large = task.kind == "classification" and len(task.classes) >= SELF_TRAINING_CLASSES
        task.self_training = bool(task.unlabelled) and is_large
        return task

    def record(self) -> Record:
        """All but the examples, as JSON data. Labels are values in lists, never keys, so they keep their types."""
        wordings = {**(self.options.label_names or {}), **dict(zip(self.classes, self.wordings, strict=True))}
        names = [[label, wording] for label, wording in wordings.items() if self.classes]
        return vars(self.options) | {
            "instruction": self.instruction,
            "label_names": names,
            "descriptions": [list(pair) for pair in self.descriptions.items()],
            "classes": list(self.classes),
        }

    def examples_record(self, summarised: bool) -> dict[str, Any]:
        """If the unlabelled texts are not `summarised`, the save knows nothing of them."""
        numeric = all(isinstance(label, np.number | np.bool_) for label in self.classes)
        summary = self.unlabelled_summary
        digest = summary.digest if summary else self.unlabelled_digest()
        prior = None if self.prior == "unlabelled" and not summarised else self.prior
        texts = {"texts": self.texts, "off_topic": self.off_topic}
        return {
            **{
                name: [dict(zip(self.template.fields, text, strict=True)) for text in own]
                for name, own in texts.items()
            },
            "labels": self.plain_labels() if self.classes or self.schema is not None else self.answers,
            "label_dtype": self.class_array().dtype.name if self.classes and numeric else None,
            "prior": list(prior.items()) if isinstance(prior, Mapping) else prior,
            "unlabelled_summary": {"digest": digest, "wordings": self.wordings} if summarised else None,
        }

    def __len__(self) -> int:
        return len(self.texts)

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
        return inputs.read_texts(inputs.as_list(texts, name), self.template.fields, name)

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
        device: torch.device,
    ) -> Examples:
        """What the aggregator sees. `texts` (cut to length) and `targets` are already in `order`."""
        rank_of = {index: rank for rank, index in enumerate(self.content_order())}
        text_ids: dict[Fields, int] = {}
        shares, label_sets = stated_shares(self.prior, self.sizes()), None
        if self.kind == "multi_label":
            label_sets = torch.from_numpy(self.indicators([self.members[index] for index in order])).to(device)
        described = map(self.descriptions.get, self.classes, self.wordings)
        return Examples(
            queries=[Query(text) for text in texts],
            targets=torch.tensor(targets, device=device),
            weights=torch.ones(len(self), device=device),
            text_ids=torch.tensor([text_ids.setdefault(text, len(text_ids)) for text in texts], device=device),
            ranks=torch.tensor([rank_of[index] for index in order], device=device),
            num_classes=len(self.classes) or None,
            class_queries=[Query((text,) * len(self.template.fields)) for text in described],
            unlabelled=[Query(text) for text in self.unlabelled],
            self_training=self.self_training,
            unlabelled_summary=self._summary_tensors(device),
            off_topic=[Query(text) for text in self.off_topic],
            prior=torch.tensor(shares, device=device)
            if shares
            else "unlabelled"
            if self.prior == "unlabelled"
            else None,
            label_sets=label_sets,
            answers=[self.answers[index] for index in order],
            wordings=self.wordings,
        )

    def _summary_tensors(self, device: torch.device) -> dict[str, torch.Tensor]:
        """Shares are carried over to other classes, a new one being of middling size. Nothing else can be."""
        if (summary := self.unlabelled_summary) is None:
            return {}
        if summary.wordings == list(self.wordings):
            return {name: tensor.to(device) for name, tensor in summary.tensors.items()}
        log_prior = dict(zip(summary.wordings, summary.tensors["log_prior"].tolist(), strict=True))
        return {"log_prior": torch.tensor([log_prior.get(wording, 0.0) for wording in self.wordings], device=device)}

    def indicators(self, members: Sequence[Sequence[int]]) -> np.ndarray:
        """[texts, classes] Boolean, from the places of each text's labels."""
        table = np.zeros((len(members), len(self.classes)), dtype=bool)
        for row, own in zip(table, members, strict=True):
            row[list(own)] = True
        return table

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
    if options.kind in (None, "multi_label") and (matrix := from_indicators(labels)):
        labels, names = matrix[0], {label: default_wording(label) for label in matrix[1]}
        options = replace(options, label_names={**names, **(options.label_names or {})})
    texts, labels = inputs.paired_lists(texts, labels)
    if options.kind is None and (options.schema is not None or any(map(structured.is_object, labels))):
        options = replace(options, kind="generation")
    if options.kind is None and any(map(is_several, labels)):
        options = replace(options, kind="multi_label")
    return texts, labels, options


def _respelled(labels: list[Any], meant: Collection[Any], named: Collection[Any] = ()) -> list[Any]:
    """With one spelling for each label, as in a file: a `named` one, or else the commonest. Those `meant` stay."""
    free = [each for label in labels for each in as_several(label) if type(each) in (str, np.str_)]
    name_of = {label_key(name): name for name in sorted(name for name in named if type(name) is str)}
    usual = usual_spellings((each for each in free if each not in meant), "labels")
    usual = {label: name_of.get(label_key(label), spelling) for label, spelling in usual.items()}

    def spelled(label: Any) -> Any:
        return usual.get(label, label) if isinstance(label, str) else label

    return [list(map(spelled, label)) if is_several(label) else spelled(label) for label in labels]


def _checked_descriptions(descriptions: Mapping[Any, str]) -> dict[Label, str]:
    inputs.check_labels(list(descriptions), "The key of descriptions")
    for label, text in descriptions.items():
        check_length(label, "A key of descriptions")
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"The description of {label!r} must be a sentence, not {text!r:.60}.")
        check_length(text, f"The description of {label!r:.30}")
    return {label: composed(as_text(text)).strip() for label, text in descriptions.items()}
