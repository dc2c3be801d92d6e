"""The task and the table that the flags of `batchicl predict` describe."""

import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from batchicl.aggregators.reader.aggregator import check_size
from batchicl.cli.flags import model_options, template_of
from batchicl.data import columns
from batchicl.data.labelled import labelled_rows, texts_of
from batchicl.data.reading import read_table
from batchicl.data.table import Table, plain
from batchicl.fingerprint import digest_of
from batchicl.options import LoadOptions
from batchicl.saved.source import Source
from batchicl.task.inputs import composed, listed
from batchicl.task.options import TaskOptions
from batchicl.task.task import Task
from batchicl.task.template import Template, as_given
from batchicl.task.traffic import sample_of


@dataclass(frozen=True)
class Inputs:
    source: Source
    task: Task
    table: Table
    columns: list[int]
    """Of the table, for each of the template's fields."""

    @property
    def examples_digest(self) -> str:
        return digest_of(sorted(zip(self.task.texts, self.task.labels, strict=True)))

    @property
    def summary(self) -> str:
        """So that a wrong guess at the columns is seen at once."""
        classes, titles = self.task.classes, [self.table.columns[at] for at in self.columns]
        learned = f"{len(classes)} classes ({listed(classes, 6)})"
        ignored = (
            f" Ignoring boilerplate such as {self.task.boilerplate.longest()!r:.80}." if self.task.boilerplate else ""
        )
        return f"Learned {learned} from {len(self.task)} examples. Classifying {titles}.{ignored}"

    @classmethod
    def read(cls, flags: Namespace) -> "Inputs":
        source = Source.find(flags.model, LoadOptions(**model_options(flags)))
        task, titles = _from_file(flags, source.saved_task) if flags.examples else _from_saved(flags, source)
        if task.kind != "classification":
            raise ValueError(f"{flags.model} is saved for generation, and this command classifies. Use it in Python.")
        table, found = _unlabelled_table(flags.input, flags, titles)
        for row in table.rows():  # a bad cell shows now, not in the night
            texts_of(row, found, table)
        if flags.unlabelled:
            other, at = (
                (table, found)
                if flags.unlabelled == flags.input
                else _unlabelled_table(flags.unlabelled, flags, titles)
            )
            sample = sample_of(tuple(composed(text) for text in texts_of(row, at, other)) for row in other.rows())
            task = Task(task.texts, task.labels, task.options, unlabelled=sample)
        return cls(source, task, table, found)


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


def _from_saved(flags: Namespace, source: Source) -> tuple[Task, list[str]]:
    if (task := source.task()) is None:
        raise ValueError(f"Name a file of labelled rows with --examples, since {flags.model} holds none.")
    texts = [as_given(task.template.fields, text) for text in task.texts]
    task = Task(texts, task.labels, _wording(flags), task.record(), unlabelled=task.unlabelled)
    return task, list(task.template.fields)


def _from_file(flags: Namespace, saved: dict[str, Any] | None) -> tuple[Task, list[str]]:
    """The task, and the titles of its text columns."""
    template = template_of(flags) or (saved and saved["template"])
    fields, named = list(Template(template).fields) if template else [], flags.text_column
    wanted = [*(named or fields), columns.TEXT_NAMES[0], flags.label_column or columns.LABEL_NAMES[0]]
    table = read_table(flags.examples, wanted, flags.encoding)
    fields, found, label = columns.example_columns(table, fields, named, flags.label_column)
    with _blaming(table.name):
        check_size(table.count, 0)
    texts, labels = labelled_rows(table, found, label)
    if saved and saved["classes"]:
        labels = _as_saved(labels, saved["classes"])
    with _blaming(f"{table.name}, with {table.columns[label]!r} as the label"):
        check_size(table.count, len(set(labels)))
        task = Task([as_given(fields, text) for text in texts], labels, _wording(flags), saved, warnings.warn)
    task.warn_of_contradictions(f"{table.name}, {table.unit}", [row.number for row in table.rows()])
    return task, [table.columns[at] for at in found]


def _as_saved(labels: list[Any], classes: list[Any]) -> list[Any]:
    """A CSV file has "1" or "TRUE" for a saved model's 1 or True."""
    own = {plain(label): label for label in classes} | {label: label for label in classes}
    if any(label in own or plain(label) in own for label in labels):
        new = str if isinstance(classes[0], bool) else type(classes[0])
        with suppress(ValueError):
            found = [own.get(label, own.get(plain(label))) for label in labels]
            found = [new(str(label)) if known is None else known for label, known in zip(labels, found, strict=True)]
            if len(set(map(type, found))) == 1:
                return found
    warnings.warn(f"These labels are not the saved model's {classes[:8]}, so its wording is not used.", stacklevel=2)
    return labels


def _wording(flags: Namespace) -> TaskOptions:
    return TaskOptions(instruction=flags.instruction, template=template_of(flags), list_labels=flags.list_labels)


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In {place}: {error}") from error
