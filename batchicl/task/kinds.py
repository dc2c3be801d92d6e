"""All that differs between the kinds of task. A new one is listed in `KINDS` and in `spec.Kind`."""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.sparse import issparse

from batchicl.task import structured
from batchicl.task.inputs import (
    MAX_FIELD_CHARACTERS,
    Label,
    WrongTypeError,
    as_list,
    as_several,
    as_text,
    check_labels,
    is_several,
    type_name,
)
from batchicl.task.prior import Prior
from batchicl.task.spans import Span, check_not_word_numbers, checked_spans, is_span
from batchicl.task.spec import Kind, TaskSpec
from batchicl.task.spelling import check_new_labels, compose, flag_of, label_key, plain, shorten, usual_spellings
from batchicl.task.structured import Schema
from batchicl.task.template import Fields


class EncodedLabels(NamedTuple):
    """The examples' labels, checked."""

    labels: list[Any]
    """As a task keeps them."""
    answers: list[str]
    """As prompts show them."""
    classes: tuple[Label, ...] = ()
    wordings: tuple[str, ...] = ()
    members: Sequence[tuple[int, ...]] = ()
    """For each example, the indices of its labels among the classes."""
    schema: Schema | None = None
    spans: Sequence[tuple[Span, ...]] = ()
    """For each example, with the index of a class as each one's label."""


class TaskKind(ABC):
    """Other code asks a kind what it has and does, and never for its name."""

    name: ClassVar[Kind]
    instruction: ClassVar[str]
    answer_title: ClassVar[str]
    """In the default template."""
    aggregator: ClassVar[str] = "reader"
    """What "auto" stands for."""
    method: ClassVar[str] = "predict"
    """The method of `AutoBatchICL`, the command and the server's route that answer."""
    has_classes: ClassVar[bool] = True
    """Whether answers are chosen from a fixed list."""
    has_spans: ClassVar[bool] = False
    """If so, texts are kept just as they are given, since offsets count in them."""
    generates: ClassVar[bool] = False
    pipeline: ClassVar[str] = "text-classification"
    """The Hub's name for it."""
    max_characters: ClassVar[int] = MAX_FIELD_CHARACTERS
    """In a field that is read whole."""
    single_label: ClassVar[bool] = False
    multilabel: ClassVar[bool] = False
    prompt_cost: ClassVar[int] = 1
    """How many times the usual memory a prompt takes."""
    max_held_out: ClassVar[int] = 500
    """The most rows that judge a training run."""

    def __repr__(self) -> str:
        return self.name

    def recognises(self, labels: list[Any], options: TaskSpec) -> bool:
        """Whether the form of the labels shows that they are of this kind."""
        return False

    def checked_options(self, options: TaskSpec) -> TaskSpec:
        if options.schema is not None:
            raise ValueError("schema= is for kind='generation'.")
        return options

    def check_extras(self, given: Sequence[str], prior: Prior | None) -> None:
        """Refuses those of `descriptions`, `off_topic`, `prior` and `unlabelled` that it has no use for."""
        return

    def aligned(self, texts: Sequence[Fields], labels: list[Any]) -> list[Any]:
        """Labels that refer to their texts, checked against those."""
        return labels

    def names_in(self, label: Any) -> list[Any]:
        """The classes that one example's label names."""
        return as_several(label)

    @abstractmethod
    def encode(self, labels: list[Any], options: TaskSpec, new_classes: Collection[Any] | None) -> EncodedLabels:
        """`new_classes` is as in `Task`."""

    def further_labels(self, labels: Any, classes: Sequence[Label]) -> Any:
        """Labels for a task that has its classes already, as `add_examples` and `calibrate` get them."""
        return labels

    def kept_form(self, label: Any) -> Any:
        """A label from a file or a save, as a task keeps it."""
        return label

    def stratum(self, label: Any) -> Any:
        """The group within which rows are drawn and held out."""
        return None


def indicator_matrix(labels: Sequence[Iterable[Any]], classes: Sequence[Any]) -> np.ndarray:
    """[texts, classes] Boolean, from each text's labels. A label that is no class is ignored."""
    column_of = {label: column for column, label in enumerate(classes)}
    matrix = np.zeros((len(labels), len(classes)), bool)
    for row, given in zip(matrix, labels, strict=True):
        row[[column_of[label] for label in given if label in column_of]] = True
    return matrix


MAX_LABEL_CHARACTERS = 1_000


class Classification(TaskKind):
    """Each text has exactly one of the classes."""

    name, instruction, answer_title, single_label = "classification", "Classify the text.", "Label", True

    def encode(self, labels: list[Any], options: TaskSpec, new_classes: Collection[Any] | None) -> EncodedLabels:
        labels = with_usual_spellings(labels, options, new_classes)
        check_labels(labels)
        for row, label in enumerate(labels):
            check_length(label, f"labels[{row}]")
        wording_of = word_classes([*labels, *(options.descriptions or ())], options.label_names or {})
        classes = tuple(wording_of)
        if len(classes) < 2:
            raise ValueError(
                f"Classification needs at least two classes, but every example is labelled {classes[0]!r}."
            )
        index_of = {label: index for index, label in enumerate(classes)}
        answers = [wording_of[label] for label in labels]
        members = [(index_of[label],) for label in labels]
        return EncodedLabels(labels, answers, classes, tuple(wording_of.values()), members)

    def further_labels(self, labels: Any, classes: Sequence[Label]) -> list[Any]:
        if any(map(is_several, labels := as_list(labels, "labels"))):
            raise WrongTypeError("This model gives each text one label, so it takes no lists of labels.")
        return labels

    def stratum(self, label: Any) -> Any:
        return label


def with_usual_spellings(labels: list[Any], options: TaskSpec, new_classes: Collection[Any] | None) -> list[Any]:
    """Merges the spellings of each label, and refuses a key of `descriptions` that only nearly spells one."""
    if new_classes is None:
        return labels
    names = options.label_names or {}
    labels = respell(labels, meant := [*new_classes, *names], names)
    classes = [each for label in labels for each in as_several(label) if isinstance(each, str)]
    check_new_labels(options.descriptions or {}, dict.fromkeys(classes), meant, "The key of descriptions")
    return labels


def respell(labels: list[Any], meant: Collection[Any], named: Collection[Any] = ()) -> list[Any]:
    """With one spelling for each label, as in a file: a `named` one, or else the commonest. Those `meant` stay."""
    free = [each for label in labels for each in as_several(label) if type(each) in (str, np.str_)]
    name_of = {label_key(name): name for name in sorted(name for name in named if type(name) is str)}
    usual = usual_spellings((each for each in free if each not in meant), "labels")
    usual = {label: name_of.get(label_key(label), spelling) for label, spelling in usual.items()}

    def spelled(label: Any) -> Any:
        return usual.get(label, label) if isinstance(label, str) else label

    return [list(map(spelled, label)) if is_several(label) else spelled(label) for label in labels]


def word_classes(labels: Sequence[Any], names: Mapping[Any, str]) -> dict[Label, str]:
    """The sorted classes, in their usual spelling, except those that only their spelling tells apart."""
    for label, wording in names.items():
        check_length(wording, f"The wording of {label!r:.30}")
    if len(types := sorted({str(type_name(label)) for label in labels})) > 1:
        raise WrongTypeError(f"The labels mix {' and '.join(types)}. Use one type.")
    classes = sorted(set(labels))
    given = [names.get(label, default_wording(label)).strip() for label in classes]
    usual = [compose(wording).replace("\N{NO-BREAK SPACE}", " ") for wording in given]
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


class MultiLabel(TaskKind):
    """Each text has a set of the classes, which may be empty."""

    name, instruction = "multi_label", "List the labels that apply to the text."
    answer_title, multilabel = "Labels", True

    def recognises(self, labels: list[Any], options: TaskSpec) -> bool:
        return any(map(is_several, labels))

    def check_extras(self, given: Sequence[str], prior: Prior | None) -> None:
        if "off_topic" in given:
            raise ValueError("With several labels, give off-topic texts as examples whose list of labels is empty.")
        if prior not in (None, "examples"):
            raise ValueError("With several labels, each is taken to be as common as in the examples. Leave out prior.")

    def encode(self, labels: list[Any], options: TaskSpec, new_classes: Collection[Any] | None) -> EncodedLabels:
        labels = list(map(as_several, with_usual_spellings(labels, options, new_classes)))
        names = options.label_names or {}
        for row, given in enumerate(labels):
            check_labels(given, f"labels[{row}]")
            for label in given:
                check_length(label, f"A label in labels[{row}]")
        named = [label for label in names if label is not None]
        wording_of = word_classes(
            [*(label for given in labels for label in given), *named, *(options.descriptions or ())], names
        )
        if len(wording_of) < 2:
            raise ValueError(f"At least two different labels are needed, but the examples have {list(wording_of)}.")
        # A class that only has a description gets that as its example.
        has_stand_ins = len(labels) == 1 and not set(options.descriptions or ()).issubset(labels[0])
        if len(labels) == 1 and not has_stand_ins and new_classes is not None:
            raise ValueError("With several labels a text, at least two examples are needed, and there is only one.")
        classes = tuple(wording_of)
        wordings = tuple(wording_of.values())
        index_of = {label: index for index, label in enumerate(classes)}
        members = [tuple(sorted({index_of[label] for label in given})) for given in labels]
        answers = [", ".join(sorted(wordings[index] for index in indices)) or "none" for indices in members]
        sets = [{classes[index] for index in indices} for indices in members]
        return EncodedLabels(sets, answers, classes, wordings, members)

    def further_labels(self, labels: Any, classes: Sequence[Label]) -> Any:
        """An indicator matrix must have a column for each class."""
        if not (matrix := from_indicators(labels)):
            return labels
        (rows, columns) = matrix
        is_named = hasattr(labels, "columns")
        if not is_named and len(columns) != len(classes):
            raise ValueError(
                f"labels has {len(columns)} columns, and the model {len(classes)} labels. Give a column for "
                "each, a DataFrame that names them, or a set of labels for each text."
            )
        label_of = dict(zip(columns, columns if is_named else classes, strict=True))
        if lacking := [label for label in classes if label not in label_of.values()]:
            raise ValueError(f"labels has no column for {lacking[0]!r}. Give one for each of the model's labels.")
        return [set(map(label_of.get, row)) for row in rows]

    def kept_form(self, label: Any) -> set[Any]:
        """A set, which is never taken for a row of an indicator matrix."""
        return set() if label is None else set(as_several(label))


def from_indicators(labels: Any) -> tuple[list[list[Any]], list[Any]] | None:
    """If this is a table with a column for each of several labels: each row's labels, and the columns' own."""
    table = labels.toarray() if issparse(labels) else labels
    if not isinstance(table, list | tuple) and getattr(table, "ndim", 0) != 2:
        return None
    rows = as_list(table, "labels")
    widths = {len(row) if is_several(row) and not isinstance(row, Set) else 0 for row in rows}
    if len(widths) != 1 or min(widths) < 2:
        return None
    flags = [list(map(flag_of, row)) for row in rows]
    if not (
        hasattr(table, "columns") or (hasattr(table, "ndim") and not isinstance(rows[0][0], str)) or _are_flags(rows)
    ):
        return None
    columns = list(getattr(labels, "columns", range(min(widths))))
    for number, row in enumerate(flags):
        if None in row:
            cell = shorten(str(rows[number][row.index(None)]))
            column = columns[row.index(None)]
            raise ValueError(
                f"Row {number} of labels has {cell!r} in the column {column!r}, where a label's own column takes 1 or "
                "0, or yes or no. If the cells are themselves labels, pass a set of them for each text."
            )
    return [[label for label, flag in zip(columns, row, strict=True) if flag] for row in flags], columns


def _are_flags(rows: list[Any]) -> bool:
    """Rows of equal length may also be lists of labels. Those have none twice, and few that could only be flags."""
    flags = [[plain(cell) for cell in row if flag_of(cell) is not None] for row in rows]
    clear = sum(cell not in ("x", "y", "n") for row in flags for cell in row)
    return any(len(set(row)) < len(row) for row in flags) or 4 * clear > 3 * len(rows) * len(rows[0])


class Generation(TaskKind):
    """Each text has a string or a JSON object as its answer."""

    name, instruction, answer_title = "generation", "Give the answer for the text.", "Answer"
    aggregator, method, has_classes, max_held_out = "nearest", "generate", False, 100
    generates, pipeline = True, "text-generation"
    prompt_cost = 4  # decoding keeps each prompt's keys and values

    def recognises(self, labels: list[Any], options: TaskSpec) -> bool:
        return options.schema is not None or any(map(structured.is_object, labels)) or structured.are_records(labels)

    def checked_options(self, options: TaskSpec) -> TaskSpec:
        return options if options.schema is None else replace(options, schema=structured.as_schema(options.schema))

    def check_extras(self, given: Sequence[str], prior: Prior | None) -> None:
        if given:
            raise ValueError(f"{given[0]}= is for classification. Generation makes no use of it.")

    def encode(self, labels: list[Any], options: TaskSpec, new_classes: Collection[Any] | None) -> EncodedLabels:
        if not self.recognises(labels, options):
            return EncodedLabels(labels, written_answers(labels, None))
        objects = structured.as_objects(labels)
        is_list = structured.are_records(labels)
        schema = structured.resolve_schema(
            objects, structured.for_records(options.schema) if is_list else options.schema
        )
        labels = list(map(structured.as_answer, objects))
        if new_classes is not None:
            structured.check_enforceable([structured.serialise(label, schema) for label in objects], schema)
        return EncodedLabels(labels, written_answers(labels, schema), schema=schema)


def written_answers(labels: list[Any], schema: structured.Schema | None) -> list[str]:
    """As prompts show them."""
    if schema is not None:
        labels = [structured.serialise(value, schema) for value in structured.as_objects(labels)]
    check_labels(labels)
    return [compose(as_text(label)).strip() for label in labels]


class Spans(TaskKind):
    """The classes are the spans' labels. Spans do not overlap."""

    name, instruction, answer_title = "spans", "", "Spans"
    aggregator, method, has_classes, has_spans = "tagger", "extract", False, True
    pipeline, max_characters, prompt_cost = "token-classification", 5_000_000, 4

    def recognises(self, labels: list[Any], options: TaskSpec) -> bool:
        rows = (label.get("entities", ()) if isinstance(label, Mapping) else label for label in labels)
        items = [item for row in rows if is_several(row) for item in row]
        is_spans = all(is_span(item) and (isinstance(item, Mapping) or isinstance(item[2], str)) for item in items)
        return bool(items) and is_spans and options.schema is None

    def check_extras(self, given: Sequence[str], prior: Prior | None) -> None:
        if given:
            raise ValueError(f"{given[0]}= is for classification. The tagger makes no use of it.")

    def aligned(self, texts: Sequence[Fields], labels: list[Any]) -> list[Any]:
        if texts and len(texts[0]) > 1:
            raise ValueError("Spans are offsets into one text, but these have several fields.")
        spans = [
            checked_spans(text, label, f"labels[{row}]")
            for row, ((text,), label) in enumerate(zip(texts, labels, strict=True))
        ]
        check_not_word_numbers([text for (text,) in texts], spans)
        return [[span._asdict() for span in row] for row in spans]

    def names_in(self, label: Any) -> list[Any]:
        return (
            [span["label"] for span in label if isinstance(span, Mapping) and "label" in span]
            if is_several(label)
            else []
        )

    def encode(self, labels: list[Any], options: TaskSpec, new_classes: Collection[Any] | None) -> EncodedLabels:
        names = with_usual_spellings(list(map(self.names_in, labels)), options, new_classes)
        for row, given in enumerate(names):
            check_labels(given, f"The span of labels[{row}]")
            for name in given:
                check_length(name, f"A label in labels[{row}]")
        if not any(names):
            raise ValueError("No example has a span. At least one is needed.")
        wording_of = word_classes([name for given in names for name in given], options.label_names or {})
        index_of = {name: index for index, name in enumerate(wording_of)}
        labels = [
            [span | {"label": name} for span, name in zip(*pair, strict=True)]
            for pair in zip(labels, names, strict=True)
        ]
        spans = [tuple(Span(span["start"], span["end"], index_of[span["label"]]) for span in row) for row in labels]
        members = [tuple(sorted({span.label for span in row})) for row in spans]
        answers = list(map(json.dumps, spans))
        return EncodedLabels(labels, answers, tuple(wording_of), tuple(wording_of.values()), members, spans=spans)


# Labels of no stated kind are of the first that recognises them.
KINDS: dict[str, TaskKind] = {kind.name: kind for kind in (Spans(), Generation(), MultiLabel(), Classification())}
LABELLING = tuple(sorted(kind.name for kind in KINDS.values() if kind.has_classes))


def kind_named(name: str) -> TaskKind:
    if name not in KINDS:
        raise ValueError(f"kind must be {' or '.join(map(repr, sorted(KINDS)))}, not {name!r}.")
    return KINDS[name]
