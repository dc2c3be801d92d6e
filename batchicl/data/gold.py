"""From a file of labelled rows to the gold rows on which models are scored."""

import re
from collections.abc import Mapping
from dataclasses import replace

from batchicl.data import columns
from batchicl.data.examples import ColumnChoice, name_rows, naming_rows, read_rows
from batchicl.data.labels_sheet import RANDOM
from batchicl.data.reading import read_labelled
from batchicl.data.table import Table
from batchicl.prediction.gold import Candidate, GoldRows, reading_task
from batchicl.task.spelling import label_key, plain
from batchicl.task.task import Task

# This matches the title of the column in which `batchicl predict` writes its answers.
_PREDICTION = re.compile(r"prediction(_\d+)?")


def read_gold(
    source: str, candidates: Mapping[str, Candidate], choice: ColumnChoice, encoding: str | None = None
) -> GoldRows:
    """Read the rows of a file or a data set that can judge all the candidates.

    A labels file's rows that were picked are left out, since they are harder than a random sample.
    """
    task = reading_task(candidates)
    titles = [*(choice.texts or ()), *(task.spec.columns or ()), *task.template.fields]
    table = read_labelled(source, columns.likely_header(titles, choice.labels), encoding)
    if not (choice.texts or table.kind):
        choice = choice._replace(texts=_saved_text_columns(table, [each.task for each in candidates.values()], task))

    classes = [label for candidate in candidates.values() for label in candidate.task.classes]
    has_like_classes = len(set(map(label_key, task.classes))) < len(task.classes)
    spec = replace(task.spec, schema=task.schema)
    rows, found = read_rows(table, spec, choice, merge_spellings=not has_like_classes, classes=classes)
    if not choice.labels:
        _refuse_predictions(table, found.labels)

    left_out = {"blank": table.count - len(rows)}
    if table.kind:
        picked = {number for number, record in table.records() if record[RANDOM] is False}
        left_out["picked"] = len(picked.intersection(rows.numbers))
        rows = rows.take(at for at, number in enumerate(rows.numbers) if number not in picked)
    names = table.row_names or name_rows(table, found.texts, set(rows.numbers))
    places = [names.get(number) or table.locate(number) for number in rows.numbers]
    with naming_rows(table.name, places):
        return GoldRows.read(candidates, rows.field_values(), rows.given_labels, places, left_out)


def _saved_text_columns(table: Table, tasks: list[Task], read_by: Task) -> list[str] | None:
    """Return the titles of the columns that the examples came from, if the table has them too."""
    width = len(read_by.template.fields)
    saved = [task.spec.columns or () for task in [*tasks, read_by]]
    present = [list(titles) for titles in saved if len(titles) == width and columns.has_columns(table, titles)]
    if len({frozenset(map(plain, titles)) for titles in present}) > 1:
        raise ValueError(
            f"The models learned from different columns of {table.name} ({present[0]} and {present[-1]}). "
            "Name the text for both with --text-column, or score each model by itself."
        )
    return present[-1] if present else None


def _refuse_predictions(table: Table, label_at: list[int]) -> None:
    """Refuse to take a model's own answers for the right ones, which would give it a perfect score."""
    for at in label_at:
        if _PREDICTION.fullmatch(plain(table.columns[at])):
            raise ValueError(
                f"In {table.name}, the column {table.columns[at]!r} seems to hold a model's answers. Name the column "
                "of right labels with --label-column. If you have corrected these answers, name this one."
            )
