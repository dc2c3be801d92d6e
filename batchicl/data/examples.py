"""From a table of labelled rows to a task. Every command, and evaluation and training, read examples here."""

import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from batchicl.data import columns
from batchicl.data.json_answers import are_objects
from batchicl.data.labelled import answered_rows, as_known, labelled_rows, texts_in, texts_of
from batchicl.data.labels_sheet import (
    CONFIRMED,
    FILE,
    LABEL,
    NONE_FITS,
    OWN_COLUMNS,
    RANDOM,
    ROW,
    STATUS,
    field_columns,
    input_columns,
    name_row,
)
from batchicl.data.levels import find_levels, stated_levels
from batchicl.data.missing_labels import check_for_markers, without_markers
from batchicl.data.rows import Rows
from batchicl.data.spans import has_spans, span_rows
from batchicl.data.table import Table, is_blank
from batchicl.data.typed_labels import as_saved, with_typed_labels
from batchicl.data.writing import unused_names
from batchicl.prediction.calibration import CalibrationSet
from batchicl.task.classes import default_wording
from batchicl.task.inputs import as_several, check_size, format_list
from batchicl.task.kinds import LABELLING
from batchicl.task.levels import warn_of_short_paths
from batchicl.task.renaming import Renaming
from batchicl.task.spec import TaskSpec
from batchicl.task.spelling import compose
from batchicl.task.structured import as_answer, as_objects
from batchicl.task.task import Task, text_key
from batchicl.task.template import Template
from batchicl.task.unlabelled import sample_unlabelled
from batchicl.utils.hashing import row_digest

# A message names this many label columns, so that it stays short. It is a rough choice, not tuned.
_LISTED_TITLES = 3


class ColumnChoice(NamedTuple):
    """What the user has said of a table's columns."""

    texts: Sequence[str] | None = None
    labels: str | Sequence[str] | None = None
    separator: str | None = None
    missing: Sequence[str] | None = None
    """These values stand for no label. It is None where the user has no flag to name them with."""


class FoundColumns(NamedTuple):
    """The fields of a table's texts, and the positions of its text and label columns."""

    fields: list[str]
    texts: list[int]
    labels: list[int]
    """The list is empty if the labels are spans."""
    are_levels: bool = False
    """If true, the label columns are the levels of a tree, from the top."""


def read_rows(
    table: Table,
    spec: TaskSpec,
    choice: ColumnChoice,
    *,
    merge_spellings: bool = True,
    keep_blank: bool = False,
    classes: Collection[Any] = (),
) -> tuple[Rows, FoundColumns]:
    """Read the labelled rows for the kind, template and schema of the `spec`. With no kind, the table shows which.

    `classes` are labels that are known to be classes, beside those that the `spec` names.
    """
    if spec.kind == "spans" or (spec.kind is None and has_spans(table)):
        text_at, rows = span_rows(table, choice.texts, choice.labels)
        return rows, FoundColumns(["text"], text_at, [])

    fields = Template(spec.template).fields if spec.template else ()
    if table.kind and not (choice.texts or fields):
        choice = choice._replace(texts=field_columns(table))
    is_generation = spec.kind == "generation"
    levels = stated_levels(table, choice.labels, spec.levels) if spec.kind in (None, "classification") else None
    found = FoundColumns(*columns.example_columns(table, fields, choice.texts, levels or choice.labels, is_generation))
    table = without_markers(table, found.labels, choice.missing or ())
    if is_generation:
        return answered_rows(table, found.texts, found.labels, spec.schema, found.fields), found

    level_at = found.labels if levels else find_levels(table, found.labels, spec.kind, choice.separator)
    if level_at:
        found = found._replace(labels=level_at, are_levels=True)
    rows = labelled_rows(
        table,
        found.texts,
        found.labels,
        fields=found.fields,
        merge_spellings=merge_spellings,
        keep_blank=keep_blank,
        separator=choice.separator,
        lists=spec.kind != "classification",
        are_levels=found.are_levels,
    )
    if not table.kind:  # a labels file needs no markers, since it has a status for rows that were skipped
        known = [*classes, *(spec.classes or ()), *(spec.label_order or ()), *(spec.descriptions or ())]
        check_for_markers(table, rows, known, choice.missing)
    return rows, found


def read_examples(
    table: Table, spec: TaskSpec, choice: ColumnChoice, saved: TaskSpec | None = None, new_classes: Collection[Any] = ()
) -> Task:
    """Return the task whose examples are a table's labelled rows, and whose unlabelled texts are its other rows.

    The `spec` may name labels as they were typed. A `saved` model's spec supplies what the `spec` leaves open.
    """
    if saved and not spec.template and not _has_fields_of(table, saved, choice):
        saved = None  # so this is not the saved task
    known = replace(saved or TaskSpec(), **spec.given())
    rows, found = read_rows(table, replace(known, kind=spec.kind), choice, classes=new_classes)
    spec = replace(spec, columns=_text_titles(table, found), kind=spec.kind if found.labels else "spans")
    if found.are_levels:
        spec = replace(spec, levels=label_titles_of(table, found))
    labels = _typed_labels(rows.labels, spec, saved.classes if saved else None)
    if spec.kind == "multi_label":
        labels = [set(as_several(label)) for label in labels]

    place = table.name
    classes: list[Any] = []
    unlabelled = None
    if spec.kind in (None, *LABELLING):
        titles = label_titles_of(table, found)
        place = f"{table.name}, with {format_list(list(map(repr, titles)), _LISTED_TITLES)} as the label"
        spec, classes = _find_classes(spec, labels, titles)
        if not table.kind:  # a labels file's open rows were picked, so they are no sample of real texts
            unlabelled = sample_unlabelled(texts_in(table, found.texts, set(rows.numbers)))

    # A lone field is passed as a string, so that it fills a saved template's field of any name.
    texts: list[Any] = rows.texts
    if len(found.fields) == 1:
        texts = [text[found.fields[0]] for text in rows.texts]
    row_names = list(map(table.name_of, rows.numbers))
    with naming_rows(place, row_names):
        check_size(len(labels), len({*classes, *(spec.descriptions or ())}))
        task = Task.parse(texts, labels, spec, saved, warnings.warn, new_classes=new_classes, unlabelled=unlabelled)
        _check_lengths(task, table, rows.numbers)
    warn_of_short_paths(task.classes, task.spec.levels)
    if table.row_names:
        task.warn_of_contradictions(f"in {table.name},", row_names)
    else:
        task.warn_of_contradictions(f"{table.name}, {table.unit}", rows.numbers)
    return _with_names_and_marks(task, table, found.texts, rows)


def read_corrections(table: Table, task: Task, choice: ColumnChoice, new_classes: Collection[Any] = ()) -> Task:
    """Return the task with a table's labelled rows added. A text that is an example already takes its new label."""
    spec = replace(task.spec, schema=task.schema)
    rows, found = read_rows(table, spec, choice, classes=[*task.classes, *new_classes])
    with naming_rows(table.name, list(map(table.name_of, rows.numbers))):
        labels = _typed_labels(rows.labels, spec, task.classes)
        task = task.corrected(rows.field_values(), labels, new_classes)
    return _with_names_and_marks(task, table, found.texts, rows)


def read_calibration(
    table: Table,
    task: Task,
    choice: ColumnChoice,
    precision: float,
    trained: Collection[str],
    renaming: Renaming | None = None,
) -> CalibrationSet:
    """Read the rows on which to set a threshold for the target `precision`.

    Of a labels file, only the rows that were drawn at random count, since the others are no fair sample.
    `trained` has the digests of the texts that the model's weights were trained on. If the task has been through a
    `renaming`, the rows go through it too.
    """
    renaming = renaming or Renaming({})
    names = [*task.classes, *renaming.new_names]
    rows, found = read_rows(table, task.spec, choice, keep_blank=True, classes=names)
    titled = list(renaming.groups(as_known(label_titles_of(table, found), names)))
    if len(titled) > 1 and set(titled) < set(task.classes):
        lacking = next(name for name in task.classes if name not in titled)
        raise ValueError(f"{table.name} has no column for the label {lacking!r}. Give it one for each label.")
    records = dict(table.records()) if table.kind else {}
    if any(record[RANDOM] is False for record in records.values()):
        rows = rows.take(at for at, number in enumerate(rows.numbers) if _is_fair(records[number]))
    labels = list(map(renaming.of_label, as_known(rows.labels, names)))
    with naming_rows(table.name):
        return CalibrationSet.read(task, rows.field_values(), labels, precision, trained)


@contextmanager
def naming_rows(place: str, names: Sequence[str] = ()) -> Iterator[None]:
    """Begin any ValueError with the `place`, and replace `labels[i]` in it by the row's name among the `names`."""
    try:
        yield
    except ValueError as error:
        message = str(error)
        if names:
            message = re.sub(r"labels\[(\d+)\]", lambda match: f"the label in {names[int(match[1])]}", message)
        raise ValueError(f"In {place}: {message}") from error


def _has_fields_of(table: Table, saved: TaskSpec, choice: ColumnChoice) -> bool:
    """Tell whether the table's texts can fill a saved template."""
    fields = Template(str(saved.template)).fields
    if choice.texts:
        return len(choice.texts) == len(fields)
    return len(fields) == 1 or columns.has_columns(table, fields)


def _text_titles(table: Table, found: FoundColumns) -> list[str]:
    """Return the titles of the text columns. For a labels file, these are the titles in the user's own file."""
    stated = input_columns(table) if table.kind else []
    if len(stated) == len(found.texts):
        return stated
    return [table.columns[at] for at in found.texts]


def label_titles_of(table: Table, found: FoundColumns) -> list[str]:
    """Return the titles of the label columns that were found."""
    return [table.columns[at].strip() for at in found.labels]


def _typed_labels(labels: list[Any], spec: TaskSpec, classes: Sequence[Any] | None) -> list[Any]:
    """Return JSON answers as objects, and labels in the type and spelling of the known `classes`."""
    if spec.kind == "generation":
        return list(map(as_answer, as_objects(labels))) if are_objects(labels) else labels
    if classes and spec.kind != "spans":
        return as_saved(labels, list(classes))
    return labels


def _find_classes(spec: TaskSpec, labels: list[Any], label_titles: list[str]) -> tuple[TaskSpec, list[Any]]:
    """Return the spec with the labels that it names matched to the table's classes, and those classes."""
    classes = list(dict.fromkeys(label for row in labels for label in as_several(row)))
    if len(label_titles) > 1 and set(classes) <= set(label_titles):  # a column of nothing but 0s is a label too
        classes = label_titles
        spec = replace(spec, label_names={title: default_wording(title) for title in label_titles})
    return with_typed_labels(spec, classes), classes


def _check_lengths(task: Task, table: Table, numbers: list[int]) -> None:
    limit = task.kind.max_characters
    too_long = [number for number, text in zip(numbers, task.texts, strict=True) if max(map(len, text)) > limit]
    if too_long:
        where = table.list_rows(too_long)
        raise ValueError(f"An example may take {limit:,} characters, and some are longer ({where}).")


def _is_fair(record: dict[str, Any]) -> bool:
    """Tell whether a row of a labels file was drawn at random, and has been answered."""
    return record[RANDOM] is True and (record.get(STATUS) == NONE_FITS or not is_blank(record[LABEL]))


def _with_names_and_marks(task: Task, table: Table, text_at: list[int], rows: Rows) -> Task:
    """Add the rows' names to those that the task has, and likewise the marks of a labels file."""
    keys = dict(zip(rows.numbers, map(text_key, rows.field_values()), strict=True))
    names = table.row_names or name_rows(table, text_at, keys)
    # In reverse order, the first copy of a text gives it its name.
    task = task.with_places({key: names[number] for number, key in reversed(keys.items())})
    return _with_marks(task, table, text_at, keys) if table.kind else task


def _with_marks(task: Task, sheet: Table, text_at: list[int], keys: dict[int, str]) -> Task:
    """Add what `batchicl label` and `suggest` note beside a row: that it is off topic, was picked, or is confirmed.

    `keys` has the digest of each labelled row's text, by the row's number.
    """
    records = dict(sheet.records())
    rows = [(texts_of(row, text_at, sheet), records[row.number]) for row in sheet.rows()]
    if task.kind.single_label:
        off_topic = [text for text, record in rows if record.get(STATUS) == NONE_FITS]
        task = task.with_domain(off_topic=[*task.off_topic, *off_topic])
        # A person's answer that no class fits outranks a teacher's label.
        unfit = set(map(text_key, off_topic))
        examples_and_origins = enumerate(zip(task.texts, task.origins, strict=True))
        kept = [at for at, (text, origin) in examples_and_origins if not (origin.is_taught and text_key(text) in unfit)]
        if len(kept) < len(task):
            task = task.take(kept)

    picked = [text for text, record in rows if record[RANDOM] is False]
    if not task.kind.has_spans:  # a task of spans keeps its accents as they were written
        picked = [list(map(compose, text)) for text in picked]
    task = task.with_picked(set(map(row_digest, picked)))

    checked = {key for number, key in keys.items() if records[number].get(CONFIRMED) is True}
    examples = zip(task.texts, task.labelled_digests(), strict=True) if checked else ()
    return task.with_confirmed({digest for text, digest in examples if text_key(text) in checked})


def name_rows(table: Table, text_at: list[int], numbers: Collection[int]) -> dict[int, str]:
    """Name these rows of a table of the user's own, as a labels file would."""
    id_columns = [at for at in columns.naming_columns(table) if at not in text_at]
    titles = unused_names([table.columns[at] for at in id_columns], OWN_COLUMNS)
    names = {}
    for number, cells in table.rows():
        if number in numbers:
            ids = {title: cells[at] for title, at in zip(titles, id_columns, strict=True)}
            names[number] = name_row({RANDOM: None, **ids, ROW: number, FILE: table.name})
    return names
