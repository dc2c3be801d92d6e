"""`Task`, which holds what the caller gave to `fit`, checked and completed with defaults."""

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
from batchicl.task.classes import respell
from batchicl.task.copied import CopiedFields, closed_sets
from batchicl.task.defaults import fill_defaults, infer_from_labels
from batchicl.task.inputs import Label, as_text
from batchicl.task.kinds import KINDS, TaskKind, kind_named, written_answers
from batchicl.task.languages import foreign_share
from batchicl.task.levels import from_levels
from batchicl.task.markup import without_markup
from batchicl.task.non_answers import NonAnswer, forms_without_class, has_no_content
from batchicl.task.ordering import checked_order, ranks_of
from batchicl.task.origins import PERSON, Origin, origins_of_weights
from batchicl.task.prior import Prior, checked_prior, stated_shares
from batchicl.task.saved_wording import apply_saved_wording
from batchicl.task.sentences import SharedSentences
from batchicl.task.span_counting import recount
from batchicl.task.span_forms import Span
from batchicl.task.spec import TaskSpec
from batchicl.task.spelling import check_new_labels, compose
from batchicl.task.template import Fields, Template, as_given, default_template
from batchicl.task.unlabelled import READING_TIME, UnlabelledSummary, sample_of, sample_unlabelled
from batchicl.utils.hashing import ROW_DIGITS, digest_of, row_digest, text_digest


def text_key(text: Iterable[str]) -> str:
    """Return the digest that identifies a text, however its accents are encoded.

    A task of spans keeps its texts' accents as they were written, and the other kinds compose them.
    """
    return text_digest(map(compose, text))


class _TextAndLabel(NamedTuple):
    text: str | dict[str, str]
    label: Any


class Example(_TextAndLabel):
    """An example is a pair of a text and its label, in the form in which the caller gave them.

    Beside the pair, its `source` is "person" or the name of a teacher, and its `weight` says how much it counts.
    """

    source: str = PERSON
    weight: float = 1.0

    def __repr__(self) -> str:
        origin = "" if (self.source, self.weight) == Origin() else f", source={self.source!r}, weight={self.weight:g}"
        return f"Example(text={self.text!r}, label={self.label!r}{origin})"


@dataclass(frozen=True, eq=False)
class Task:
    """A task holds the examples in the caller's order, their wording in prompts, and what is known of real texts.

    Every source of examples, whether Python, a file or a save, ends in `parse`. A task never changes, so the methods
    that edit it return a new task. A model learns from the task that `as_support` returns.

    Example:
        >>> task = Task.parse(["Loved it", "Dull"], ["very_good", "bad"])
        >>> task.classes, task.answers, task.members
        (('bad', 'very_good'), ['very good', 'bad'], [(1,), (0,)])
    """

    spec: TaskSpec
    """The spec has the options of `fit`, with the kind, the template and the classes filled in."""
    texts: list[Fields]
    """Each example's text is a tuple with a string for each field of the template."""
    labels: list[Any]
    """Each example's label is a class, a set of classes, an answer to generate or a list of spans, by the kind."""
    answers: list[str]
    """Each example's answer is its label as prompts show it."""
    classes: tuple[Label, ...]
    """The classes are the distinct labels, sorted. Generation has none."""
    wordings: tuple[str, ...]
    """Prompts show each class in this wording."""
    members: Sequence[tuple[int, ...]]
    """Each example belongs to the classes with these indices."""
    schema: structured.Schema | None
    """JSON answers follow this schema. Other tasks have None."""
    spans: Sequence[tuple[Span, ...]]
    """In a task of spans, each example has these spans, with the index of a class as each span's label."""
    unlabelled: Sequence[Fields] = ()
    """The unlabelled texts are a bounded sample of the real texts that the model will be asked about."""
    unlabelled_summary: UnlabelledSummary | None = None
    """A loaded task has this summary in place of the unlabelled texts, which a save does not keep."""
    reading_time: float = READING_TIME
    """An LM may spend about this many seconds on the unlabelled texts."""
    off_topic: Sequence[Fields] = ()
    """The off-topic texts are a bounded sample of texts that no class fits."""
    prior: Prior | None = None
    """The prior gives each class's share of real texts, or says where to estimate the shares."""
    picked: frozenset[str] = frozenset()
    """The examples with these `row_digest`s were picked for what they teach, and so are no fair sample."""
    places: Mapping[str, str] = field(default_factory=dict)
    """The places say where the examples are in the user's file, by each example's `text_key`."""
    confirmed: frozenset[str] = frozenset()
    """A person has checked the labels of the examples with these `labelled_digests`."""
    stated_origins: tuple[Origin, ...] = ()
    """These are the examples' origins. They are empty if a person gave every label with a weight of 1."""
    shared: SharedSentences = field(default_factory=SharedSentences)
    """This markup and these sentences were taken out of the texts by `as_support`."""

    # Making a task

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
        unlabelled: Any = None,
        off_topic: Any = None,
        prior: Prior | None = None,
        reading_time: float | None = None,
    ) -> "Task":
        """Check what the caller gave, and complete it with defaults.

        Args:
            texts: The examples' texts, in any form that `fit` takes.
            labels: The label of each text.
            spec: The options that the caller gave.
            saved: A saved task's spec, which supplies the options left out if the examples are of that task.
            say: A function that is told which saved options are taken over.
            new_classes: Labels that are meant as they are spelled, and so are never merged with similar labels.
                None takes all labels, and any schema, as they are.
            unlabelled: Real texts without labels, or an `UnlabelledSummary` of them.
            off_topic: Texts that no class fits.
            prior: Each class's share of real texts, or where to estimate the shares.
            reading_time: About how many seconds an LM may spend on the unlabelled texts.
        """
        texts, labels, spec = infer_from_labels(texts, labels, spec or TaskSpec())
        spec = apply_saved_wording(spec, saved, labels, say)
        spec = fill_defaults(spec, texts)
        task = cls._encode(texts, labels, spec, new_classes)
        return task.with_domain(unlabelled, off_topic, prior, reading_time)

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
        """Make a task of the examples alone, under a spec whose defaults are filled in."""
        kind = kind_named(str(spec.kind))
        template = Template(str(spec.template))
        texts = inputs.read_texts(texts, template.fields, verbatim=kind.has_spans)
        if kind.has_spans and new_classes is not None:
            labels = recount([text[0] for text in texts], labels, "labels")
        encoded = kind.encode(kind.aligned(texts, labels), spec, new_classes)
        if spec.label_order is not None and not kind.single_label:
            raise ValueError("label_order is for tasks with one label for each text.")

        # In an inferred schema, a key that has the same few values again and again becomes a choice among them.
        if encoded.schema and spec.schema is None:
            choices = closed_sets(list(map(without_markup, texts)), structured.as_objects(encoded.labels))
            encoded = encoded._replace(schema=structured.with_choices(encoded.schema, choices))
        spec = replace(spec, classes=encoded.classes, label_order=checked_order(spec.label_order, encoded.classes))
        return cls(spec, texts, **encoded._asdict())

    def with_domain(
        self,
        unlabelled: Any = None,
        off_topic: Any = None,
        prior: Prior | None = None,
        reading_time: float | None = None,
    ) -> "Task":
        """Return the task with what is known of real texts. The arguments are as in `parse`; None changes nothing."""
        task = self
        if reading_time is not None:
            if not reading_time >= 0:  # This also refuses NaN.
                raise ValueError(f"reading_time is a number of seconds, not {reading_time!r}.")
            task = replace(task, reading_time=float(reading_time))
        if isinstance(unlabelled, UnlabelledSummary):
            task = replace(task, unlabelled=(), unlabelled_summary=unlabelled)
        elif unlabelled is not None:
            task = replace(task, unlabelled=self._sample_unlabelled(unlabelled), unlabelled_summary=None)
        if off_topic is not None:
            task = replace(task, off_topic=sample_of(self.read_texts(off_topic, "off_topic")))
        if prior is None:
            prior = self.prior
        task = replace(task, prior=checked_prior(prior, self.classes, task.has_unlabelled))

        in_use = task.extras
        if task.has_unlabelled:
            in_use = [*in_use, "unlabelled"]
        self.kind.check_extras(in_use, task.prior)
        return task

    def _sample_unlabelled(self, unlabelled: Any) -> list[Fields]:
        # pandas reads a blank cell as NaN, and there is nothing to learn from one. None is still a mistake.
        blank = ("",) * len(self.template.fields)
        given = inputs.as_list(unlabelled, "unlabelled")
        texts = [blank if text is not None and inputs.is_missing(text) else text for text in given]
        return sample_unlabelled(self.read_texts(texts, "unlabelled"))

    # Reading a task

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def kind(self) -> TaskKind:
        """The kind holds all that differs between classification, multi-label tasks, generation and spans."""
        return KINDS[str(self.spec.kind)]

    @cached_property
    def template(self) -> Template:
        """The template lays out one text and its answer in a prompt."""
        return Template(str(self.spec.template))

    @cached_property
    def instruction(self) -> str:
        """The instruction is the caller's, or else the default of the task's kind."""
        instruction = self.kind.instruction if self.spec.instruction is None else self.spec.instruction
        return compose(as_text(instruction))

    @property
    def descriptions(self) -> Mapping[Label, str]:
        """The descriptions are the caller's sentences about some or all of the classes."""
        return self.spec.descriptions or {}

    @cached_property
    def class_ranks(self) -> list[int]:
        """The ranks give each class's place in the order of the classes. They are empty if there is no order."""
        return ranks_of(self.classes, self.spec.label_order) if self.kind.single_label else []

    @property
    def has_unlabelled(self) -> bool:
        """This is true if the task has unlabelled texts, or a summary of them."""
        return bool(self.unlabelled or self.unlabelled_summary)

    @property
    def extras(self) -> list[str]:
        """The extras are the names of the arguments in use, among `descriptions`, `off_topic` and `prior`."""
        has_prior = self.prior not in (None, "balanced")
        given = {"descriptions": self.descriptions, "off_topic": self.off_topic, "prior": has_prior}
        return [name for name, value in given.items() if value]

    @cached_property
    def foreign_share(self) -> float:
        """This share of the unlabelled texts is in languages that the examples lack."""
        unlabelled = list(map(self.shown, self.unlabelled))
        return foreign_share(unlabelled, self.with_stand_ins().as_shown.texts)

    @cached_property
    def copied_fields(self) -> CopiedFields | None:
        """These fields of the JSON answers are always copied from their texts. It is None if there are none."""
        if not self.schema:
            return None
        return CopiedFields.find(self.as_shown.texts, structured.as_objects(self.labels), self.schema)

    @property
    def origins(self) -> tuple[Origin, ...]:
        """Each example has an origin, which gives the source of its label and its weight."""
        return self.stated_origins or (Origin(),) * len(self)

    @property
    def has_taught_examples(self) -> bool:
        """This is true if a teacher labelled some of the examples."""
        return any(origin.is_taught for origin in self.stated_origins)

    def sizes(self) -> dict[Label, int]:
        """Count each class's examples that a person labelled. A teacher's rows were picked, and so show no shares."""
        pairs = zip(self.members, self.origins, strict=False)
        counts = Counter(index for indices, origin in pairs if not origin.is_taught for index in indices)
        return {label: counts[index] for index, label in enumerate(self.classes)}

    def class_array(self) -> np.ndarray:
        """Return the classes as an array. It holds objects, unless NumPy's own types keep the labels as they are."""
        if any(isinstance(label, str | Enum) for label in self.classes):
            return np.array(self.classes, dtype=object)
        array = np.array(self.classes)
        has_floats = any(isinstance(label, float | np.floating) for label in self.classes)
        became_floats = array.dtype.kind == "f" and not has_floats  # NumPy does this to some very large integers.
        if array.tolist() == list(self.classes) and not became_floats:
            return array
        return np.array(self.classes, dtype=object)

    def plain_labels(self) -> list[Any]:
        """Return the examples' labels, with each set of labels as a sorted list."""
        return [sorted(label) if isinstance(label, set) else label for label in self.labels]

    def listed(self) -> list[Example]:
        """Return copies of the examples, in the form in which a caller would pass them."""
        examples = []
        for text, label, origin in zip(self.texts, copy.deepcopy(self.plain_labels()), self.origins, strict=True):
            example = Example(as_given(self.template.fields, text), label)
            example.source, example.weight = origin
            examples.append(example)
        return examples

    def content_order(self) -> list[int]:
        """Return the examples' indices, sorted by a hash of their content, so that any prefix is a fair sample."""
        keys = [json.dumps(pair).encode() for pair in zip(self.texts, self.answers, strict=True)]
        origins = self.origins  # which part any copies that differ only in weight
        return sorted(range(len(self)), key=lambda index: (hashlib.sha256(keys[index]).digest(), origins[index]))

    def canonical_order(self) -> list[int]:
        """Return the order in which examples are processed. Fixing it removes rounding noise, and nothing else."""
        return self.content_order()

    def saved_spec(self) -> TaskSpec:
        """Return the spec with the default wording written out, so that a later release cannot change a saved task."""
        label_names = {}
        if self.classes:
            label_names = {**(self.spec.label_names or {}), **dict(zip(self.classes, self.wordings, strict=True))}
        return replace(self.spec, instruction=self.instruction, label_names=label_names)

    # Comparing tasks

    def is_like(self, other: "Task") -> bool:
        """Tell whether another task asks the same question, whatever its examples."""
        ours, theirs = ((task.kind.name, task.classes, task.instruction, task.spec.template) for task in (self, other))
        return ours == theirs

    def identity(self) -> dict[str, str]:
        """Return a digest of each part of the task that answers depend on, under a name that the user knows.

        The order of the examples changes no digest.
        """
        spec = self.spec
        wording = [spec.kind, self.instruction, spec.template, spec.list_labels, spec.schema]
        if spec.label_order:
            wording += self.class_ranks
        if spec.levels:
            wording += spec.levels
        descriptions = [self.descriptions.get(label) for label in self.classes]
        columns: list[Sequence[Any]] = [self.texts, self.answers]
        if self.stated_origins:
            columns.append([(origin.is_taught, origin.weight) for origin in self.origins])
        return {
            "the examples": digest_of(sorted(zip(*columns, strict=True))),
            "the wording": digest_of(wording, self.wordings, descriptions),
            "the unlabelled texts": self.unlabelled_digest,
            "the off-topic texts": digest_of(self.off_topic),
            "the prior": digest_of(stated_shares(self.prior, self.sizes()), self.prior == "unlabelled"),
        }

    @property
    def unlabelled_digest(self) -> str:
        """This digest identifies the unlabelled texts and the time to read them. A summary has its texts' digest."""
        if self.unlabelled_summary:
            return self.unlabelled_summary.digest
        if self.unlabelled:
            return digest_of(self.unlabelled, str(self.reading_time))
        return digest_of(())

    def labelled_digests(self) -> list[str]:
        """Return a digest of each example's text together with its labels or spans, whatever their order or wording."""
        if self.kind.has_spans:
            rows = [[f"{start} {end} {self.classes[index]}" for start, end, index in spans] for spans in self.spans]
        elif self.classes:
            rows = [[str(self.classes[index]) for index in indices] for indices in self.members]
        else:
            rows = [[answer] for answer in self.answers]
        pairs = zip(self.texts, rows, strict=True)
        return [digest_of(text_key(text), sorted(labels))[:ROW_DIGITS] for text, labels in pairs]

    # Changing the examples

    def with_examples(
        self, texts: Any, labels: Any, spec: TaskSpec | None = None, origins: Sequence[Origin] = ()
    ) -> "Task":
        """Return the task with these examples in place of its own. Their labels are taken as they are spelled.

        Without `origins`, they are a person's examples of weight 1.
        """
        task = Task.parse(
            texts,
            labels,
            spec or self.spec,
            new_classes=None,
            unlabelled=self.unlabelled_summary or self.unlabelled,
            off_topic=self.off_topic,
            prior=self.prior,
            reading_time=self.reading_time,
        )
        task = task.with_origins(origins)
        return task.with_picked(self.picked).with_places(self.places).with_confirmed(self.confirmed)

    def with_origins(self, origins: Sequence[Origin]) -> "Task":
        """Return the task with these origins, one for each example."""
        if all(origin == Origin() for origin in origins):
            return replace(self, stated_origins=()) if self.stated_origins else self
        if len(origins) != len(self):
            raise ValueError(f"There are {len(self)} examples, but {len(origins)} sources and weights.")
        return replace(self, stated_origins=tuple(origins))

    def with_sample_weight(self, sample_weight: Any) -> "Task":
        """Return the task with a caller's weight for each example, and without the examples whose weight is 0."""
        origins = origins_of_weights(sample_weight, len(self))
        task = self.with_origins(origins)
        kept = [index for index, origin in enumerate(origins) if origin.weight > 0]
        if not kept and len(self):
            raise ValueError("Every value of sample_weight is 0, so there is no example to learn from.")
        return task if len(kept) == len(self) else task.take(kept)

    def take(self, indices: Sequence[int]) -> "Task":
        """Return the task with only the examples at these indices."""
        origins = self.origins
        texts = [self.texts[index] for index in indices]
        labels = [self.labels[index] for index in indices]
        return self.with_examples(texts, labels, origins=[origins[index] for index in indices])

    def corrected(self, texts: Any, labels: Any, new_classes: Collection[Any]) -> "Task":
        """Return the task with these examples added last. A text that is an example already is relabelled in place.

        The new labels are a person's, so they replace a teacher's labels even where the two agree.
        """
        texts, labels = self.paired(texts, labels)
        if self.classes:
            labels = self._checked_corrections(texts, labels, new_classes)

        # A text is the same with or without the examples' footer.
        as_read = self.shared_sentences().without
        known = set(map(as_read, self.texts))
        new_label_of = dict(zip(map(as_read, texts), labels, strict=True))
        own_examples = zip(self.texts, self.labels, strict=True)
        relabelled = [new_label_of.get(as_read(text), label) for text, label in own_examples]
        new_rows = [row for row, text in enumerate(texts) if as_read(text) not in known]
        new_texts = [texts[row] for row in new_rows]
        new_labels = [labels[row] for row in new_rows]

        origins = []
        for text, origin in zip(self.texts, self.origins, strict=True):
            is_overruled = as_read(text) in new_label_of and origin.is_taught
            origins.append(Origin() if is_overruled else origin)
        origins += [Origin()] * len(new_rows)

        task = self.with_examples(self.texts + new_texts, relabelled + new_labels, origins=origins)
        if task.schema is not None:
            structured.check_enforceable(task.answers_for(labels), task.schema)
        return task

    def _checked_corrections(self, texts: list[Fields], labels: list[Any], new_classes: Collection[Any]) -> list[Any]:
        """Return further labels in the form that the task keeps, and refuse any that looks like a misspelled class."""
        if self.kind.has_spans:
            recounted = recount([text[0] for text in texts], labels, "labels")
            labels = self.kind.aligned(texts, recounted)
        else:
            labels = respell(labels, [*new_classes, *self.classes])
        names = (name for label in labels for name in self.kind.names_in(label) if isinstance(name, str))
        check_new_labels(names, self.classes, new_classes, "The label")
        return labels

    def without(self, texts: Set[Fields]) -> "Task":
        """Return the task without the examples that have these texts."""
        return self.take([index for index, text in enumerate(self.texts) if text not in texts])

    def with_picked(self, digests: Set[str]) -> "Task":
        """Return the task with these digests added to `picked`. A digest that is no example's is dropped."""
        picked = self.picked | digests
        if not picked:
            return self
        return replace(self, picked=frozenset(picked).intersection(map(row_digest, self.texts)))

    def with_places(self, places: Mapping[str, str]) -> "Task":
        """Return the task with its `places` updated by these. The place of a text that is no example is dropped."""
        if not places:
            return self
        known = {**self.places, **places}
        return replace(self, places={key: known[key] for key in map(text_key, self.texts) if key in known})

    def with_confirmed(self, digests: Set[str]) -> "Task":
        """Return the task with these digests added to `confirmed`. A relabelled or removed example's is dropped."""
        if not digests:
            return self
        return replace(self, confirmed=self.confirmed.union(digests).intersection(self.labelled_digests()))

    # The task as a model reads it

    def as_support(self, without_shared: bool = True) -> "Task":
        """Return the support set: the task in the form that a model learns from.

        It has stand-in examples, no markup unless that is needed, and no unlabelled texts that lack content. With
        `without_shared`, its texts also lose the sentences that all classes share.
        """
        task = self.with_stand_ins().as_shown
        shared = self.shared_sentences() if without_shared else SharedSentences(markup=not self.needs_markup)
        # A sample is ordered by its texts' hashes, which markup must not change.
        off_topic = sample_of(map(self.shown, task.off_topic))
        unlabelled = [text for text in map(self.shown, task.unlabelled) if not has_no_content(text, self.non_answers)]
        return replace(
            task,
            texts=list(map(shared.without, task.texts)),
            unlabelled=list(map(shared.without, unlabelled)),
            off_topic=list(map(shared.without, off_topic)),
            shared=shared,
        )

    def with_stand_ins(self) -> "Task":
        """Return the task with a stand-in added last for each described class that has no example: its description."""
        lacking = [label for label, size in self.sizes().items() if not size and label in self.descriptions]
        if not lacking:
            return self
        stand_ins = [(self.descriptions[label],) * len(self.template.fields) for label in lacking]
        origins = [*self.origins, *[Origin()] * len(lacking)]
        return self.with_examples(self.texts + stand_ins, self.labels + lacking, origins=origins)

    def shared_sentences(self) -> SharedSentences:
        """Find the boilerplate that says nothing of a text's class: markup, and sentences that all classes share."""
        task = self.with_stand_ins().as_shown
        found = SharedSentences()
        if self.kind.has_classes:
            # A teacher's examples have no say, so that the LM reads every text the same before and after them.
            own = [index for index, origin in enumerate(task.origins) if not origin.is_taught]
            found = SharedSentences.find([task.texts[at] for at in own], [task.members[at] for at in own])
        return replace(found, markup=not self.needs_markup)

    @cached_property
    def needs_markup(self) -> bool:
        """This is true if the examples show that HTML markup is content, so that the model must read it."""
        if self.kind.has_classes:
            return False
        if self.kind.has_spans:
            return marked_up_examples.spans_need_markup(self.texts, self.spans)
        if self.schema is not None:
            return marked_up_examples.objects_need_markup(self.texts, structured.as_objects(self.labels), self.schema)
        return marked_up_examples.strings_need_markup(self.texts, self.answers)

    def shown(self, text: Fields) -> Fields:
        """Return a text with any HTML replaced by the text that it shows, unless the task needs the markup."""
        return text if self.needs_markup else without_markup(text)

    @cached_property
    def as_shown(self) -> "Task":
        """This version of the task has its examples as they are `shown`, and their spans moved to match."""
        texts = list(map(self.shown, self.texts))
        if texts == self.texts:
            return self
        if not self.kind.has_spans:
            return replace(self, texts=texts)
        moved = map(marked_up_examples.spans_as_shown, self.texts, self.spans)
        labels = [[span._replace(label=self.classes[span.label])._asdict() for span in spans] for spans in moved]
        encoded = self.kind.encode(labels, self.spec, new_classes=None)
        return replace(self, texts=texts, **encoded._asdict())

    @cached_property
    def non_answers(self) -> NonAnswer:
        """No class fits these forms of text without content. They are meant for `has_no_content`."""
        task = self.as_shown
        examples = zip(task.texts, task.members, task.origins, strict=False)
        with_class = [text for text, indices, origin in examples if indices and not origin.is_taught]
        return forms_without_class(with_class)

    # Checking further input against a task

    def read_texts(self, texts: Any, name: str = "texts") -> list[Fields]:
        """Convert a caller's texts to tuples of the template's fields. Errors call the texts by `name`."""
        return inputs.read_texts(inputs.as_list(texts, name), self.template.fields, name, self.kind.has_spans)

    def paired(self, texts: Any, labels: Any) -> tuple[list[Fields], list[Any]]:
        """Return further texts and their labels as plain lists, with their form checked against this task."""
        tree = from_levels(labels, is_stated=True, known=self.spec.levels) if self.spec.levels else None
        if tree:
            labels, _ = tree
        labels = self.kind.further_labels(labels, self.classes)
        texts, labels = inputs.paired_lists(texts, labels)
        return self.read_texts(texts), labels

    def answers_for(self, labels: list[Any]) -> list[str]:
        """Write further labels of a generation task as prompts would show them."""
        return written_answers(labels, self.schema)

    def check_label_names(self) -> None:
        """Refuse `label_names` if none of its keys is a label.

        Only a new set of examples is checked, since later changes may rightly leave none of the named classes.
        """
        names = self.spec.label_names
        used = [label for label, size in self.sizes().items() if size or label in self.descriptions]
        if names and used and not any(label in names for label in used):
            raise ValueError(f"No key of label_names ({list(names)}) is one of the labels ({used}).")

    def warn_of_contradictions(self, unit: str = "index", numbers: Sequence[int | str] = (), start: int = 0) -> None:
        """Warn if copies of a text have different labels, and one of the copies is example `start` or a later one.

        The warning names the examples by `unit` and by their `numbers`, which by default are their indices.
        """
        if not self.classes:
            return
        indices_of = defaultdict(list)
        for index, text in enumerate(self.as_shown.texts):
            indices_of[text].append(index)

        groups = []
        for indices in indices_of.values():
            if indices[-1] >= start and len({self.answers[index] for index in indices}) > 1:
                names = [numbers[index] if numbers else index for index in indices[: inputs.MAX_LISTED]]
                groups.append(" and ".join(map(str, names)))
        if groups:
            warnings.warn(f"The same text has different labels ({unit} {inputs.format_list(groups)}).", stacklevel=3)
