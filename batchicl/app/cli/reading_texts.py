"""The unlabelled texts that a command's flags name: the rows to answer, and real texts to learn from."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from batchicl.app.cli.flags import prior_of
from batchicl.data import columns
from batchicl.data.documents import join_tables
from batchicl.data.labelled import texts_in, texts_of
from batchicl.data.labels_input import find_input
from batchicl.data.reading import read_table
from batchicl.data.table import Table
from batchicl.data.typed_labels import with_typed_keys
from batchicl.task.inputs import as_text
from batchicl.task.spelling import compose
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.task.unlabelled import sample_of, sample_unlabelled

# Of a data set, the first of these splits that it has is read as unlabelled rows.
_SPLITS = ("test", "validation", "train")


def stream_texts(table: Table, found: list[int]) -> Iterator[Fields]:
    """Yield each row's text as a predictor reads it. `found` has the places of the text columns."""
    return (tuple(compose(as_text(text)) for text in texts_of(row, found, table)) for row in table.rows())


def read_input(flags: Namespace, task: Task | None) -> tuple[Table, list[int]]:
    """Read and check the input files. Return them as one table, with the places of its text columns."""
    parts = [_read_texts(name, flags, task) for name in flags.input]
    for table, found in parts:
        for row in table.rows():  # so that a bad cell shows now, and not hours into a job
            texts_of(row, found, table)
    return join_tables(parts)


def with_domain(task: Task, flags: Namespace, is_student: bool, table: Table | None, found: list[int]) -> Task:
    """Give the task the flags' prior, unlabelled texts and off-topic texts.

    `table` is the input, with its text columns `found`. It is not read again if a flag names the same file.
    """
    unlabelled_file = None if flags.unlabelled == "none" else flags.unlabelled
    domain: dict[str, Any] = {}
    if flags.prior:
        domain["prior"] = with_typed_keys(prior_of(flags), task.classes)
    elif is_student and unlabelled_file and task.kind.single_label:
        domain["prior"] = "unlabelled"  # a student can learn nothing else from unlabelled texts

    def read_sample(name: str, flag: str, sample: Callable[[Iterable[Fields]], Sequence[Fields]]) -> Sequence[Fields]:
        source = (table, found) if table and [name] == flags.input else _read_texts(name, flags, task)
        texts = sample(texts_in(*source))
        if not texts:
            raise ValueError(f"{name} has no texts. Leave out {flag}, or name another file.")
        return texts

    if unlabelled_file:
        domain["unlabelled"] = read_sample(unlabelled_file, "--unlabelled", sample_unlabelled)
    if flags.off_topic:
        domain["off_topic"] = read_sample(flags.off_topic, "--off-topic", sample_of)
    if flags.unlabelled == "none":
        task = replace(task, unlabelled=(), unlabelled_summary=None)
    return task.with_domain(**domain, reading_time=flags.reading_time)


def with_texts_of_file(task: Task, flags: Namespace, table: Table | None, found: list[int]) -> Task:
    """Give new examples more unlabelled texts: those of the input, or else of the file that they were chosen from."""
    if not (flags.examples and task.kind.has_classes) or task.unlabelled_summary:
        return task
    if table is None:
        source = find_input(flags.examples)
        if source:
            table, found = _read_texts(source, flags, task)
    texts = sample_unlabelled(texts_in(table, found)) if table else []
    if set(texts) <= set(task.texts):
        return task
    return task.with_domain([*task.unlabelled, *texts])


def _read_texts(name: str, flags: Namespace, task: Task | None) -> tuple[Table, list[int]]:
    """Read a table of unlabelled rows. Return it with the places of the columns that match the examples' texts."""
    if task is None:
        fields = titles = flags.text_column or ["text"]
    else:
        fields = list(task.template.fields)
        titles = list(task.spec.columns or fields)
    # --text-column is about the file of examples, if there is one.
    named = flags.input_text_column or (None if flags.examples else flags.text_column)
    if named and len(named) != len(titles):
        raise ValueError(f"Give one --input-text-column for each of {titles}.")
    table = read_table(name, named or [*titles, *fields, columns.TEXT_NAMES[0]], flags.encoding, _SPLITS)
    if not named:
        present = (names for names in (titles, fields) if columns.has_columns(table, names))
        # A single text column can be guessed. Several cannot, so they are asked for by their titles.
        named = next(present, titles if len(titles) > 1 else None)
    return table, columns.text_columns(table, named, flag="--input-text-column")
