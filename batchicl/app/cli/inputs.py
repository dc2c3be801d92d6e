"""The files that a command's flags name, and the model that they give. torch is imported only for one with an LM."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from batchicl.app.answering.columns import OutputOptions
from batchicl.app.cli.flags import load_options, model_options, prior_of, template_of
from batchicl.app.serving.corrections import CorrectionsFile, is_corrections_file
from batchicl.app.teaching.student import Student
from batchicl.data import columns
from batchicl.data.documents import join_tables
from batchicl.data.examples import (
    ColumnChoice,
    find_input,
    naming_rows,
    read_calibration,
    read_corrections,
    read_descriptions,
    read_examples,
    texts_in,
    with_typed_keys,
    with_typed_labels,
)
from batchicl.data.labelled import texts_of
from batchicl.data.reading import read_labelled, read_table
from batchicl.data.records import parse_json
from batchicl.data.spans import has_spans
from batchicl.data.table import Table
from batchicl.options import DEFAULT_MODEL, LoadOptions
from batchicl.prediction.calibration import HOW_TO_CALIBRATE, CalibrationSet
from batchicl.prediction.model import Model
from batchicl.saved.folder import SavedFolder, locate
from batchicl.task.inputs import as_text, check_size, format_list
from batchicl.task.kinds import KINDS
from batchicl.task.spec import TaskSpec
from batchicl.task.spelling import check_new_labels, compose, shorten
from batchicl.task.structured import as_schema, resolve_schema, typed_fields
from batchicl.task.task import Task
from batchicl.task.template import Fields, Template
from batchicl.task.unlabelled import sample_of, sample_unlabelled

_FOR_AN_LM = (
    *("examples", "instruction", "template", "descriptions", "list_labels", "label_order", "off_topic", "encoder"),
    *("explain", "uncertainty", "agreement"),
)


@dataclass(frozen=True)
class InputFiles:
    """All are read and checked before a model is loaded."""

    flags: Namespace
    saved: SavedFolder | None
    task: Task
    """With any unlabelled texts, off-topic texts and prior."""
    table: Table | None
    """The rows to answer, for a command that has some."""
    columns: list[int]
    """Of the table, for each of the template's fields."""
    calibration: CalibrationSet | None
    """Of the flag. A saved model's own is not in here."""

    @classmethod
    def read(
        cls, flags: Namespace, method: str | None = None, takes_student: bool = False, learns_from_file: bool = False
    ) -> "InputFiles":
        """`method` is that of the kinds of task that the command serves. None is any.

        Only a command that makes a model `learns_from_file`, so that no row's answer depends on the rows beside it.
        """
        if flags.calibration and flags.no_promise:
            raise ValueError("Pass --calibration or --no-promise, not both.")
        if flags.precision is not None and not flags.calibration:
            raise ValueError("--precision needs labelled rows of real traffic, as --calibration FILE.")
        saved = find_saved(flags)
        if saved and saved.is_student:
            _check_student_flags(flags, takes_student)
        task = _read_task(flags, saved, method)
        table, found = read_input(flags, task) if flags.input else (None, [])
        if learns_from_file and not flags.unlabelled:
            task = _with_texts_of_file(task, flags, table, found)
        task = _with_domain(task, flags, saved, table, found)
        calibration = _read_calibration(flags, task, saved) if flags.calibration else None
        inputs = cls(flags, saved, task, table, found, calibration)
        if inputs.saved_calibration and saved and saved.task is not None and not task.is_like(saved.task):
            # Under another instruction or other classes, the labels of the saved rows may mean nothing.
            raise ValueError(
                f"{flags.model} promises a precision for other classes or another wording, so that promise cannot be "
                f"kept. {HOW_TO_CALIBRATE} To answer every row with no promise, pass --no-promise."
            )
        return inputs

    @property
    def is_student(self) -> bool:
        return bool(self.saved and self.saved.is_student)

    @property
    def saved_calibration(self) -> CalibrationSet | None:
        """Unless a flag replaces or drops it."""
        return self.saved.calibration() if self.saved and not (self.calibration or self.flags.no_promise) else None

    def check(self, options: OutputOptions) -> None:
        """That the aggregator can serve the task and the options."""
        if self.is_student:
            return options.check(self.task, lambda flag: None)
        from batchicl.lm_model import aggregator_for

        options.check(self.task, aggregator_for(self.task, self.flags.aggregator, self.saved).check_has_scope)

    def load_model(self, **options: Any) -> Any:
        """A `Student`, or an `AutoBatchICL` that has not been fitted, from the very save that gave the task."""
        if self.saved and self.is_student:
            return Student.from_pretrained(self.saved)
        return load_lm_model(self.flags, self.flags.aggregator, self.saved, **options)

    def fit(self, model: Model) -> Any:
        """With its calibration, whose threshold is set."""
        model.fit_task(self.task)
        if self.calibration or self.flags.no_promise:
            model.set_calibration(self.calibration)
        model.predictor_.abstention_threshold()
        return model

    def fit_and_announce(self) -> Any:
        """Load and fit the model, say what it has learned, and return it."""
        model = self.fit(self.load_model())
        self.announce(model)
        return model

    def texts(self) -> Iterator[Fields]:
        """Of the table, as a predictor reads them."""
        assert self.table is not None
        return stream_texts(self.table, self.columns)

    def announce(self, model: Model) -> None:
        print(self.describe(), *filter(None, [model.predictor_.abstention_threshold()]), file=sys.stderr)

    def describe(self) -> str:
        classes = self.task.classes
        reading = self._describe_columns()
        if self.saved and (student := self.saved.config.student):
            shown = format_list(classes, 6)
            return f"A student for {shown}, which agreed with its LM on {student.agreement:.0%}.{reading}"
        learned = f"{len(classes)} {'labels' if self.task.kind.multilabel else 'classes'} ({format_list(classes, 6)})"
        if not classes:
            sample = shorten(self.task.answers[0])
            form = (
                f", as JSON with the fields {format_list(typed_fields(self.task.schema), 12)}"
                if self.task.schema
                else ""
            )
            if copied := self.task.copied_fields:
                form += (
                    f", of which {format_list([field.name for field in copied.fields], 12)} are copied from the text"
                )
            return f"Learned from {len(self.task)} examples, with answers such as {sample!r}{form}.{reading}"
        others = " and some unlabelled texts" if self.task.has_unlabelled else ""
        if self.task.kind.has_spans:
            spans = sum(map(len, self.task.spans))
            return f"Learned {learned} from {spans:,} spans in {len(self.task)} examples.{reading}"
        return f"Learned {learned} from {len(self.task)} examples{others}.{reading}"

    def _describe_columns(self) -> str:
        """So that a wrong guess is seen at once."""
        return f" Reading {[self.table.columns[at] for at in self.columns]}." if self.table else ""


def stream_texts(table: Table, found: list[int]) -> Iterator[Fields]:
    return (tuple(compose(as_text(text)) for text in texts_of(row, found, table)) for row in table.rows())


def find_saved(flags: Namespace) -> SavedFolder | None:
    return SavedFolder.find(locate(flags.model, LoadOptions(**load_options(flags))))


def find_saved_task(flags: Namespace) -> Task | None:
    """That of --model, for labels that are to check it or to add to it."""
    saved = None if flags.model == DEFAULT_MODEL else find_saved(flags)
    return saved.task if saved else None


def load_lm_model(flags: Namespace, aggregator: str = "auto", saved: SavedFolder | None = None, **options: Any) -> Any:
    from batchicl.lm_model import LMModel

    options = model_options(flags) | options | {"saved_examples": False}
    return LMModel.from_pretrained(saved or flags.model, aggregator, **options)


def load_student(name: str, flags: Namespace) -> Student:
    return Student.from_pretrained(name, cache_dir=flags.cache_dir, local_files_only=flags.local_files_only)


def _check_student_flags(flags: Namespace, takes_student: bool) -> None:
    if not takes_student:
        raise ValueError(f"{flags.model} is a student, which has no LM. Use it with batchicl predict or serve.")
    if given := [name for name in _FOR_AN_LM if getattr(flags, name, None) not in (None, False)]:
        raise ValueError(
            f"{flags.model} is a student, and --{given[0].replace('_', '-')} needs its teacher as --model."
        )


def _read_task(flags: Namespace, saved: SavedFolder | None, method: str | None) -> Task:
    wording = saved.config.task if saved and flags.saved_wording else None
    saved_method = KINDS[str(wording.kind)].method if wording else None
    method = method or (KINDS[flags.kind].method if flags.kind else saved_method)
    if wording and saved_method != method:
        remedy = "or give it another task with --no-saved-wording and --examples"
        raise ValueError(f"{flags.model} is saved for {wording.kind}. Use batchicl {saved_method}, {remedy}.")
    task = saved.task if saved and (flags.add or not flags.examples) else None
    if flags.add and (task is None or not flags.examples):
        raise ValueError("--add needs --examples, and a --model that was saved with its own.")
    if task is not None and method not in (None, task.kind.method):
        raise ValueError(f"{flags.model} is saved for {task.kind}. Use batchicl {task.kind.method}.")
    spec = _spec_of(flags, method)
    choice = ColumnChoice(flags.text_column, flags.label_column, flags.label_separator, flags.missing_label)
    if task is not None or not flags.examples:
        task = _without_file(flags, spec, task, wording)
        if not flags.add:
            return task
        if is_corrections_file(Path(flags.examples)):
            return CorrectionsFile(Path(flags.examples), task).read()
    template = task.spec.template if task is not None else spec.template or (wording and wording.template)
    names = flags.text_column or (Template(template).fields if template else [])
    table = read_labelled(flags.examples, columns.likely_header(names, flags.label_column), flags.encoding)
    if task is not None:
        return read_corrections(table, task, choice, flags.new_class)
    if method == "predict" and has_spans(table):
        raise ValueError(f"The labels of {table.name} are spans. Use batchicl extract.")
    return read_examples(table, spec, choice, wording, flags.new_class)


def _spec_of(flags: Namespace, method: str | None) -> TaskSpec:
    if method == "extract":
        return TaskSpec("spans")
    if method == "generate":
        schema = flags.schema and parse_json(flags.schema.read_bytes(), flags.schema)
        if schema is not None:
            with naming_rows(str(flags.schema)):
                resolve_schema([], as_schema(schema))
        return TaskSpec("generation", flags.instruction, template_of(flags), schema=schema)
    descriptions = flags.descriptions and read_descriptions(flags.descriptions, flags.encoding)
    return TaskSpec(
        flags.kind,
        flags.instruction,
        template_of(flags),
        None,
        flags.list_labels,
        descriptions,
        None,
        flags.label_order,
    )


def _without_file(flags: Namespace, spec: TaskSpec, saved: Task | None, wording: TaskSpec | None) -> Task:
    """From the saved examples, or from descriptions alone."""
    if saved is not None:
        spec = replace(with_typed_labels(spec, saved.classes), kind=None)
        check_new_labels(spec.descriptions or (), saved.classes, flags.new_class, "The key of descriptions")
        task = (
            saved.with_examples(saved.texts, saved.labels, replace(saved.spec, **spec.given()))
            if spec.given()
            else saved
        )
    elif flags.descriptions or (wording and wording.descriptions):
        task = Task.parse([], [], with_typed_labels(spec, (wording and wording.classes) or ()), wording, warnings.warn)
    else:
        raise ValueError(f"Name a file of labelled rows with --examples, since {flags.model} holds none.")
    check_size(len(task), len(task.classes) if flags.descriptions else 0)
    return task


def read_input(flags: Namespace, task: Task | None) -> tuple[Table, list[int]]:
    parts = [_read_texts(name, flags, task) for name in flags.input]
    for table, found in parts:
        for row in table.rows():  # a bad cell shows now, not in the night
            texts_of(row, found, table)
    return join_tables(parts)


def _with_domain(
    task: Task, flags: Namespace, saved: SavedFolder | None, table: Table | None, found: list[int]
) -> Task:
    traffic: dict[str, Any] = {"prior": with_typed_keys(prior_of(flags), task.classes)} if flags.prior else {}
    names = {"unlabelled": None if flags.unlabelled == "none" else flags.unlabelled, "off_topic": flags.off_topic}
    if saved and saved.is_student and names["unlabelled"] and task.kind.single_label:
        traffic.setdefault("prior", "unlabelled")
    for key, name in names.items():
        if name:
            source = (table, found) if table and [name] == flags.input else _read_texts(name, flags, task)
            sample = sample_unlabelled if key == "unlabelled" else sample_of
            traffic[key] = sample(texts_in(*source))
            if not traffic[key]:
                raise ValueError(f"{name} has no texts. Leave out --{key.replace('_', '-')}, or name another file.")
    if flags.unlabelled == "none":
        task = replace(task, unlabelled=(), unlabelled_summary=None)
    return task.with_domain(**traffic, reading_time=flags.reading_time)


def _with_texts_of_file(task: Task, flags: Namespace, table: Table | None, found: list[int]) -> Task:
    """Give new examples more unlabelled texts: those of the input, or else of the file that they were chosen from."""
    if not (flags.examples and task.kind.has_classes) or task.unlabelled_summary:
        return task
    if table is None and (source := find_input(flags.examples)):
        table, found = _read_texts(source, flags, task)
    texts = sample_unlabelled(texts_in(table, found)) if table else []
    return task if set(texts) <= set(task.texts) else task.with_domain([*task.unlabelled, *texts])


def _read_calibration(flags: Namespace, task: Task, saved: SavedFolder | None) -> CalibrationSet:
    """Its columns are named as the examples' are, or else as the input's."""
    known = [task.spec.columns, task.template.fields, flags.input_text_column]
    wanted = columns.likely_header([name for names in known for name in names or ()], flags.label_column)
    table = read_labelled(flags.calibration, wanted, flags.encoding)
    named = next((names for names in known if names and columns.has_columns(table, names)), None)
    choice = ColumnChoice(named, flags.label_column, flags.label_separator, flags.missing_label)
    precision = 0.95 if flags.precision is None else flags.precision
    return read_calibration(table, task, choice, precision, saved.trained_rows if saved else ())


def _read_texts(name: str, flags: Namespace, task: Task | None) -> tuple[Table, list[int]]:
    """A table of unlabelled rows, with its columns that match the examples' text columns."""
    fields = list(task.template.fields) if task is not None else flags.text_column or ["text"]
    titles = list(task.spec.columns or fields) if task is not None else fields
    named = flags.input_text_column or (None if flags.examples else flags.text_column)
    if named and len(named) != len(titles):
        raise ValueError(f"Give one --input-text-column for each of {titles}.")
    table = read_table(
        name, named or [*titles, *fields, columns.TEXT_NAMES[0]], flags.encoding, ("test", "validation", "train")
    )
    known = (names for names in (titles, fields) if columns.has_columns(table, names))
    named = named or next(known, titles if len(titles) > 1 else None)
    return table, columns.text_columns(table, named, flag="--input-text-column")
