"""The task and the table that the flags of `batchicl predict` or `generate` describe."""

import re
import warnings
from argparse import Namespace
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from batchicl.aggregators.reader.aggregator import check_size
from batchicl.cli.flags import model_options, prior_of, template_of
from batchicl.data import columns
from batchicl.data.answered import answered_rows, are_objects
from batchicl.data.descriptions import read_descriptions
from batchicl.data.labelled import as_known, labelled_rows, texts_of
from batchicl.data.reading import read_labelled, read_table
from batchicl.data.records import parse_json
from batchicl.data.spans import has_spans, span_rows
from batchicl.data.table import Table
from batchicl.format.schema import TaskRecord
from batchicl.options import LoadOptions
from batchicl.prediction.calibration import HOW_TO_CALIBRATE, CalibrationSet
from batchicl.saved.source import Source
from batchicl.task.inputs import as_several, listed
from batchicl.task.kinds import KINDS
from batchicl.task.kinds.classification import default_wording
from batchicl.task.options import TaskOptions
from batchicl.task.spelling import check_new_labels, composed, shortened
from batchicl.task.structured import as_answer, as_objects, as_schema, settled, typed_fields
from batchicl.task.task import Task
from batchicl.task.template import Fields, Template, as_given
from batchicl.task.unlabelled import sample_of


@dataclass(frozen=True)
class Inputs:
    source: Source
    task: Task
    table: Table
    columns: list[int]
    """Of the table, for each of the template's fields."""
    calibration: CalibrationSet | None
    """Of the flag. A saved model's own is not in here."""

    @property
    def summary(self) -> str:
        """So that a wrong guess at the columns is seen at once."""
        classes, titles = self.task.classes, [self.table.columns[at] for at in self.columns]
        learned = f"{len(classes)} {'labels' if self.task.kind.multilabel else 'classes'} ({listed(classes, 6)})"
        if not classes:
            sample = shortened(self.task.answers[0])
            form = f", as JSON with the fields {listed(typed_fields(self.task.schema), 12)}" if self.task.schema else ""
            if copied := self.task.copied_fields:
                form += f", of which {listed([field.name for field in copied.fields], 12)} are copied from the text"
            return f"Learned from {len(self.task)} examples, with answers such as {sample!r}. Answering {titles}{form}."
        others = " and some unlabelled texts" * bool(self.task.unlabelled)
        if self.task.kind.has_spans:
            spans = sum(map(len, self.task.spans))
            return f"Learned {learned} from {spans:,} spans in {len(self.task)} examples. Reading {titles}."
        return f"Learned {learned} from {len(self.task)} examples{others}. Classifying {titles}."

    @classmethod
    def read(cls, flags: Namespace) -> "Inputs":
        source = Source.find(flags.model, LoadOptions(**model_options(flags)))
        if flags.calibration and flags.no_promise:
            raise ValueError("Pass --calibration or --no-promise, not both.")
        if flags.precision is not None and not flags.calibration:
            raise ValueError("--precision needs labelled rows of real traffic, as --calibration FILE.")
        name = source.saved_task.kind if source.saved_task else ""
        if name in KINDS and KINDS[name].method != flags.command:
            remedy = "or give it another task with --no-saved-wording and --examples"
            raise ValueError(f"{flags.model} is saved for {name}. Use batchicl {KINDS[name].method}, {remedy}.")
        saved = None if flags.examples else source.task()
        task, titles = _from_file(flags, source.saved_task) if flags.examples else _without_file(flags, source, saved)
        if task.kind.method != flags.command:
            raise ValueError(f"{flags.model} is saved for {task.kind}. Use batchicl {task.kind.method}.")
        table, found = _unlabelled_table(flags.input, flags, titles)
        for row in table.rows():  # a bad cell shows now, not in the night
            texts_of(row, found, table)
        traffic: dict[str, Any] = {"prior": _keyed(prior_of(flags), task.classes)} if flags.prior else {}
        for key in ("unlabelled", "off_topic"):
            if name := getattr(flags, key):
                other = (table, found) if name == flags.input else _unlabelled_table(name, flags, titles)
                traffic[key] = _sample(*other)
                if not traffic[key]:
                    raise ValueError(f"{name} has no texts. Leave out --{key.replace('_', '-')}, or name another file.")
        if traffic:
            task = task.changed(**traffic)
        calibration = _calibration(flags, task, titles, source.training().rows) if flags.calibration else None
        if source.calibration() and not (calibration or flags.no_promise):
            _check_same_question(task, saved or source.task(), flags.model)
        return cls(source, task, table, found, calibration)


def _check_same_question(task: Task, saved: Task | None, name: str) -> None:
    """Under another instruction or other classes, the labels of the saved calibration rows may mean nothing."""
    if saved is None or not task.is_like(saved):
        raise ValueError(
            f"{name} promises a precision for other classes or another wording, so that promise cannot be kept. "
            f"{HOW_TO_CALIBRATE} To answer every row with no promise, pass --no-promise."
        )


def _sample(table: Table, found: list[int], without: Collection[int] = ()) -> list[Fields]:
    rows = (row for row in table.rows() if row.number not in without)
    return sample_of(tuple(map(composed, texts_of(row, found, table))) for row in rows)


def _calibration(flags: Namespace, task: Task, titles: list[str], trained: frozenset[str]) -> CalibrationSet:
    """Its columns are named as the examples' are, or else as the input's."""
    table = read_labelled(flags.calibration, columns.likely_header(titles, flags.label_column), flags.encoding)
    named = next(
        (names for names in (titles, flags.input_text_column) if names and columns.has_columns(table, names)), None
    )
    _, found, label = columns.example_columns(table, task.template.fields, named, flags.label_column)
    texts, labels, _ = labelled_rows(table, found, label, True, True, flags.label_separator, task.kind.multilabel)
    given = as_known([table.columns[at].strip() for at in label], task.classes)
    if len(label) > 1 and set(given) < set(task.classes):
        lacking = next(name for name in task.classes if name not in given)
        raise ValueError(f"{table.name} has no column for the label {lacking!r}. Give it one for each label.")
    with _blaming(table.name):
        precision = 0.95 if flags.precision is None else flags.precision
        return CalibrationSet.read(task, texts, as_known(labels, task.classes), precision, trained)


def _unlabelled_table(name: str, flags: Namespace, titles: list[str]) -> tuple[Table, list[int]]:
    """With its columns that match the examples' text columns."""
    named = flags.input_text_column or (None if flags.examples else flags.text_column)
    if named and len(named) != len(titles):
        raise ValueError(f"Give one --input-text-column for each of {titles}.")
    wanted = named or [*titles, columns.TEXT_NAMES[0]]
    table = read_table(name, wanted, flags.encoding, ("test", "validation", "train"))
    if not named and (len(titles) > 1 or columns.has_columns(table, titles)):
        named = titles
    return table, columns.text_columns(table, named, flag="--input-text-column")


def _without_file(flags: Namespace, source: Source, saved: Task | None) -> tuple[Task, list[str]]:
    """From the saved examples, or from descriptions alone."""
    if saved is not None:
        given = {name: value for name, value in vars(_wording(flags, saved.classes)).items() if value is not None}
        check_new_labels(given.get("descriptions", ()), saved.classes, flags.new_class, "The key of descriptions")
        task = saved.changed(options=replace(saved.options, **given))
    elif flags.descriptions or (source.saved_task and source.saved_task.descriptions):
        options = _wording(flags, source.saved_task.classes if source.saved_task else ())
        task = Task([], [], options, source.saved_task, warnings.warn)
    else:
        raise ValueError(f"Name a file of labelled rows with --examples, since {flags.model} holds none.")
    check_size(len(task), len(task.classes) if flags.descriptions else 0)
    return task, list(task.template.fields)


def _from_file(flags: Namespace, saved: TaskRecord | None) -> tuple[Task, list[str]]:
    """The task, and the titles of its text columns."""
    template = template_of(flags) or (saved.template if saved else None)
    fields, named = list(Template(template).fields) if template else [], flags.text_column
    table = read_labelled(flags.examples, columns.likely_header(named or fields, flags.label_column), flags.encoding)
    if flags.command == "extract":
        found, (texts, labels, numbers) = span_rows(table, named, flags.label_column)
        with _blaming(table.name, table.unit, numbers):
            check_size(len(texts), 0)
            return Task(texts, labels, TaskOptions("spans"), saved), [table.columns[at] for at in found]
    if flags.command == "predict" and has_spans(table):
        raise ValueError(f"The labels of {table.name} are spans. Use batchicl extract.")
    has_fields = len(named) == len(fields) if named else len(fields) == 1 or columns.has_columns(table, fields)
    if not (flags.template or has_fields):  # so this is not the saved task
        fields, saved = [], None
    fields, found, label = columns.example_columns(
        table, fields, named, flags.label_column, flags.command == "generate"
    )
    if flags.command == "generate":
        options = _wording(flags, ())
        texts, labels, numbers = answered_rows(table, found, label, options.schema or (saved and saved.json_schema))
        with _blaming(table.name, table.unit, numbers):
            check_size(len(texts), 0)
            labels = list(map(as_answer, as_objects(labels))) if are_objects(labels) else labels
            task = Task([as_given(fields, text) for text in texts], labels, options, saved, warnings.warn)
        return task, [table.columns[at] for at in found]
    texts, labels, numbers = labelled_rows(table, found, label, separator=flags.label_separator)
    if saved and saved.classes:
        labels = _as_saved(labels, saved.classes)
    titles = [table.columns[at].strip() for at in label]
    used = list(dict.fromkeys(each for row in labels for each in as_several(row)))
    are_flags = len(label) > 1 and set(used) <= set(titles)
    classes = titles if are_flags else used
    options = _wording(flags, classes)
    if are_flags:  # a column of nothing but 0s is a label too
        options = replace(options, label_names={title: default_wording(title) for title in titles})
    with _blaming(f"{table.name}, with {listed(list(map(repr, titles)), 3)} as the label", table.unit, numbers):
        check_size(len(texts), len({*classes, *(options.descriptions or ())}))
        task = Task(
            [as_given(fields, text) for text in texts],
            labels,
            options,
            saved,
            warnings.warn,
            new_classes=flags.new_class,
            unlabelled=_sample(table, found, set(numbers)),
        )
    task.warn_of_contradictions(f"{table.name}, {table.unit}", numbers)
    return task, [table.columns[at] for at in found]


def _as_saved(labels: list[Any], classes: list[Any]) -> list[Any]:
    """In the type and spelling of a saved model's labels."""
    given = list({each for row in labels for each in as_several(row)})
    saved_as = dict(zip(given, as_known(given, classes), strict=True))
    if any(label in classes for label in saved_as.values()):
        with suppress(ValueError):
            saved_as = {label: _typed(known, classes) for label, known in saved_as.items()}
            if len(set(map(type, saved_as.values()))) == 1:
                return [
                    set(map(saved_as.get, label)) if isinstance(label, set) else saved_as[label] for label in labels
                ]
    return labels


def _typed(label: Any, classes: Sequence[Any]) -> Any:
    """A new label, in the type of the others."""
    if not classes or label in classes:
        return label
    return (str if isinstance(classes[0], bool) else type(classes[0]))(str(label))


def _keyed(values: Any, classes: Sequence[Any]) -> Any:
    """A dict's keys, which were typed as text, as labels."""
    if not isinstance(values, dict):
        return values
    try:
        return {
            _typed(label, classes): values[key] for key, label in zip(values, as_known([*values], classes), strict=True)
        }
    except ValueError as error:
        raise ValueError(f"The labels {listed([*values])} are not of the kind of {listed(classes)}.") from error


def _wording(flags: Namespace, classes: Sequence[Any]) -> TaskOptions:
    if flags.command == "generate":
        schema = flags.schema and parse_json(flags.schema.read_bytes(), flags.schema)
        if schema is not None:
            with _blaming(str(flags.schema)):
                settled([], as_schema(schema))
        return TaskOptions("generation", flags.instruction, template_of(flags), schema=schema)
    descriptions = flags.descriptions and _keyed(read_descriptions(flags.descriptions, flags.encoding), classes)
    return TaskOptions(None, flags.instruction, template_of(flags), None, flags.list_labels, descriptions)


@contextmanager
def _blaming(place: str, unit: str = "", numbers: Sequence[int] = ()) -> Iterator[None]:
    """`numbers` are the examples' places in the file."""
    try:
        yield
    except ValueError as error:
        message = (
            re.sub(r"labels\[(\d+)\]", lambda at: f"the label in {unit} {numbers[int(at[1])]}", str(error))
            if numbers
            else error
        )
        raise ValueError(f"In {place}: {message}") from error
