"""The files of real texts that a command's flags name: the input, unlabelled rows and calibration rows."""

from argparse import Namespace
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from batchicl.cli.example_files import blaming, keyed, sample_from
from batchicl.cli.flags import prior_of
from batchicl.data import columns
from batchicl.data.documents import join_tables
from batchicl.data.labelled import as_known, labelled_rows, texts_of
from batchicl.data.labels_sheet import NONE_FITS, RANDOM, STATUS, is_labels_file
from batchicl.data.reading import read_labelled, read_table
from batchicl.data.table import Table, is_blank
from batchicl.prediction.calibration import CalibrationSet
from batchicl.task.inputs import as_text
from batchicl.task.spelling import composed, flag_of
from batchicl.task.task import Task
from batchicl.task.template import Fields


class Traffic(NamedTuple):
    task: Task
    """With any unlabelled texts, off-topic texts and prior."""
    table: Table | None
    """The rows to answer, for a command that has some."""
    columns: list[int]
    """Of the table, for each of the template's fields."""
    calibration: CalibrationSet | None
    """Of the flag. A saved model's own is not in here."""

    @classmethod
    def read(cls, flags: Namespace, task: Task, titles: list[str], trained: Collection[str]) -> "Traffic":
        """`titles` are the examples' text columns, and `trained` has the digests of the texts that were trained on."""
        table, found = None, list[int]()
        if flags.input:
            parts = [unlabelled_table(name, flags, titles) for name in flags.input]
            for table, found in parts:
                for row in table.rows():  # a bad cell shows now, not in the night
                    texts_of(row, found, table)
            table, found = join_tables(parts)
        traffic: dict[str, Any] = {"prior": keyed(prior_of(flags), task.classes)} if flags.prior else {}
        for key in ("unlabelled", "off_topic"):
            if name := getattr(flags, key):
                other = (table, found) if table and [name] == flags.input else unlabelled_table(name, flags, titles)
                traffic[key] = sample_from(*other)
                if not traffic[key]:
                    raise ValueError(f"{name} has no texts. Leave out --{key.replace('_', '-')}, or name another file.")
        if traffic:
            task = task.changed(**traffic)
        return cls(task, table, found, calibration_from(flags, task, titles, trained) if flags.calibration else None)

    def texts(self) -> Iterator[Fields]:
        """Of the table, as a predictor reads them."""
        assert self.table is not None
        return (
            tuple(composed(as_text(text)) for text in texts_of(row, self.columns, self.table))
            for row in self.table.rows()
        )

    @property
    def reading(self) -> str:
        """So that a wrong guess at the columns is seen at once."""
        return f" Reading {[self.table.columns[at] for at in self.columns]}." if self.table else ""


def calibration_from(flags: Namespace, task: Task, titles: list[str], trained: Collection[str]) -> CalibrationSet:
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
