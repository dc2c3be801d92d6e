"""The task that a command's flags give: from a file of examples, a saved model, both, or descriptions."""

import warnings
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from batchicl.app.cli.flags import template_of
from batchicl.app.serving.corrections_file import CorrectionsFile, is_corrections_file
from batchicl.data import columns
from batchicl.data.descriptions import read_descriptions
from batchicl.data.examples import ColumnChoice, naming_rows, read_calibration, read_corrections, read_examples
from batchicl.data.reading import read_labelled
from batchicl.data.records import parse_json
from batchicl.data.spans import has_spans
from batchicl.data.table import Table
from batchicl.data.typed_labels import with_typed_labels
from batchicl.prediction.calibration import CalibrationSet
from batchicl.saved.folder import SavedFolder
from batchicl.task.inputs import check_size
from batchicl.task.kinds import KINDS
from batchicl.task.renaming import Renaming
from batchicl.task.spec import TaskSpec
from batchicl.task.spelling import check_new_labels
from batchicl.task.structured import as_schema, resolve_schema
from batchicl.task.task import Task
from batchicl.task.template import Template

# This is the target of --calibration without --precision. It is the default of `Model.calibrate` too.
DEFAULT_PRECISION = 0.95


def read_task(flags: Namespace, saved: SavedFolder | None, method: str | None) -> Task:
    """Return the task that the flags give. `method` is the one that the command serves, or None for any."""
    wording = saved.config.task if saved and flags.saved_wording else None
    method = _choose_method(flags, wording, method)
    saved_task = _saved_task_to_keep(flags, saved, method)
    spec = _spec_of(flags, method)
    choice = ColumnChoice(flags.text_column, flags.label_column, flags.label_separator, flags.missing_label)

    if saved_task is not None:
        task = _reword_saved_task(saved_task, spec, flags)
        return _add_examples(task, choice, flags) if flags.add else task
    if not flags.examples:
        return _task_of_descriptions(spec, wording, flags)
    table = _read_examples_table(flags, replace(wording or TaskSpec(), **spec.given()))
    if method == "predict" and has_spans(table):
        raise ValueError(f"The labels of {table.name} are spans. Use batchicl extract.")
    return read_examples(table, spec, choice, wording, flags.new_class)


def _choose_method(flags: Namespace, wording: TaskSpec | None, method: str | None) -> str | None:
    """Return the command's method, or else that of --kind or of the saved wording. Refuse a wording for another."""
    if method is None and flags.kind:
        method = KINDS[flags.kind].method
    if not wording:
        return method
    saved_method = KINDS[str(wording.kind)].method
    if method not in (None, saved_method):
        remedy = "or give it another task with --no-saved-wording and --examples"
        raise ValueError(f"{flags.model} is saved for {wording.kind}. Use batchicl {saved_method}, {remedy}.")
    return saved_method


def _saved_task_to_keep(flags: Namespace, saved: SavedFolder | None, method: str | None) -> Task | None:
    """Return the saved model's task, unless --examples takes its place."""
    task = saved.task if saved and (flags.add or not flags.examples) else None
    if flags.add and (task is None or not flags.examples):
        raise ValueError("--add needs --examples, and a --model that was saved with its own.")
    if task is not None and method not in (None, task.kind.method):
        raise ValueError(f"{flags.model} is saved for {task.kind}. Use batchicl {task.kind.method}.")
    return task


def _spec_of(flags: Namespace, method: str | None) -> TaskSpec:
    """Return the wording that the flags give, with the schema or the descriptions read from their files."""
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
        kind=flags.kind,
        instruction=flags.instruction,
        template=template_of(flags),
        list_labels=flags.list_labels,
        descriptions=descriptions,
        label_order=flags.label_order,
    )


def _reword_saved_task(task: Task, spec: TaskSpec, flags: Namespace) -> Task:
    """Return the saved examples under any wording that the flags give. Their kind stays as it was saved."""
    spec = replace(with_typed_labels(spec, task.classes), kind=None)
    check_new_labels(spec.descriptions or (), task.classes, flags.new_class, "The key of descriptions")
    if spec.given():
        task = task.with_examples(task.texts, task.labels, replace(task.spec, **spec.given()), task.origins)
    _check_size(task, flags)
    return task


def _task_of_descriptions(spec: TaskSpec, wording: TaskSpec | None, flags: Namespace) -> Task:
    """Return a task with no examples, whose classes are described by the flags or by the saved wording."""
    if not (flags.descriptions or (wording and wording.descriptions)):
        raise ValueError(f"Name a file of labelled rows with --examples, since {flags.model} holds none.")
    saved_classes = wording.classes if wording else None
    task = Task.parse([], [], with_typed_labels(spec, saved_classes or ()), wording, warnings.warn)
    _check_size(task, flags)
    return task


def _check_size(task: Task, flags: Namespace) -> None:
    check_size(len(task), len(task.classes) if flags.descriptions else 0)


def _add_examples(task: Task, choice: ColumnChoice, flags: Namespace) -> Task:
    """Apply --examples to a saved task. It is a file of labelled rows, or a server's file of corrections."""
    path = Path(flags.examples)
    if is_corrections_file(path):
        return CorrectionsFile(path, task).read()
    return read_corrections(_read_examples_table(flags, task.spec), task, choice, flags.new_class)


def _read_examples_table(flags: Namespace, spec: TaskSpec) -> Table:
    """Read --examples. The names of the text columns, or else the template's fields, help to find its header."""
    names = flags.text_column or (Template(spec.template).fields if spec.template else [])
    return read_labelled(flags.examples, _likely_header(names, flags, spec), flags.encoding)


def _likely_header(texts: Sequence[str], flags: Namespace, spec: TaskSpec) -> list[str]:
    return [*columns.likely_header(texts, flags.label_column), *(spec.levels or ())]


def read_calibration_file(
    flags: Namespace, task: Task, saved: SavedFolder | None, renaming: Renaming | None = None
) -> CalibrationSet:
    """Read --calibration, whose text columns are named as the examples' are, or else as the input's."""
    known = [task.spec.columns, task.template.fields, flags.input_text_column]
    wanted = _likely_header([name for names in known for name in names or ()], flags, task.spec)
    table = read_labelled(flags.calibration, wanted, flags.encoding)
    named = next((names for names in known if names and columns.has_columns(table, names)), None)
    choice = ColumnChoice(named, flags.label_column, flags.label_separator, flags.missing_label)
    precision = DEFAULT_PRECISION if flags.precision is None else flags.precision
    return read_calibration(table, task, choice, precision, saved.trained_rows if saved else (), renaming)
