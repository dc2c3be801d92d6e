"""The four kinds of task: classification, multi-label classification, generation and span extraction.

A kind says how its labels are recognised, checked and written in prompts, and how a model answers for it. To add a
kind, subclass `TaskKind`, and list it in `KINDS` and in `spec.Kind`.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from batchicl.task import structured
from batchicl.task.classes import check_length, with_usual_spellings, word_classes
from batchicl.task.indicators import from_indicators
from batchicl.task.inputs import (
    MAX_FIELD_CHARACTERS,
    Label,
    WrongTypeError,
    as_list,
    as_several,
    as_text,
    check_labels,
    is_several,
)
from batchicl.task.prior import Prior
from batchicl.task.span_forms import Span, is_span
from batchicl.task.spans import check_not_word_numbers, checked_spans
from batchicl.task.spec import Kind, TaskSpec
from batchicl.task.spelling import compose
from batchicl.task.structured import Schema
from batchicl.task.template import Fields


class EncodedLabels(NamedTuple):
    """The examples' checked labels, in each form that a model needs. `Task` has these fields, and describes them."""

    labels: list[Any]
    answers: list[str]
    classes: tuple[Label, ...] = ()
    wordings: tuple[str, ...] = ()
    members: Sequence[tuple[int, ...]] = ()
    schema: Schema | None = None
    spans: Sequence[tuple[Span, ...]] = ()


class TaskKind(ABC):
    """A kind of task. Other code asks a kind what it has and does, and never branches on its name."""

    name: ClassVar[Kind]
    """The name is the value of `kind=` that chooses this kind."""
    instruction: ClassVar[str]
    """This instruction opens the prompt, unless the caller gives another."""
    answer_title: ClassVar[str]
    """This title stands before the answer in the default template, as in "Label: {label}"."""
    aggregator: ClassVar[str] = "reader"
    """This aggregator is used when the caller asks for "auto"."""
    method: ClassVar[str] = "predict"
    """The method of `AutoBatchICL`, the command and the server's route that give answers all have this name."""
    pipeline: ClassVar[str] = "text-classification"
    """The Hugging Face Hub knows the kind by this pipeline tag."""

    has_classes: ClassVar[bool] = True
    """If true, answers are chosen from a fixed list of classes."""
    single_label: ClassVar[bool] = False
    """If true, each text has exactly one class."""
    multilabel: ClassVar[bool] = False
    """If true, each text has a set of classes."""
    generates: ClassVar[bool] = False
    """If true, answers are strings or JSON objects that the LM writes."""
    has_spans: ClassVar[bool] = False
    """If true, answers are spans. Texts are then kept just as they are given, since offsets count in them."""

    # These limits bound time and memory. Their values, here and in the subclasses, are rough choices, not tuned.
    max_characters: ClassVar[int] = MAX_FIELD_CHARACTERS
    """A field that is read whole may have this many characters."""
    prompt_cost: ClassVar[int] = 1
    """A prompt takes this many times the usual memory."""
    max_held_out: ClassVar[int] = 500
    """At most this many rows are held out to judge a training run."""

    def __repr__(self) -> str:
        return self.name

    def recognises(self, labels: list[Any], options: TaskSpec) -> bool:
        """Tell whether the form of the labels, or an option, shows that a task is of this kind."""
        return False

    def checked_options(self, options: TaskSpec) -> TaskSpec:
        """Return the options in the form that a task keeps, and refuse those that belong to another kind."""
        if options.schema is not None:
            raise ValueError("schema= is for kind='generation'.")
        return options

    def check_extras(self, given: Sequence[str], prior: Prior | None) -> None:
        """Refuse the optional arguments that this kind has no use for.

        `given` names the arguments in use, among `descriptions`, `off_topic`, `prior` and `unlabelled`.
        """
        return

    def aligned(self, texts: Sequence[Fields], labels: list[Any]) -> list[Any]:
        """Return the labels, checked against their texts if they point into them, as spans do."""
        return labels

    def names_in(self, label: Any) -> list[Any]:
        """List the classes that one example's label names."""
        return as_several(label)

    @abstractmethod
    def encode(self, labels: list[Any], options: TaskSpec, new_classes: Collection[Any] | None) -> EncodedLabels:
        """Check the `aligned` labels, and find their classes and answers. `new_classes` is as in `Task.parse`."""

    def further_labels(self, labels: Any, classes: Sequence[Label]) -> Any:
        """Check the form of labels for a task that has its classes already, as in `add_examples` and `calibrate`."""
        return labels

    def kept_form(self, label: Any) -> Any:
        """Convert a label from a file or a save to the form that a task keeps."""
        return label

    def stratum(self, label: Any) -> Any:
        """Return the group within which a row with this label is drawn and held out. By default, all rows share one."""
        return None


class Classification(TaskKind):
    """In classification, each text has exactly one of the classes."""

    name = "classification"
    instruction = "Classify the text."
    answer_title = "Label"
    single_label = True

    def encode(self, labels: list[Any], options: TaskSpec, new_classes: Collection[Any] | None) -> EncodedLabels:
        labels = with_usual_spellings(labels, options, new_classes)
        check_labels(labels)
        for row, label in enumerate(labels):
            check_length(label, f"labels[{row}]")

        described = options.descriptions or ()
        wording_of = word_classes([*labels, *described], options.label_names or {})
        classes = tuple(wording_of)
        if len(classes) < 2:
            raise ValueError(
                f"Classification needs at least two classes, but every example is labelled {classes[0]!r}."
            )

        index_of = {label: index for index, label in enumerate(classes)}
        return EncodedLabels(
            labels=labels,
            answers=[wording_of[label] for label in labels],
            classes=classes,
            wordings=tuple(wording_of.values()),
            members=[(index_of[label],) for label in labels],
        )

    def further_labels(self, labels: Any, classes: Sequence[Label]) -> list[Any]:
        labels = as_list(labels, "labels")
        if any(map(is_several, labels)):
            raise WrongTypeError("This model gives each text one label, so it takes no lists of labels.")
        return labels

    def stratum(self, label: Any) -> Any:
        return label


class MultiLabel(TaskKind):
    """In multi-label classification, each text has a set of the classes, which may be empty."""

    name = "multi_label"
    instruction = "List the labels that apply to the text."
    answer_title = "Labels"
    multilabel = True

    def recognises(self, labels: list[Any], options: TaskSpec) -> bool:
        return any(map(is_several, labels))

    def check_extras(self, given: Sequence[str], prior: Prior | None) -> None:
        if "off_topic" in given:
            raise ValueError("With several labels, give off-topic texts as examples whose list of labels is empty.")
        if prior not in (None, "examples"):
            raise ValueError("With several labels, each is taken to be as common as in the examples. Leave out prior.")

    def encode(self, labels: list[Any], options: TaskSpec, new_classes: Collection[Any] | None) -> EncodedLabels:
        rows = list(map(as_several, with_usual_spellings(labels, options, new_classes)))
        _check_rows_of_labels(rows, "labels")

        # A class may have no example, and be known only by its name or its description.
        names = options.label_names or {}
        used = [label for row in rows for label in row]
        named = [label for label in names if label is not None]
        described = options.descriptions or ()
        wording_of = word_classes([*used, *named, *described], names)
        if len(wording_of) < 2:
            raise ValueError(f"At least two different labels are needed, but the examples have {list(wording_of)}.")
        # A class that only has a description gets that as its example, so one given example is then enough.
        is_lone_example = len(rows) == 1 and set(described).issubset(rows[0])
        if is_lone_example and new_classes is not None:
            raise ValueError("With several labels a text, at least two examples are needed, and there is only one.")

        classes = tuple(wording_of)
        wordings = tuple(wording_of.values())
        index_of = {label: index for index, label in enumerate(classes)}
        members = [tuple(sorted({index_of[label] for label in row})) for row in rows]
        return EncodedLabels(
            labels=[{classes[index] for index in indices} for indices in members],
            answers=[", ".join(sorted(wordings[index] for index in indices)) or "none" for indices in members],
            classes=classes,
            wordings=wordings,
            members=members,
        )

    def further_labels(self, labels: Any, classes: Sequence[Label]) -> Any:
        """Convert an indicator matrix, which needs a column for each class, to sets. Other labels stay as they are."""
        indicators = from_indicators(labels)
        if not indicators:
            return labels
        rows, columns = indicators
        has_titles = hasattr(labels, "columns")
        if not has_titles and len(columns) != len(classes):
            raise ValueError(
                f"labels has {len(columns)} columns, and the model {len(classes)} labels. Give a column for "
                "each, a DataFrame that names them, or a set of labels for each text."
            )
        label_of = dict(zip(columns, columns if has_titles else classes, strict=True))
        lacking = [label for label in classes if label not in label_of.values()]
        if lacking:
            raise ValueError(f"labels has no column for {lacking[0]!r}. Give one for each of the model's labels.")
        return [set(map(label_of.get, row)) for row in rows]

    def kept_form(self, label: Any) -> set[Any]:
        """Convert a text's labels to a set, which is never taken for a row of an indicator matrix."""
        return set() if label is None else set(as_several(label))


class Generation(TaskKind):
    """In generation, each text has a string or a JSON object as its answer."""

    name = "generation"
    instruction = "Give the answer for the text."
    answer_title = "Answer"
    aggregator = "nearest"
    method = "generate"
    pipeline = "text-generation"
    has_classes = False
    generates = True
    prompt_cost = 4  # Decoding keeps each prompt's keys and values.
    max_held_out = 100

    def recognises(self, labels: list[Any], options: TaskSpec) -> bool:
        """Tell whether the answers are JSON. Strings alone show nothing, since they could be classes."""
        return options.schema is not None or any(map(structured.is_object, labels)) or structured.are_records(labels)

    def checked_options(self, options: TaskSpec) -> TaskSpec:
        if options.schema is None:
            return options
        return replace(options, schema=structured.as_schema(options.schema))

    def check_extras(self, given: Sequence[str], prior: Prior | None) -> None:
        if given:
            raise ValueError(f"{given[0]}= is for classification. Generation makes no use of it.")

    def encode(self, labels: list[Any], options: TaskSpec, new_classes: Collection[Any] | None) -> EncodedLabels:
        are_json = self.recognises(labels, options)
        if not are_json:
            return EncodedLabels(labels, written_answers(labels, None))

        objects = structured.as_objects(labels)
        given_schema = options.schema
        if structured.are_records(labels):
            given_schema = structured.for_records(given_schema)
        schema = structured.resolve_schema(objects, given_schema)
        if new_classes is not None:
            structured.check_enforceable([structured.serialise(answer, schema) for answer in objects], schema)
        labels = list(map(structured.as_answer, objects))
        return EncodedLabels(labels, written_answers(labels, schema), schema=schema)


class Spans(TaskKind):
    """In span extraction, each text has labelled spans that do not overlap. The classes are the spans' labels."""

    name = "spans"
    instruction = ""
    answer_title = "Spans"
    aggregator = "tagger"
    method = "extract"
    pipeline = "token-classification"
    has_classes = False
    has_spans = True
    max_characters = 5_000_000
    prompt_cost = 4

    def recognises(self, labels: list[Any], options: TaskSpec) -> bool:
        # spaCy's training data keeps a text's spans under "entities".
        rows = (label.get("entities", ()) if isinstance(label, Mapping) else label for label in labels)
        items = [item for row in rows if is_several(row) for item in row]
        # Three numbers could be anything, so a triple counts only if its label is a string.
        are_spans = all(is_span(item) and (isinstance(item, Mapping) or isinstance(item[2], str)) for item in items)
        return bool(items) and are_spans and options.schema is None

    def check_extras(self, given: Sequence[str], prior: Prior | None) -> None:
        if given:
            raise ValueError(f"{given[0]}= is for classification. The tagger makes no use of it.")

    def aligned(self, texts: Sequence[Fields], labels: list[Any]) -> list[Any]:
        if texts and len(texts[0]) > 1:
            raise ValueError("Spans are offsets into one text, but these have several fields.")
        strings = [string for (string,) in texts]
        pairs = zip(strings, labels, strict=True)
        spans = [checked_spans(string, label, f"labels[{row}]") for row, (string, label) in enumerate(pairs)]
        check_not_word_numbers(strings, spans)
        return [[span._asdict() for span in row] for row in spans]

    def names_in(self, label: Any) -> list[Any]:
        if not is_several(label):
            return []
        return [span["label"] for span in label if isinstance(span, Mapping) and "label" in span]

    def encode(self, labels: list[Any], options: TaskSpec, new_classes: Collection[Any] | None) -> EncodedLabels:
        names = with_usual_spellings(list(map(self.names_in, labels)), options, new_classes)
        _check_rows_of_labels(names, "The span of labels")
        if not any(names):
            raise ValueError("No example has a span. At least one is needed.")

        wording_of = word_classes([name for row in names for name in row], options.label_names or {})
        index_of = {name: index for index, name in enumerate(wording_of)}
        respelled = [
            [span | {"label": name} for span, name in zip(row, names_of_row, strict=True)]
            for row, names_of_row in zip(labels, names, strict=True)
        ]
        spans = [tuple(Span(span["start"], span["end"], index_of[span["label"]]) for span in row) for row in respelled]
        return EncodedLabels(
            labels=respelled,
            answers=list(map(json.dumps, spans)),
            classes=tuple(wording_of),
            wordings=tuple(wording_of.values()),
            members=[tuple(sorted({span.label for span in row})) for row in spans],
            spans=spans,
        )


KINDS: dict[str, TaskKind] = {kind.name: kind for kind in (Spans(), Generation(), MultiLabel(), Classification())}
"""The kinds are listed by name. Labels of no stated kind are of the first kind here that recognises them."""
LABELLING = tuple(sorted(kind.name for kind in KINDS.values() if kind.has_classes))
"""These are the names of the kinds whose answers are chosen among classes."""


def kind_named(name: str) -> TaskKind:
    """Return the kind with this name, or raise an error that lists the names."""
    if name not in KINDS:
        raise ValueError(f"kind must be {' or '.join(map(repr, sorted(KINDS)))}, not {name!r}.")
    return KINDS[name]


def written_answers(labels: list[Any], schema: Schema | None) -> list[str]:
    """Write the answers of a generation task as prompts show them. With a schema, they are written as JSON."""
    if schema is not None:
        labels = [structured.serialise(answer, schema) for answer in structured.as_objects(labels)]
    check_labels(labels)
    return [compose(as_text(label)).strip() for label in labels]


def _check_rows_of_labels(rows: Sequence[Sequence[Any]], name: str) -> None:
    """Check each label of examples that have several. Errors call the rows by `name`."""
    for number, row in enumerate(rows):
        check_labels(row, f"{name}[{number}]")
        for label in row:
            check_length(label, f"A label in labels[{number}]")
