"""The task and the table that a command's flags describe, and the model that they give."""

import warnings
from argparse import Namespace
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from batchicl.aggregators.base import check_has_scope, resolve
from batchicl.aggregators.reader.aggregator import check_size
from batchicl.cli.example_files import as_saved, blaming, keyed, sample_from, task_from_file, wording_of
from batchicl.cli.flags import model_options, prior_of
from batchicl.cli.output import OutputOptions
from batchicl.data import columns
from batchicl.data.answered import answered_rows
from batchicl.data.exports import NONE_FITS, RANDOM, STATUS, is_labels_file
from batchicl.data.labelled import as_known, labelled_rows, texts_of
from batchicl.data.reading import read_labelled, read_table
from batchicl.data.spans import span_rows
from batchicl.data.table import Table, is_blank
from batchicl.learner import Learner
from batchicl.lm_predictor import LMPredictor
from batchicl.options import LoadOptions
from batchicl.prediction.calibration import HOW_TO_CALIBRATE, CalibrationSet
from batchicl.saved.source import Source
from batchicl.task.inputs import listed
from batchicl.task.kinds import KINDS
from batchicl.task.spelling import check_new_labels, flag_of, shortened
from batchicl.task.structured import as_answer, as_objects, typed_fields
from batchicl.task.task import Task


@dataclass(frozen=True)
class Inputs:
    source: Source
    task: Task
    table: Table | None
    """The rows to answer, for a command that has some."""
    columns: list[int]
    """Of the table, for each of the template's fields."""
    calibration: CalibrationSet | None
    """Of the flag. A saved model's own is not in here."""

    @property
    def summary(self) -> str:
        """So that a wrong guess at the columns is seen at once."""
        classes, titles = self.task.classes, [self.table.columns[at] for at in self.columns if self.table]
        reading = f" Reading {titles}." * bool(titles)
        learned = f"{len(classes)} {'labels' if self.task.kind.multilabel else 'classes'} ({listed(classes, 6)})"
        if not classes:
            sample = shortened(self.task.answers[0])
            form = f", as JSON with the fields {listed(typed_fields(self.task.schema), 12)}" if self.task.schema else ""
            if copied := self.task.copied_fields:
                form += f", of which {listed([field.name for field in copied.fields], 12)} are copied from the text"
            return f"Learned from {len(self.task)} examples, with answers such as {sample!r}{form}.{reading}"
        others = " and some unlabelled texts" * bool(self.task.unlabelled)
        if self.task.kind.has_spans:
            spans = sum(map(len, self.task.spans))
            return f"Learned {learned} from {spans:,} spans in {len(self.task)} examples.{reading}"
        return f"Learned {learned} from {len(self.task)} examples{others}.{reading}"

    @classmethod
    def read(cls, flags: Namespace) -> "Inputs":
        source = Source.find(flags.model, LoadOptions(**model_options(flags)))
        if flags.calibration and flags.no_promise:
            raise ValueError("Pass --calibration or --no-promise, not both.")
        if flags.precision is not None and not flags.calibration:
            raise ValueError("--precision needs labelled rows of real traffic, as --calibration FILE.")
        name = source.saved_task.kind if source.saved_task else ""
        methods = {kind.method for kind in KINDS.values()}
        method = (
            flags.command
            if flags.command in methods
            else KINDS[flags.kind or name].method
            if flags.kind or name in KINDS
            else None
        )
        if name in KINDS and KINDS[name].method != method:
            remedy = "or give it another task with --no-saved-wording and --examples"
            raise ValueError(f"{flags.model} is saved for {name}. Use batchicl {KINDS[name].method}, {remedy}.")
        saved = source.task() if flags.add or not flags.examples else None
        if flags.add and not (saved and flags.examples):
            raise ValueError("--add needs --examples, and a --model that was saved with its own.")
        task, titles = (
            task_from_file(flags, source.saved_task, method)
            if flags.examples and not flags.add
            else _without_file(flags, source, saved)
        )
        task = _with_added(flags, task) if flags.add else task
        if method not in (None, task.kind.method):
            raise ValueError(f"{flags.model} is saved for {task.kind}. Use batchicl {task.kind.method}.")
        table, found = None, list[int]()
        if flags.input:
            table, found = unlabelled_table(flags.input, flags, titles)
            for row in table.rows():  # a bad cell shows now, not in the night
                texts_of(row, found, table)
        traffic: dict[str, Any] = {"prior": keyed(prior_of(flags), task.classes)} if flags.prior else {}
        for key in ("unlabelled", "off_topic"):
            if name := getattr(flags, key):
                other = (table, found) if table and name == flags.input else unlabelled_table(name, flags, titles)
                traffic[key] = sample_from(*other)
                if not traffic[key]:
                    raise ValueError(f"{name} has no texts. Leave out --{key.replace('_', '-')}, or name another file.")
        if traffic:
            task = task.changed(**traffic)
        calibration = _calibration(flags, task, titles, source.training().rows) if flags.calibration else None
        if source.calibration() and not (calibration or flags.no_promise):
            _check_same_question(task, saved or source.task(), flags.model)
        return cls(source, task, table, found, calibration)

    def check(self, flags: Namespace, options: OutputOptions) -> None:
        """Before the LM is loaded."""
        saved = self.source.aggregator() if flags.aggregator == "auto" else None
        options.check(
            self.task, partial(check_has_scope, resolve(saved or flags.aggregator, self.task.kind, self.task.extras))
        )

    def load(self, flags: Namespace, **options: Any) -> "Loaded":
        source = replace(self.source, options=replace(self.source.options, **options))
        learner = Learner.load(source, flags.aggregator)
        task = source.on_lm(self.task, learner.engine.backbone, flags.aggregator)
        calibration = self.calibration or (None if flags.no_promise else learner.calibration_for(task))
        if calibration and not calibration.threshold:
            calibration.usable(task, learner.training.rows)  # which refuses before the examples are read
        return Loaded(learner, task, calibration, is_saved=flags.add or not flags.examples)


class Loaded(NamedTuple):
    """An LM with its task, which is not fitted yet."""

    learner: Learner
    task: Task
    calibration: CalibrationSet | None
    is_saved: bool

    def fit(self) -> LMPredictor:
        learner = self.learner
        return learner.calibrated(
            learner.fit_saved(self.task) if self.is_saved else learner.fit(self.task), self.calibration
        )


def _with_added(flags: Namespace, task: Task) -> Task:
    fields = list(task.template.fields)
    table = read_labelled(
        flags.examples, columns.likely_header(flags.text_column or fields, flags.label_column), flags.encoding
    )
    if task.kind.has_spans:
        texts, labels, numbers = span_rows(table, flags.text_column, flags.label_column)[1]
    else:
        _, found, label = columns.example_columns(
            table, fields, flags.text_column, flags.label_column, task.kind.generates
        )
        if task.kind.generates:
            texts, labels, numbers = answered_rows(table, found, label, task.schema)
            labels = list(map(as_answer, as_objects(labels))) if task.schema else labels
        else:
            texts, labels, numbers = labelled_rows(
                table, found, label, separator=flags.label_separator, lists=task.kind.multilabel
            )
            labels = as_saved(labels, list(task.classes))
    with blaming(table.name, table.unit, numbers):
        return task.corrected(texts, labels, flags.new_class)


def _check_same_question(task: Task, saved: Task | None, name: str) -> None:
    """Under another instruction or other classes, the labels of the saved calibration rows may mean nothing."""
    if saved is None or not task.is_like(saved):
        raise ValueError(
            f"{name} promises a precision for other classes or another wording, so that promise cannot be kept. "
            f"{HOW_TO_CALIBRATE} To answer every row with no promise, pass --no-promise."
        )


def _calibration(flags: Namespace, task: Task, titles: list[str], trained: frozenset[str]) -> CalibrationSet:
    """Its columns are named as the examples' are, or else as the input's."""
    table = read_labelled(flags.calibration, columns.likely_header(titles, flags.label_column), flags.encoding)
    named = next(
        (names for names in (titles, flags.input_text_column) if names and columns.has_columns(table, names)), None
    )
    _, found, label = columns.example_columns(table, task.template.fields, named, flags.label_column)
    texts, labels, numbers = labelled_rows(table, found, label, True, True, flags.label_separator, task.kind.multilabel)
    given = as_known([table.columns[at].strip() for at in label], task.classes)
    if len(label) > 1 and set(given) < set(task.classes):
        lacking = next(name for name in task.classes if name not in given)
        raise ValueError(f"{table.name} has no column for the label {lacking!r}. Give it one for each label.")
    marks = (record for _, record in table.records() if is_labels_file(table))
    if any(flag_of(record[RANDOM]) is False for record in marks):  # only the rows that were drawn at random are fair
        fair = {
            number
            for number, record in table.records()
            if flag_of(record[RANDOM]) and (record.get(STATUS) == NONE_FITS or not is_blank(record["label"]))
        }
        texts, labels = (
            [value for value, number in zip(part, numbers, strict=True) if number in fair] for part in (texts, labels)
        )
    with blaming(table.name):
        precision = 0.95 if flags.precision is None else flags.precision
        return CalibrationSet.read(task, texts, as_known(labels, task.classes), precision, trained)


def unlabelled_table(name: str, flags: Namespace, titles: list[str]) -> tuple[Table, list[int]]:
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
        given = {
            name: value
            for name, value in vars(wording_of(flags, saved.classes, saved.kind.generates)).items()
            if value is not None
        }
        check_new_labels(given.get("descriptions", ()), saved.classes, flags.new_class, "The key of descriptions")
        task = saved.changed(options=replace(saved.options, **given))
    elif flags.descriptions or (source.saved_task and source.saved_task.descriptions):
        options = wording_of(flags, source.saved_task.classes if source.saved_task else ())
        task = Task([], [], options, source.saved_task, warnings.warn)
    else:
        raise ValueError(f"Name a file of labelled rows with --examples, since {flags.model} holds none.")
    check_size(len(task), len(task.classes) if flags.descriptions else 0)
    return task, list(task.template.fields)
