"""The labels in the input of `batchicl distill`: which column has them, and a line that says what was taken."""

import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from batchicl.app.cli.inputs import InputFiles
from batchicl.app.teaching.labelled_texts import MAX_ROWS, LabelledTexts, check_row_count
from batchicl.data import columns
from batchicl.data.examples import ColumnChoice, label_titles_of, naming_rows, read_rows
from batchicl.data.labelled import as_known, consistent_labels, texts_in
from batchicl.data.levels import stated_levels
from batchicl.data.missing_labels import without_markers
from batchicl.data.reading import read_labelled
from batchicl.data.rows import Rows
from batchicl.data.table import Table, is_blank
from batchicl.task.inputs import as_several, format_list
from batchicl.task.spec import TaskSpec
from batchicl.task.spelling import flag_of, label_key, plain
from batchicl.task.task import Task
from batchicl.task.template import Fields

# This matches the titles of the columns that `batchicl predict` adds. A model's earlier answers are no labels, unless
# the user says so.
_ANSWER_TITLE = re.compile(r"(prediction|confidence|probability_.*|answered_by|in_scope|nearest_.*|error|top)(_\d+)*")
# A column of this title holds labels whatever is in it. Any other must show the model's classes.
_LABEL_TITLE = re.compile(r"labels?(.?\d+)?")
# That is judged from this many of its cells that are not blank. It is a rough choice.
_SAMPLE_CELLS = 200


def labels_alone(flags: Namespace) -> tuple[LabelledTexts, str]:
    """Read the labelled rows of the input, whose labels define the task. Return them with a line about them."""
    wanted = columns.likely_header(_text_names(flags) or [], flags.label_column)
    tables = [read_labelled(name, wanted, flags.encoding) for name in flags.input]
    label_columns = [_find_labels_alone(table, flags) for table in tables]
    _check_label_count(tables, label_columns, flags)

    parts = []
    for table, label_at in zip(tables, label_columns, strict=True):
        choice = ColumnChoice(_text_names(flags), _titles(table, label_at), flags.label_separator, flags.missing_label)
        parts.append(read_rows(table, TaskSpec(), choice))
    first = parts[0][1]
    text_titles = _titles(tables[0], first.texts)
    levels = label_titles_of(tables[0], first) if first.are_levels else None
    place = " + ".join(table.name for table in tables)
    rows = parts[0][0]
    if len(parts) > 1:
        rows = Rows.join(part.with_fields(first.fields) for part, _ in parts)
        rows = rows.with_labels(consistent_labels(rows.labels, place))

    with naming_rows(place):
        labelled = LabelledTexts.parse(rows.texts, rows.labels, TaskSpec(columns=text_titles, levels=levels))
    taken = _describe(len(rows), _titles(tables[0], label_columns[0]), place)
    others = sum(table.count for table in tables) - len(rows)
    skipped = f", and skipping {others:,} other rows" if others else ""
    return labelled, f"{taken}, for the texts in {text_titles}{skipped}."


def labels_for_model(inputs: InputFiles) -> tuple[LabelledTexts | None, Iterator[Fields], str]:
    """Return any labelled rows of the input, the texts of its other rows, and a line that says which were taken."""
    flags, table, task = inputs.flags, inputs.table, inputs.task
    assert table is not None
    if flags.ignore_labels:
        return None, inputs.texts(), f"Taking no labels from {table.name}."
    text_titles = _titles(table, inputs.columns)
    label_at = _find_labels_for(task, table, text_titles, flags)
    if not label_at:
        advice = "If it has some, name their column with --label-column."
        return None, inputs.texts(), f"Taking no labels from {table.name}. {advice}"
    _check_label_count([table], [label_at], flags)

    titles = _titles(table, label_at)
    choice = ColumnChoice(text_titles, titles, flags.label_separator, flags.missing_label)
    try:
        rows, _ = read_rows(table, task.spec, choice, classes=task.classes)
        with naming_rows(f"{table.name}, with {format_list(list(map(repr, titles)))} as the label"):
            labelled, _ = LabelledTexts.for_task(task, rows.field_values(), as_known(rows.labels, task.classes))
    except ValueError as error:
        raise ValueError(f"{error} To use none of the input's labels, pass --ignore-labels.") from error
    others = table.count - len(rows)
    asked = f"The LM may answer up to {min(others, flags.answers):,} of the other {others:,} rows."
    remark = f"{_describe(len(rows), titles, table.name)}. {asked if others else 'The LM answers no row.'}"
    return labelled, texts_in(table, inputs.columns, without=set(rows.numbers)), remark


def _find_labels_alone(table: Table, flags: Namespace) -> list[int]:
    """Find the label columns of a table that must have some."""
    if flags.label_column:
        return columns.label_columns(table, flags.label_column)
    found = _guess_labels(table, _text_names(flags) or ())
    if not found:
        raise ValueError(
            f"{table.name} has no obvious column of labels among {format_list(list(map(repr, table.columns)))}. Name "
            "it with --label-column. For an LM to answer the rows, give --examples, or a --model that was saved with "
            "its own."
        )
    return found


def _find_labels_for(task: Task, table: Table, text_titles: list[str], flags: Namespace) -> list[int]:
    """Find the columns that hold labels for a model's task, if there are any."""
    named = flags.label_column
    may_name_another_file = flags.examples or flags.calibration
    if named and (columns.has_columns(table, named) or not may_name_another_file):
        return columns.label_columns(table, named)
    if levels := stated_levels(table, None, task.spec.levels):
        return columns.label_columns(table, levels)
    found = _guess_labels(table, text_titles)
    cells = (row.cells[at] for row in table.rows() for at in found)
    sample = list(islice((cell for cell in cells if not is_blank(cell)), _SAMPLE_CELLS)) if found else []
    if not sample:
        return []
    titles = [plain(title) for title in _titles(table, found)]
    return found if all(map(_LABEL_TITLE.fullmatch, titles)) or _shows_classes(titles, sample, task) else []


def _guess_labels(table: Table, text_names: Sequence[str]) -> list[int]:
    """Return the columns that would be taken for the labels of examples, apart from any of earlier answers."""
    try:
        found = columns.label_columns(table, None, text_names)
    except ValueError:  # there is no obvious one
        return []
    return [at for at in found if not _ANSWER_TITLE.fullmatch(plain(table.columns[at]))]


def _shows_classes(titles: list[str], cells: list[Any], task: Task) -> bool:
    """Tell whether columns have the task's classes as their titles, or in some of their cells."""
    keys = set(map(label_key, task.classes))
    if len(titles) > 1 and keys.issuperset(map(label_key, titles)):
        return True
    # Any column may hold small numbers, or yes and no, so those count only under a usual title for labels.
    if not set(titles) <= set(columns.LABEL_NAMES):
        keys = {label_key(label) for label in task.classes if flag_of(label) is None and not str(label).isdigit()}
    for cell in cells:
        names = as_several(cell)
        if task.kind.multilabel and isinstance(cell, str):
            names += re.split(r"""[;|,\[\]'"]""", cell)
        if not keys.isdisjoint(map(label_key, names)):
            return True
    return False


def _check_label_count(tables: list[Table], label_columns: list[list[int]], flags: Namespace) -> None:
    """Refuse too many labelled rows, before any is kept in memory."""
    if sum(table.count for table in tables) <= MAX_ROWS:
        return
    count = 0
    for table, label_at in zip(tables, label_columns, strict=True):
        for row in without_markers(table, label_at, flags.missing_label).rows():
            count += not all(is_blank(row.cells[at]) for at in label_at)
            check_row_count(count)


def _text_names(flags: Namespace) -> list[str] | None:
    return flags.input_text_column or flags.text_column


def _titles(table: Table, found: Sequence[int]) -> list[str]:
    return [table.columns[at] for at in found]


def _describe(count: int, titles: list[str], place: str) -> str:
    return f"Taking the labels of {count:,} rows from {format_list(list(map(repr, titles)))} in {place}"
