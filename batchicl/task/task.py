"""A task: what the caller gave to `fit`, checked and completed with defaults."""

import copy
import hashlib
import json
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from batchicl.task import inputs, marked_up_examples, structured
from batchicl.task.copied import CopiedFields, closed_sets
from batchicl.task.inputs import Label, WrongTypeError, as_text
from batchicl.task.kinds import (
    KINDS,
    TaskKind,
    check_length,
    default_wording,
    from_indicators,
    kind_named,
    respell,
    written_answers,
)
from batchicl.task.languages import foreign_share
from batchicl.task.markup import without_markup
from batchicl.task.non_answers import NonAnswer, forms_without_class, has_no_content
from batchicl.task.ordering import categories_of, checked_order, ranks_of
from batchicl.task.prior import Prior, checked_prior, stated_shares
from batchicl.task.saved_wording import apply_saved_wording
from batchicl.task.sentences import SharedSentences
from batchicl.task.spans import Span, recount
from batchicl.task.spec import TaskSpec
from batchicl.task.spelling import check_new_labels, compose
from batchicl.task.template import Fields, Template, as_given, default_template
from batchicl.task.unlabelled import READING_TIME, UnlabelledSummary, sample_of, sample_unlabelled
from batchicl.utils.hashing import ROW_DIGITS, digest_of, row_digest, text_digest


def text_key(text: Iterable[str]) -> str:
    """The digest by which a row is known. A task of spans keeps its accents as they were written, and others do not."""
    return text_digest(map(compose, text))


class Example(NamedTuple):
    """A labelled text, as the caller gave it."""

    text: str | dict[str, str]
    label: Any


@dataclass(frozen=True, eq=False)
class Task:
    """Examples in the caller's order, with the wording of their labels. Every source of examples ends in `parse`."""

    spec: TaskSpec
    """With its kind, template and classes filled in."""
    texts: list[Fields]
    labels: list[Any]
    answers: list[str]
    classes: tuple[Label, ...]
    wordings: tuple[str, ...]
    members: Sequence[tuple[int, ...]]
    schema: structured.Schema | None
    spans: Sequence[tuple[Span, ...]]
    unlabelled: Sequence[Fields] = ()
    unlabelled_summary: UnlabelledSummary | None = None
    reading_time: float = READING_TIME
    """About how many seconds an LM may spend on the unlabelled texts."""
    off_topic: Sequence[Fields] = ()
    prior: Prior | None = None
    picked: frozenset[str] = frozenset()
    """Row digests of the examples that were picked for what they teach, and so are no fair sample."""
    places: Mapping[str, str] = field(default_factory=dict)
    """Where the examples are in the user's file, by the `text_key` of each."""
    confirmed: frozenset[str] = frozenset()
    """The `labelled_digests` of the examples whose labels a person has checked."""
    shared: SharedSentences = field(default_factory=SharedSentences)
    """The markup and the sentences that `as_support` has taken out of its texts."""

    @classmethod
    def parse(
        cls,
        texts: Any,
        labels: Any,
        spec: TaskSpec | None = None,
        saved: TaskSpec | None = None,
        say: Callable[[str], None] | None = None,
        *,
        new_classes: Collection[Any] | None = (),
        **traffic: Any,
    ) -> "Task":
        """Check what the caller gave, and complete it with defaults.

        A `saved` spec supplies what is left out, and `say` is told what. `new_classes` are labels that are meant as
        they are spelled, and None takes all labels, and any schema, as they are. `traffic` is for `with_domain`.
        """
        texts, labels, spec = _infer_from_labels(texts, labels, spec or TaskSpec())
        spec = _fill_defaults(apply_saved_wording(spec, saved, labels, say), texts)
        task = cls._encode(texts, labels, spec, new_classes)
        return task.with_domain(**traffic)

    @classmethod
    def blank(cls, fields: Sequence[str]) -> "Task":
        """Return a task with no examples and no classes. It has only the default wording, for texts of these fields."""
        kind = KINDS["classification"]
        spec = TaskSpec(kind.name, template=default_template(fields, kind.answer_title))
        return cls(spec, texts=[], labels=[], answers=[], classes=(), wordings=(), members=(), schema=None, spans=())

    @classmethod
    def _encode(
        cls, texts: list[Any], labels: list[Any], spec: TaskSpec, new_classes: Collection[Any] | None
    ) -> "Task":
        kind = kind_named(str(spec.kind))
        texts = inputs.read_texts(texts, Template(str(spec.template)).fields, verbatim=kind.has_spans)
        if kind.has_spans and new_classes is not None:
            labels = recount([text[0] for text in texts], labels, "labels")
        encoded = kind.encode(kind.aligned(texts, labels), spec, new_classes)
        if spec.label_order is not None and not kind.single_label:
            raise ValueError("label_order is for tasks with one label for each text.")
        if encoded.schema and spec.schema is None:
            choices = closed_sets(list(map(without_markup, texts)), structured.as_objects(encoded.labels))
            encoded = encoded._replace(schema=structured.with_choices(encoded.schema, choices))
        spec = replace(spec, classes=encoded.classes, label_order=checked_order(spec.label_order, encoded.classes))
        return cls(spec, texts, *encoded)

    def with_domain(
        self,
        unlabelled: Any = None,
        off_topic: Any = None,
        prior: Prior | None = None,
        reading_time: float | None = None,
    ) -> "Task":
        """With what is known of real texts. None keeps what it has. `unlabelled` may be a summary of such texts."""
        if reading_time is not None and not reading_time >= 0:
            raise ValueError(f"reading_time is a number of seconds, not {reading_time!r}.")
        task = self if reading_time is None else replace(self, reading_time=float(reading_time))
        if isinstance(unlabelled, UnlabelledSummary):
            task = replace(task, unlabelled=(), unlabelled_summary=unlabelled)
        elif unlabelled is not None:
            # pandas reads a blank cell as NaN, and there is nothing to learn from one. None is still a mistake.
            blank = ("",) * len(self.template.fields)
            given = inputs.as_list(unlabelled, "unlabelled")
            texts = [blank if text is not None and inputs.is_missing(text) else text for text in given]
            sample = sample_unlabelled(self.read_texts(texts, "unlabelled"))
            task = replace(task, unlabelled=sample, unlabelled_summary=None)
        if off_topic is not None:
            task = replace(task, off_topic=sample_of(self.read_texts(off_topic, "off_topic")))
        task = replace(
            task, prior=checked_prior(self.prior if prior is None else prior, self.classes, task.has_unlabelled)
        )
        self.kind.check_extras([*task.extras, *(["unlabelled"] if task.has_unlabelled else [])], task.prior)
        return task

    @property
    def kind(self) -> TaskKind:
        return KINDS[str(self.spec.kind)]

    @cached_property
    def template(self) -> Template:
        return Template(str(self.spec.template))

    @cached_property
    def instruction(self) -> str:
        return compose(as_text(self.kind.instruction if self.spec.instruction is None else self.spec.instruction))

    @property
    def descriptions(self) -> Mapping[Label, str]:
        return self.spec.descriptions or {}

    @cached_property
    def class_ranks(self) -> list[int]:
        return ranks_of(self.classes, self.spec.label_order) if self.kind.single_label else []

    @property
    def has_unlabelled(self) -> bool:
        return bool(self.unlabelled or self.unlabelled_summary)

    @cached_property
    def foreign_share(self) -> float:
        """The share of the unlabelled texts that are in languages which the examples lack."""
        return foreign_share(list(map(self.shown, self.unlabelled)), self.with_stand_ins().as_shown.texts)

    def is_like(self, other: "Task") -> bool:
        """Whether it asks the same question, whatever its examples."""
        ours, theirs = ((task.kind.name, task.classes, task.instruction, task.spec.template) for task in (self, other))
        return ours == theirs

    @property
    def unlabelled_digest(self) -> str:
        if self.unlabelled_summary:
            return self.unlabelled_summary.digest
        return digest_of(self.unlabelled, str(self.reading_time)) if self.unlabelled else digest_of(())

    def identity(self) -> dict[str, str]:
        """All about it that answers depend on, by names that the user knows. The examples' order is no part of it."""
        options = self.spec
        wording = [options.kind, self.instruction, options.template, options.list_labels, options.schema]
        wording += self.class_ranks if options.label_order else []
        descriptions = [self.descriptions.get(label) for label in self.classes]
        return {
            "the examples": digest_of(sorted(zip(self.texts, self.answers, strict=True))),
            "the wording": digest_of(wording, self.wordings, descriptions),
            "the unlabelled texts": self.unlabelled_digest,
            "the off-topic texts": digest_of(self.off_topic),
            "the prior": digest_of(stated_shares(self.prior, self.sizes()), self.prior == "unlabelled"),
        }

    @property
    def extras(self) -> list[str]:
        """Those of the optional arguments that are in use."""
        prior = self.prior not in (None, "balanced")
        given = {"descriptions": self.descriptions, "off_topic": self.off_topic, "prior": prior}
        return [name for name, value in given.items() if value]

    def with_examples(self, texts: Any, labels: Any, spec: TaskSpec | None = None) -> "Task":
        """Their labels are taken as they are."""
        unlabelled = self.unlabelled_summary or self.unlabelled
        traffic: dict[str, Any] = {"unlabelled": unlabelled, "off_topic": self.off_topic, "prior": self.prior}
        traffic["reading_time"] = self.reading_time
        task = Task.parse(texts, labels, spec or self.spec, new_classes=None, **traffic)
        return task.with_picked(self.picked).with_places(self.places).with_confirmed(self.confirmed)

    def with_places(self, places: Mapping[str, str]) -> "Task":
        """With these names for its examples, in place of any that they had. Those of other texts are not kept."""
        if not places:
            return self
        known = {**self.places, **places}
        return replace(self, places={key: known[key] for key in map(text_key, self.texts) if key in known})

    def with_confirmed(self, digests: Set[str]) -> "Task":
        """With these examples as checked too. The digest of one that was relabelled or removed is not kept."""
        if not digests:
            return self
        return replace(self, confirmed=self.confirmed.union(digests).intersection(self.labelled_digests()))

    def labelled_digests(self) -> list[str]:
        """A digest of each example's text together with its labels or spans, whatever their order and wording."""
        if self.kind.has_spans:
            labels = [[f"{start} {end} {self.classes[at]}" for start, end, at in spans] for spans in self.spans]
        elif self.classes:
            labels = [[str(self.classes[at]) for at in members] for members in self.members]
        else:
            labels = [[answer] for answer in self.answers]
        pairs = zip(self.texts, labels, strict=True)
        return [digest_of(text_key(text), sorted(own))[:ROW_DIGITS] for text, own in pairs]

    def with_picked(self, digests: Set[str]) -> "Task":
        picked = self.picked | digests
        return replace(self, picked=frozenset(picked).intersection(map(row_digest, self.texts))) if picked else self

    def corrected(self, texts: Any, labels: Any, new_classes: Collection[Any]) -> "Task":
        """With these examples after the others. A text that is an example already stays, and takes its new label."""
        texts, labels = self.paired(texts, labels)
        if self.classes:
            labels = (
                self.kind.aligned(texts, recount([text[0] for text in texts], labels, "labels"))
                if self.kind.has_spans
                else respell(labels, [*new_classes, *self.classes])
            )
            named = (each for label in labels for each in self.kind.names_in(label) if isinstance(each, str))
            check_new_labels(named, self.classes, new_classes, "The label")
        as_read = self.shared_sentences().without  # with or without the examples' footer, it is the same text
        known = set(map(as_read, self.texts))
        label_of = dict(zip(map(as_read, texts), labels, strict=True))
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
        task = self.with_stand_ins().as_shown
        found = SharedSentences.find(task.texts, task.members) if self.kind.has_classes else SharedSentences()
        return replace(found, markup=not self.needs_markup)

    @cached_property
    def needs_markup(self) -> bool:
        """Whether the examples show that HTML markup is content, so that the model must read it."""
        if self.kind.has_classes:
            return False
        if self.kind.has_spans:
            return marked_up_examples.spans_need_markup(self.texts, self.spans)
        if self.schema is not None:
            return marked_up_examples.objects_need_markup(self.texts, structured.as_objects(self.labels), self.schema)
        return marked_up_examples.strings_need_markup(self.texts, self.answers)

    def shown(self, text: Fields) -> Fields:
        """Give the text that any HTML shows, unless the task needs the markup."""
        return text if self.needs_markup else without_markup(text)

    @cached_property
    def as_shown(self) -> "Task":
        """The task with its examples as they are `shown`, and with their spans moved to match."""
        texts = list(map(self.shown, self.texts))
        if texts == self.texts:
            return self
        if not self.kind.has_spans:
            return replace(self, texts=texts)
        labels = [
            [span._replace(label=self.classes[span.label])._asdict() for span in spans]
            for spans in map(marked_up_examples.spans_as_shown, self.texts, self.spans)
        ]
        return replace(self, texts=texts, **self.kind.encode(labels, self.spec, None)._asdict())

    @cached_property
    def non_answers(self) -> NonAnswer:
        """The forms of text without content that no class fits, for `has_no_content`."""
        task = self.as_shown
        return forms_without_class([text for text, labels in zip(task.texts, task.members, strict=False) if labels])

    def as_support(self, without_shared: bool = True) -> "Task":
        """What a model learns from: with stand-ins, and without markup or the sentences that all classes share."""
        task = self.with_stand_ins().as_shown
        shared = self.shared_sentences() if without_shared else SharedSentences(markup=not self.needs_markup)
        # A sample is ordered by its texts' hashes, which markup must not change.
        off_topic = sample_of(map(self.shown, task.off_topic))
        unlabelled = [text for text in map(self.shown, task.unlabelled) if not has_no_content(text, self.non_answers)]
        texts, unlabelled, off_topic = (list(map(shared.without, part)) for part in (task.texts, unlabelled, off_topic))
        return replace(task, texts=texts, unlabelled=unlabelled, off_topic=off_topic, shared=shared)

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

    def saved_spec(self) -> TaskSpec:
        """With the default wording written out, so that a later release cannot change it."""
        wordings = {**(self.spec.label_names or {}), **dict(zip(self.classes, self.wordings, strict=True))}
        return replace(self.spec, instruction=self.instruction, label_names=wordings if self.classes else {})

    def __len__(self) -> int:
        return len(self.texts)

    @cached_property
    def copied_fields(self) -> CopiedFields | None:
        """For answers in JSON of which some values are always parts of their texts."""
        if not self.schema:
            return None
        return CopiedFields.find(self.as_shown.texts, structured.as_objects(self.labels), self.schema)

    def check_label_names(self) -> None:
        """For new examples only: later changes may leave none of the named classes."""
        names = self.spec.label_names
        used = [label for label, size in self.sizes().items() if size or label in self.descriptions]
        if names and used and not any(label in names for label in used):
            raise ValueError(f"No key of label_names ({list(names)}) is one of the labels ({used}).")

    def warn_of_contradictions(self, unit: str = "index", numbers: Sequence[int | str] = (), start: int = 0) -> None:
        """Of texts with several labels, from example `start` on. `numbers` are what the user calls the examples."""
        copies = defaultdict(list)
        for index, text in enumerate(self.as_shown.texts if self.classes else ()):
            copies[text].append(index)
        groups = [
            " and ".join(str(numbers[index] if numbers else index) for index in indices[:10])
            for indices in copies.values()
            if indices[-1] >= start and len({self.answers[index] for index in indices}) > 1
        ]
        if groups:
            warnings.warn(f"The same text has different labels ({unit} {inputs.format_list(groups)}).", stacklevel=3)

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


def _infer_from_labels(texts: Any, labels: Any, options: TaskSpec) -> tuple[list[Any], list[Any], TaskSpec]:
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
        labels = matrix[0]
        names = {label: default_wording(label) for label in matrix[1]}
        options = replace(options, label_names={**names, **(options.label_names or {})})
    texts, labels = inputs.paired_lists(texts, labels)
    recognised = (kind.name for kind in KINDS.values() if kind.recognises(labels, options))
    return texts, labels, replace(options, kind=options.kind or next(recognised, None))


def _fill_defaults(spec: TaskSpec, texts: list[Any]) -> TaskSpec:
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
        check_length(text, f"The description of {label!r:.30}")
    return {label: compose(as_text(text)).strip() for label, text in descriptions.items()}
