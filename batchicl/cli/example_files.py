"""From a file of examples, and the flags about it, to a task."""

import re
import warnings
from argparse import Namespace
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from batchicl.cli.flags import template_of
from batchicl.data import columns
from batchicl.data.answered import answered_rows, are_objects
from batchicl.data.descriptions import read_descriptions
from batchicl.data.labelled import as_known, labelled_rows, texts_of
from batchicl.data.labels_sheet import NONE_FITS, RANDOM, STATUS, is_labels_file
from batchicl.data.reading import read_labelled
from batchicl.data.records import parse_json
from batchicl.data.spans import has_spans, span_rows
from batchicl.data.table import Table
from batchicl.format.schema import TaskRecord
from batchicl.task.inputs import as_several, listed
from batchicl.task.kinds.classification import default_wording
from batchicl.task.limits import check_size
from batchicl.task.options import TaskOptions
from batchicl.task.spelling import composed
from batchicl.task.structured import as_answer, as_objects, as_schema, settled
from batchicl.task.task import Task
from batchicl.task.template import Fields, Template, as_given
from batchicl.task.unlabelled import sample_of
from batchicl.utils.hashing import row_digest


def task_from_file(flags: Namespace, saved: TaskRecord | None, method: str | None) -> tuple[Task, list[str]]:
    """The task, and the titles of its text columns. Without a `method`, the file tells whether it has spans."""
    template = template_of(flags) or (saved.template if saved else None)
    fields, named = list(Template(template).fields) if template else [], flags.text_column
    table = read_labelled(flags.examples, columns.likely_header(named or fields, flags.label_column), flags.encoding)
    if method == "extract" or (method is None and has_spans(table)):
        found, (texts, labels, numbers) = span_rows(table, named, flags.label_column)
        with blaming(table.name, table.unit, numbers):
            check_size(len(texts), 0)
            return with_marks(Task(texts, labels, TaskOptions("spans"), saved), table, found), [
                table.columns[at] for at in found
            ]
    if method == "predict" and has_spans(table):
        raise ValueError(f"The labels of {table.name} are spans. Use batchicl extract.")
    has_fields = len(named) == len(fields) if named else len(fields) == 1 or columns.has_columns(table, fields)
    if not (flags.template or has_fields):  # so this is not the saved task
        fields, saved = [], None
    fields, found, label = columns.example_columns(table, fields, named, flags.label_column, method == "generate")
    if method == "generate":
        options = wording_of(flags, (), generates=True)
        texts, labels, numbers = answered_rows(table, found, label, options.schema or (saved and saved.json_schema))
        with blaming(table.name, table.unit, numbers):
            check_size(len(texts), 0)
            labels = list(map(as_answer, as_objects(labels))) if are_objects(labels) else labels
            task = Task([as_given(fields, text) for text in texts], labels, options, saved, warnings.warn)
        return task, [table.columns[at] for at in found]
    texts, labels, numbers = labelled_rows(table, found, label, separator=flags.label_separator)
    if saved and saved.classes:
        labels = as_saved(labels, saved.classes)
    titles = [table.columns[at].strip() for at in label]
    used = list(dict.fromkeys(each for row in labels for each in as_several(row)))
    are_flags = len(label) > 1 and set(used) <= set(titles)
    classes = titles if are_flags else used
    options = wording_of(flags, classes)
    if are_flags:  # a column of nothing but 0s is a label too
        options = replace(options, label_names={title: default_wording(title) for title in titles})
    with blaming(f"{table.name}, with {listed(list(map(repr, titles)), 3)} as the label", table.unit, numbers):
        check_size(len(texts), len({*classes, *(options.descriptions or ())}))
        task = Task(
            [as_given(fields, text) for text in texts],
            labels,
            options,
            saved,
            warnings.warn,
            new_classes=flags.new_class,
            # Rows that were picked, and then left open, are no sample of real texts.
            unlabelled=None if is_labels_file(table) else sample_from(table, found, set(numbers)),
        )
        if rows := [row for row, text in enumerate(texts) if max(map(len, text)) > task.kind.max_characters]:
            where = f"{table.unit} {listed([numbers[row] for row in rows], 5)}"
            raise ValueError(
                f"An example may take {task.kind.max_characters:,} characters, and some are longer ({where})."
            )
    task.warn_of_contradictions(f"{table.name}, {table.unit}", numbers)
    return with_marks(task, table, found), [table.columns[at] for at in found]


def with_marks(task: Task, table: Table, found: list[int]) -> Task:
    """With what `batchicl label` and `suggest` note beside a row. That adds to the task's own."""
    if not is_labels_file(table):
        return task
    rows = [(texts_of(row, found, table), dict(zip(table.columns, row.cells, strict=True))) for row in table.rows()]
    off_topic = [text for text, cells in rows if cells.get(STATUS) == NONE_FITS]
    task = task.changed(off_topic=[*task.off_topic, *off_topic]) if task.kind.single_label else task
    return task.with_picked({row_digest(text) for text, cells in rows if cells[RANDOM] is False})


def sample_from(table: Table, found: list[int], without: Collection[int] = ()) -> list[Fields]:
    rows = (row for row in table.rows() if row.number not in without)
    return sample_of(tuple(map(composed, texts_of(row, found, table))) for row in rows)


def as_saved(labels: list[Any], classes: list[Any]) -> list[Any]:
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


def keyed(values: Any, classes: Sequence[Any]) -> Any:
    """A dict's keys, which were typed as text, as labels."""
    if not isinstance(values, dict):
        return values
    try:
        return {
            _typed(label, classes): values[key] for key, label in zip(values, as_known([*values], classes), strict=True)
        }
    except ValueError as error:
        raise ValueError(f"The labels {listed([*values])} are not of the kind of {listed(classes)}.") from error


def wording_of(flags: Namespace, classes: Sequence[Any], generates: bool = False) -> TaskOptions:
    if generates:
        schema = flags.schema and parse_json(flags.schema.read_bytes(), flags.schema)
        if schema is not None:
            with blaming(str(flags.schema)):
                settled([], as_schema(schema))
        return TaskOptions("generation", flags.instruction, template_of(flags), schema=schema)
    descriptions = flags.descriptions and keyed(read_descriptions(flags.descriptions, flags.encoding), classes)
    order = flags.label_order and [label for given in flags.label_order for label in keyed({given: None}, classes)]
    return TaskOptions(None, flags.instruction, template_of(flags), None, flags.list_labels, descriptions, None, order)


@contextmanager
def blaming(place: str, unit: str = "", numbers: Sequence[int] = ()) -> Iterator[None]:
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
