"""From a table of labelled rows to a task. Every command, and evaluation and training, read examples here."""

import os
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from batchicl.data import columns
from batchicl.data.columns import LABEL_NAMES, has_columns, label_columns, named_column
from batchicl.data.labelled import Labelled, answered_rows, are_objects, as_known, labelled_rows, texts_of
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
    is_labels_file,
    name_row,
    read_labels_sheet,
)
from batchicl.data.missing_labels import check_for_markers, without_markers
from batchicl.data.reading import read_table, split_source
from batchicl.data.spans import has_spans, span_rows
from batchicl.data.table import Table, is_blank
from batchicl.data.writing import unused_names
from batchicl.prediction.calibration import CalibrationSet
from batchicl.task.inputs import as_several, check_size, format_list
from batchicl.task.kinds import LABELLING, default_wording
from batchicl.task.spec import TaskSpec
from batchicl.task.spelling import compose, plain, shorten
from batchicl.task.structured import as_answer, as_objects
from batchicl.task.task import Task, text_key
from batchicl.task.template import Fields, Template, as_given
from batchicl.task.unlabelled import sample_unlabelled
from batchicl.utils.hashing import row_digest


class ColumnChoice(NamedTuple):
    """What the user has said of a table's columns."""

    texts: Sequence[str] | None = None
    labels: str | Sequence[str] | None = None
    separator: str | None = None
    missing: Sequence[str] | None = None
    """The values that stand for no label. It is None where the user has no flag to name them with."""


class FoundColumns(NamedTuple):
    fields: list[str]
    texts: list[int]
    labels: list[int]


def read_rows(
    table: Table,
    spec: TaskSpec,
    choice: ColumnChoice,
    *,
    merge_spellings: bool = True,
    keep_blank: bool = False,
    classes: Collection[Any] = (),
) -> tuple[Labelled, FoundColumns]:
    """The labelled rows, for the kind, template and schema of the `spec`. With no kind, the table shows which.

    `classes` are labels that are known to be classes, beside those that the `spec` names.
    """
    if spec.kind == "spans" or (spec.kind is None and has_spans(table)):
        found, rows = span_rows(table, choice.texts, choice.labels)
        return rows, FoundColumns(["text"], found, [])
    fields = Template(spec.template).fields if spec.template else ()
    if table.kind and not (choice.texts or fields):
        choice = choice._replace(texts=field_columns(table))
    at = FoundColumns(*columns.example_columns(table, fields, choice.texts, choice.labels, spec.kind == "generation"))
    table = without_markers(table, at.labels, choice.missing or ())
    if spec.kind == "generation":
        return answered_rows(table, at.texts, at.labels, spec.schema), at
    lists = spec.kind != "classification"
    rows = labelled_rows(table, at.texts, at.labels, merge_spellings, keep_blank, choice.separator, lists)
    if not table.kind:  # a labels file has a status for rows that were skipped
        known = [*classes, *(spec.classes or ()), *(spec.label_order or ()), *(spec.descriptions or ())]
        check_for_markers(table, rows, known, choice.missing)
    return rows, at


def read_examples(
    table: Table, spec: TaskSpec, choice: ColumnChoice, saved: TaskSpec | None = None, new_classes: Collection[Any] = ()
) -> Task:
    """The `spec` may name labels as they were typed. Rows with no label are the task's unlabelled texts."""
    if saved and not spec.template and not _has_fields_of(table, saved, choice):
        saved = None  # so this is not the saved task
    known = replace(replace(saved or TaskSpec(), **spec.given()), kind=spec.kind)
    rows, found = read_rows(table, known, choice, classes=new_classes)
    titles = [table.columns[at].strip() for at in found.labels]
    spec = replace(spec, columns=_text_titles(table, found), kind=spec.kind if found.labels else "spans")
    labels = _typed_labels(rows.labels, spec, saved.classes if saved else None)
    place = table.name
    classes = []
    unlabelled = None
    if spec.kind == "multi_label":
        labels = [set(as_several(label)) for label in labels]
    if spec.kind in (None, *LABELLING):
        place = f"{table.name}, with {format_list(list(map(repr, titles)), 3)} as the label"
        classes = list(dict.fromkeys(each for row in labels for each in as_several(row)))
        if len(titles) > 1 and set(classes) <= set(titles):  # a column of nothing but 0s is a label too
            classes = titles
            spec = replace(spec, label_names={title: default_wording(title) for title in titles})
        spec = with_typed_labels(spec, classes)
        if not table.kind:  # rows that were picked, and then left open, are no sample of real texts
            unlabelled = sample_unlabelled(texts_in(table, found.texts, set(rows.numbers)))
    with naming_rows(place, list(map(table.name_of, rows.numbers))):
        check_size(len(labels), len({*classes, *(spec.descriptions or ())}))
        texts = [as_given(found.fields, text) for text in rows.texts]
        task = Task.parse(texts, labels, spec, saved, warnings.warn, new_classes=new_classes, unlabelled=unlabelled)
        limit = task.kind.max_characters
        if long := [
            number for number, text in zip(rows.numbers, task.texts, strict=True) if max(map(len, text)) > limit
        ]:
            raise ValueError(
                f"An example may take {limit:,} characters, and some are longer ({table.list_rows(long)})."
            )
    if table.row_names:
        task.warn_of_contradictions(f"in {table.name},", list(map(table.name_of, rows.numbers)))
    else:
        task.warn_of_contradictions(f"{table.name}, {table.unit}", rows.numbers)
    return _with_marks(task, table, found.texts, rows)


def read_corrections(table: Table, task: Task, choice: ColumnChoice, new_classes: Collection[Any] = ()) -> Task:
    """The task with these examples too."""
    spec = replace(task.spec, schema=task.schema)
    rows, found = read_rows(table, spec, choice, classes=[*task.classes, *new_classes])
    with naming_rows(table.name, list(map(table.name_of, rows.numbers))):
        task = task.corrected(rows.texts, _typed_labels(rows.labels, spec, task.classes), new_classes)
    return _with_marks(task, table, found.texts, rows)


def read_calibration(
    table: Table, task: Task, choice: ColumnChoice, precision: float, trained: Collection[str]
) -> CalibrationSet:
    """Of a labels file, only the rows that were drawn at random are fair."""
    (texts, labels, numbers), found = read_rows(table, task.spec, choice, keep_blank=True, classes=task.classes)
    given = as_known([table.columns[at].strip() for at in found.labels], task.classes)
    if len(given) > 1 and set(given) < set(task.classes):
        lacking = next(name for name in task.classes if name not in given)
        raise ValueError(f"{table.name} has no column for the label {lacking!r}. Give it one for each label.")
    records = dict(table.records()) if table.kind else {}
    if any(record[RANDOM] is False for record in records.values()):
        fair = [at for at, number in enumerate(numbers) if _is_fair(records[number])]
        texts = [texts[at] for at in fair]
        labels = [labels[at] for at in fair]
    with naming_rows(table.name):
        return CalibrationSet.read(task, texts, as_known(labels, task.classes), precision, trained)


def with_typed_labels(spec: TaskSpec, classes: Sequence[Any]) -> TaskSpec:
    """With the labels that it names, which were typed as text, in the type and spelling of the classes."""
    order = spec.label_order and [
        label for given in spec.label_order for label in with_typed_keys({given: None}, classes)
    ]
    return replace(spec, descriptions=with_typed_keys(spec.descriptions, classes), label_order=order)


def _has_fields_of(table: Table, saved: TaskSpec, choice: ColumnChoice) -> bool:
    fields = Template(str(saved.template)).fields
    return len(choice.texts) == len(fields) if choice.texts else len(fields) == 1 or columns.has_columns(table, fields)


def _text_titles(table: Table, found: FoundColumns) -> list[str]:
    """A labels file tells the title that its texts have in the user's own file."""
    stated = input_columns(table) if table.kind else []
    return stated if len(stated) == len(found.texts) else [table.columns[at] for at in found.texts]


def _typed_labels(labels: list[Any], spec: TaskSpec, classes: Sequence[Any] | None) -> list[Any]:
    if spec.kind == "generation":
        return list(map(as_answer, as_objects(labels))) if are_objects(labels) else labels
    return _as_saved(labels, list(classes)) if classes and spec.kind != "spans" else labels


def _is_fair(record: dict[str, Any]) -> bool:
    return record[RANDOM] is True and (record.get(STATUS) == NONE_FITS or not is_blank(record["label"]))


def _with_marks(task: Task, table: Table, found: list[int], labelled: Labelled) -> Task:
    """With the rows' names, and what `batchicl label` and `suggest` note beside a row. That adds to the task's own."""
    keys = dict(zip(labelled.numbers, map(text_key, labelled.texts), strict=True))
    names = table.row_names or _name_rows(table, found, keys)
    task = task.with_places({key: names[number] for number, key in reversed(keys.items())})  # the first of copies
    if not table.kind:
        return task
    records = dict(table.records())
    rows = [(texts_of(row, found, table), records[row.number]) for row in table.rows()]
    off_topic = [text for text, cells in rows if cells.get(STATUS) == NONE_FITS]
    task = task.with_domain(off_topic=[*task.off_topic, *off_topic]) if task.kind.single_label else task
    picked = (text for text, cells in rows if cells[RANDOM] is False)
    task = task.with_picked({row_digest(text if task.kind.has_spans else map(compose, text)) for text in picked})
    checked = {key for number, key in keys.items() if records[number].get(CONFIRMED) is True}
    examples = zip(task.texts, task.labelled_digests(), strict=True) if checked else ()
    return task.with_confirmed({digest for text, digest in examples if text_key(text) in checked})


def _name_rows(table: Table, found: list[int], numbers: Collection[int]) -> dict[int, str]:
    """Name these rows of a table of the user's own, as a labels file would."""
    ids = [at for at in columns.naming_columns(table) if at not in found]
    titles = unused_names([table.columns[at] for at in ids], OWN_COLUMNS)
    names = {}
    for number, cells in table.rows():
        if number in numbers:
            own = {title: cells[at] for title, at in zip(titles, ids, strict=True)}
            names[number] = name_row({RANDOM: None, **own, ROW: number, FILE: table.name})
    return names


def texts_in(table: Table, found: list[int], without: Collection[int] = ()) -> Iterator[Fields]:
    """Yield the texts of the columns that were `found`, except in the rows numbered `without`."""
    rows = (row for row in table.rows() if row.number not in without)
    return (tuple(map(compose, texts_of(row, found, table))) for row in rows)


def _as_saved(labels: list[Any], classes: list[Any]) -> list[Any]:
    """In the type and spelling of a saved model's labels."""
    given = list({each for row in labels for each in as_several(row)})
    saved_as = dict(zip(given, as_known(given, classes), strict=True))
    if any(label in classes for label in saved_as.values()):
        with suppress(ValueError):
            saved_as = {label: _convert_label(known, classes) for label, known in saved_as.items()}
            if len(set(map(type, saved_as.values()))) == 1:
                return [
                    set(map(saved_as.get, label)) if isinstance(label, set) else saved_as[label] for label in labels
                ]
    return labels


def _convert_label(label: Any, classes: Sequence[Any]) -> Any:
    """A new label, in the type of the others."""
    if not classes or label in classes:
        return label
    return (str if isinstance(classes[0], bool) else type(classes[0]))(str(label))


def with_typed_keys(values: Any, classes: Sequence[Any]) -> Any:
    """A dict's keys, which were typed as text, as labels."""
    if not isinstance(values, dict):
        return values
    try:
        return {
            _convert_label(label, classes): values[key]
            for key, label in zip(values, as_known([*values], classes), strict=True)
        }
    except ValueError as error:
        raise ValueError(
            f"The labels {format_list([*values])} are not of the kind of {format_list(classes)}."
        ) from error


@contextmanager
def naming_rows(place: str, names: Sequence[str] = ()) -> Iterator[None]:
    """`names` are those of the examples' rows in the file."""
    try:
        yield
    except ValueError as error:
        message = (
            re.sub(r"labels\[(\d+)\]", lambda at: f"the label in {names[int(at[1])]}", str(error)) if names else error
        )
        raise ValueError(f"In {place}: {message}") from error


def read_descriptions(source: str, encoding: str | None) -> dict[Any, str]:
    """Read label descriptions from the columns `label` and `description`, or one JSON object. Blanks are skipped."""
    table = read_table(source, [LABEL_NAMES[0], "description"], encoding)
    if has_columns(table, ["description"]):
        at = named_column(table, "description", "--descriptions")
        label = 1 - at if len(table.columns) == 2 else label_columns(table, None, ["description"])[0]
        pairs = [texts_of(row, [label, at], table) for row in table.rows()]
    elif table.count == 1 and source.lower().endswith(".json"):
        cells = texts_of(next(table.rows()), range(len(table.columns)), table)
        pairs = [[title.strip(), cell] for title, cell in zip(table.columns, cells, strict=True)]
    else:
        shown = list(map(shorten, table.columns))
        raise ValueError(f"{table.name} needs the columns 'label' and 'description', but has {shown}.")
    described: dict[str, tuple[str, str]] = {}
    for name, text in pairs:
        if text and not name:
            raise ValueError(f"In {table.name}, the description {shorten(text)!r} has no label.")
        if text and described.setdefault(plain(name), (name, text))[1] != text:
            raise ValueError(f"In {table.name}, the label {shorten(name)!r} has two descriptions.")
    if not described:
        raise ValueError(f"{table.name} has no descriptions.")
    return dict(described.values())


def find_labels_file(source: str) -> Table | None:
    """The table of these examples, if it is a labels file of our own."""
    if not os.path.isfile(source):
        return None
    with warnings.catch_warnings(action="ignore"):  # it has been read before
        table = read_table(source, [ROW, LABEL])
        return read_labels_sheet(table) if is_labels_file(table) else None


def find_input(source: str) -> str | None:
    """The file that a labels file's last rows were chosen from, if it is still there."""
    sheet = find_labels_file(source)
    names = [str(record[FILE]) for _, record in sheet.records() if record.get(FILE)] if sheet else []
    path = os.path.normpath(os.path.join(os.path.dirname(source), names[-1])) if names else ""
    return path if os.path.exists(split_source(path)[0]) else None


def has_rows_left(source: str, sheet: Table, encoding: str | None) -> bool:
    """Whether the input of a labels file may have a text that has no answer there yet."""
    fields = field_columns(sheet) or ["text"]
    answered = {
        text_key(str(record.get(name) or "") for name in fields)
        for _, record in sheet.records()
        if not (is_blank(record[LABEL]) and is_blank(record.get(STATUS)))
    }
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # the command that labels it will say those
        titles = input_columns(sheet) or fields
        table = read_table(source, titles, encoding)
        texts = texts_in(table, columns.text_columns(table, titles))
        return any(any(text) and text_key(text) not in answered for text in texts)
    return True
