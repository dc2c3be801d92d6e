"""The rows of a file that may be labelled, and the labels so far."""

import json
import os
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batchicl.app.common.class_list import Classes, classes_path
from batchicl.app.summaries.checking.checks import draw_order, key_of
from batchicl.app.summaries.earlier_answers import EarlierAnswers, has_answers
from batchicl.app.summaries.topics.clusters import Topic
from batchicl.data import columns
from batchicl.data.examples import ColumnChoice, read_corrections, read_examples, read_rows
from batchicl.data.labelled import texts_of
from batchicl.data.labels_sheet import (
    CHECK,
    CHECKSUM,
    COLUMN,
    DRAWN,
    FILE,
    KIND,
    LABEL,
    LABEL_KINDS,
    OWN_COLUMNS,
    RANDOM,
    ROW,
    STATUS,
    checksum_of,
    input_columns,
    is_labels_file,
)
from batchicl.data.reading import read_labelled, read_table, split_source
from batchicl.data.table import Row, Table, is_blank
from batchicl.data.writing import FORMATS, batched, unused_names, write_table
from batchicl.task.inputs import MAX_CLASSES
from batchicl.task.kinds import KINDS
from batchicl.task.spec import TaskSpec
from batchicl.task.task import Task, text_key
from batchicl.task.template import Fields
from batchicl.utils.files import drafting, hold_lock

# So many rows of the input are kept. That is more than a model takes as examples, with room to choose among.
MAX_ROWS = 16_000
# So many rows can be drawn for checking. It is a rough choice, far above what a summary needs.
MAX_CHECKS = 5_000

Record = dict[str, Any]


class InputRow(NamedTuple):
    """One distinct text of the input."""

    text: Fields
    naming: Record
    """The cells that tell which row it is."""
    copies: int = 1
    """How many rows of the input have this text."""


@dataclass
class LabelsFile:
    """A file of labels, with the input's rows that may be added to it.

    The file is written whole after each change, so it is always a plain file of examples.
    """

    path: Path
    fields: list[str]
    rows: dict[str, InputRow]
    """A sample of the input by its texts' digests, in an order that depends on content alone."""
    mode: int
    """The most permissions that the file may have, since it holds the input's texts."""
    draws: list[str] | None = None
    """The digests of the rows in the order of drawing, if this is a file of checks. A text's copies come again."""
    kind: str | None = None
    classes: Classes = field(default_factory=Classes)
    records: list[Record] = field(default_factory=list)
    titles: dict[str, str] = field(default_factory=dict)
    """The columns' titles by the records' keys, since the user's own columns may have blank or repeated titles."""
    content: bytes = b""
    """The file's bytes as they were last read or written."""
    text_columns: list[str] | None = None
    """The titles of the input's texts, where the user has named them, now or in an earlier run."""
    model_classes: list[str] = field(default_factory=list)
    """The classes of the saved model. For checks without one, they are those of the answers in the input."""
    taught_rows: dict[str, InputRow] = field(default_factory=dict)
    """The rows that a teacher labelled for the saved model, by their texts' digests. The sample may lack them."""

    @classmethod
    def open(cls, flags: Namespace, verbatim: bool = False, known: Task | None = None) -> "LabelsFile":
        """Read the input and any labels so far. `known` is the task of a saved model that the labels are for."""
        path = Path(flags.output)
        source = split_source(flags.input)[0]
        is_local = os.path.exists(source)
        if path.exists() and is_local and path.samefile(source):
            raise ValueError(f"The output {path} would overwrite the input. Choose another name.")
        chosen = flags.text_column or _remembered_columns(path)
        saved_columns = known.spec.columns if known is not None else None
        named = chosen or list(saved_columns or ())
        table = read_table(flags.input, named or columns.TEXT_NAMES[:1], flags.encoding)
        named = flags.text_column or (named if columns.has_columns(table, named) else None)
        found = columns.text_columns(table, named)
        titles = [table.columns[at] for at in found]
        fields = unused_names(titles, OWN_COLUMNS) if len(found) > 1 else ["text"]
        origin = {FILE: os.path.relpath(flags.input, path.parent) if is_local else flags.input}
        if titles != fields:
            origin[COLUMN] = "\t".join(titles)
        mode = 0o666
        if is_local:  # only those who may read the input may read its texts here
            mode = (os.stat(source).st_mode & 0o666) | 0o600
        drawn = _draw_checks(table, found) if flags.check else None
        numbers = getattr(flags, "rows", None)
        if numbers:
            rows = _take_rows(table, found, origin, numbers)
        else:
            size = table.count if getattr(flags, "like", None) else MAX_ROWS
            rows = _sample_rows(table, found, verbatim, origin, size, drawn)
        file = cls(path, fields, rows, mode, drawn, text_columns=named if chosen else None)
        file._read_earlier_labels(flags)
        file._settle_task(flags, table, known)
        if known is not None and known.has_taught_examples and not flags.check:
            file.taught_rows = _find_taught_rows(table, found, origin, known)
        return file

    def _read_earlier_labels(self, flags: Namespace) -> None:
        """Read what the file holds already, and refuse flags that contradict it."""
        path = self.path
        self.reload()
        if any((record.get(DRAWN) == CHECK) != bool(flags.check) for record in self.records):
            remedy = "Choose another --output" if flags.check else "Add --check, or choose another --output"
            raise ValueError(f"Checks are kept apart from other labels, and {path} has the other sort. {remedy}.")
        self.classes = Classes.read_beside(path)
        if flags.kind and self.kind not in (None, flags.kind) and any(record[LABEL] for record in self.records):
            raise ValueError(f"{path} has labels for {self.kind}. Leave out --kind, or choose another --output.")

    def _settle_task(self, flags: Namespace, table: Table, known: Task | None) -> None:
        """Settle the kind of task, and the model's classes. Refuse a saved model of another kind."""
        saved_kind = known.kind.name if known is not None else None
        self.kind = flags.kind or self.kind or self.classes.kind or saved_kind
        if known is not None:
            self.model_classes = list(map(str, known.classes))
        elif flags.check:
            self._take_classes_of_answers(table, getattr(flags, "prediction_column", None))
        if known is not None and (self.kind, len(self.fields)) != (saved_kind, len(known.template.fields)):
            saved_task = f"{known.kind} of {list(known.template.fields)}"
            raise ValueError(f"{flags.model} is for {saved_task}, and {self.path} is not.")
        if flags.check and self.kind == "spans":
            raise ValueError("--check is for one label or several, and not for spans.")

    def _take_classes_of_answers(self, table: Table, column: str | None) -> None:
        """If the input is the output of predict, its checks are to have the same classes and kind."""
        if not (column or has_answers(table)):
            return
        answers = EarlierAnswers.read(table, column)
        if len(answers.classes) <= MAX_CLASSES:  # more are a column of the user's own
            self.model_classes = list(map(str, answers.classes))
            self.kind = self.kind or ("multi_label" if answers.multilabel else "classification")

    def reload(self) -> bool:
        """Take in what another program has written to the file, and tell whether anything has changed."""
        content = self.path.read_bytes() if self.path.exists() else b""
        if content == self.content:
            return False
        if not content:  # as for a moment while an editor saves it
            raise ValueError(f"{self.path} is gone, or empty.")
        self.records, self.titles, kind = read_records(self.path, self.fields)
        self.kind = self.kind or kind
        self.content = content
        return True

    def text_of(self, record: Record) -> Fields:
        """Return a record's text as the labels file has it."""
        return tuple(str(record.get(name) or "") for name in self.fields)

    def key_of(self, record: Record) -> str:
        """Return the digest of a record's text, which is its key in `rows`."""
        return _digest(self.text_of(record))

    def original_text(self, record: Record) -> Fields:
        """Return a record's text as the input has it, even if a spreadsheet has changed it since."""
        return self._by_checksum.get(record.get(CHECKSUM)) or self.text_of(record)

    @cached_property
    def _by_checksum(self) -> dict[str | None, Fields]:
        return {checksum_of(row.text): row.text for row in [*self.rows.values(), *self.taught_rows.values()]}

    def new_record(self, key: str, is_random: bool) -> Record:
        """Return a record with no label for one of the input's rows, or of the teacher's."""
        text, naming, _ = self.taught_rows.get(key) or self.rows[key]
        fields = dict(zip(self.fields, text, strict=True))
        record = {ROW: None, **fields, LABEL: None, RANDOM: is_random, **naming, CHECKSUM: checksum_of(text)}
        return record | {RANDOM: True, DRAWN: CHECK, STATUS: None} if self.draws else record

    def find_new_topics(self, chooser: Any, task: Task | None) -> list[Topic]:
        """Ask a `RowChooser` for the topics that none of the task's classes fits. Their indices are into `rows`."""
        rows = list(self.rows.values())
        with_copies = np.repeat(np.arange(len(rows)), [row.copies for row in rows])
        skipped = list(map(self.original_text, self.records))
        return [
            replace(topic, rows=with_copies[topic.rows].tolist(), to_label=with_copies[topic.to_label].tolist())
            for topic in chooser.find_new_topics([rows[at].text for at in with_copies], task, skipped)
        ]

    def read_task(
        self, instruction: str | None = None, separator: str | None = None, known: Task | None = None
    ) -> Task | None:
        """Return the labels so far as a task, added to the examples of any `known` task.

        Without a known task, the result is None until there are two classes and two rows. For spans, one of each is
        enough.
        """
        if all(is_blank(record[LABEL]) for record in self.records):
            return known
        table = read_labelled(self.path, [ROW, LABEL])
        spec = TaskSpec("spans" if self.kind == "spans" else None, instruction)
        choice = ColumnChoice(self.fields, LABEL, separator)
        labels = read_rows(table, spec, choice)[0].labels
        kind = KINDS[self.kind or "classification"]
        names = {name for label in labels for name in kind.names_in(label)}
        if known is not None:
            return read_corrections(table, known, choice, names)
        needed = 1 if kind.has_spans else 2
        if min(len(names), len(labels)) < needed:
            return None
        return read_examples(table, spec, choice)

    def write(self, records: list[Record]) -> None:
        """Replace the file's records. They are on disk when this returns."""
        if self.kind:
            records = [record | {KIND: self.kind} if _is_ours(record.get(KIND)) else record for record in records]
        keys = [*self.titles, ROW, *self.fields, LABEL, RANDOM, *(key for record in records for key in record)]
        keys = list(dict.fromkeys(keys))
        header = list(map(self.titles.get, keys, keys))
        kind = FORMATS[self.path.suffix.lower()]
        with drafting(self.path, self.mode) as draft:
            write_table(draft, kind, header, [], lambda: (list(map(record.get, keys)) for record in records), bom=True)
            content = draft.read_bytes()
        self.records = records
        self.content = content

    def write_classes(self, classes: Classes) -> None:
        """Keep the classes in their file beside the labels, if they have changed."""
        if classes != self.classes:
            with drafting(classes_path(self.path), self.mode) as draft:
                draft.write_text(json.dumps(asdict(classes), indent=1))
            self.classes = classes


@lru_cache(maxsize=2 * MAX_ROWS)  # every record's is needed at every answer
def _digest(text: Fields) -> str:
    return text_key(text)


def _draw_checks(table: Table, found: list[int]) -> list[str]:
    keys = np.fromiter((key_of(tuple(texts_of(row, found, table))) for row in table.rows()), np.uint64)
    place_of = {row: place for place, row in enumerate(draw_order(keys)[:MAX_CHECKS].tolist())}
    rows = sorted((place_of[at], row) for at, row in enumerate(table.rows()) if at in place_of)
    return [_digest(tuple(texts_of(row, found, table))) for _, row in rows]


def _sample_rows(
    table: Table, found: list[int], verbatim: bool, origin: Record, size: int, drawn: list[str] | None
) -> dict[str, InputRow]:
    """Return the first row of up to `size` distinct texts, or of each text that was `drawn`, by their keys."""
    name = _row_namer(table, found, origin)
    kept: dict[str, InputRow] = {}
    for part in batched(table.rows(), max(size, 1)):
        for row in part:
            text = tuple(texts_of(row, found, table, verbatim))
            if not any(map(str.strip, text)):
                continue
            key = text_key(text)
            if key in kept:
                kept[key] = kept[key]._replace(copies=kept[key].copies + 1)
            else:
                kept[key] = InputRow(text, name(row))
        # The sample is cut back after each part, which bounds memory.
        kept = {key: kept[key] for key in drawn or sorted(kept)[:size] if key in kept}
    if not kept:
        raise ValueError(f"{table.name} has no texts.")
    return kept


def _take_rows(table: Table, found: list[int], origin: Record, numbers: Sequence[int]) -> dict[str, InputRow]:
    """Take the rows with these numbers, in that order. Copies of a text are one row."""
    wanted = set(numbers)
    by_number = {row.number: row for row in table.rows() if row.number in wanted}
    if lacking := [number for number in numbers if number not in by_number]:
        raise ValueError(f"{table.name} has no {table.list_rows(lacking)}. Number rows as a spreadsheet shows them.")
    if empty := [number for number in numbers if not any(texts_of(by_number[number], found, table))]:
        raise ValueError(f"{table.name} has no text in {table.list_rows(empty)}.")
    name = _row_namer(table, found, origin)
    taken: dict[str, InputRow] = {}
    for row in (by_number[number] for number in numbers):
        text = tuple(texts_of(row, found, table))
        taken.setdefault(_digest(text), InputRow(text, name(row)))
    return taken


def _find_taught_rows(table: Table, found: list[int], origin: Record, task: Task) -> dict[str, InputRow]:
    """Return the texts that a teacher labelled, each named by its first row. One that the table lacks has no number.

    They are spelled as the task has them, so that an answer replaces the teacher's label.
    """
    examples = zip(task.texts, task.origins, strict=True)
    taught = {text_key(text): text for text, example_origin in examples if example_origin.is_taught}
    name = _row_namer(table, found, origin)
    namings: dict[str, Record] = {}
    for row in table.rows():
        key = text_key(texts_of(row, found, table))
        if key in taught:
            namings.setdefault(key, name(row))
    # With the same cells as any other row, such a text keeps the columns of the labels file in their order.
    unnumbered = dict.fromkeys(name(next(iter(table.rows())))) | origin
    return {key: InputRow(text, namings.get(key, unnumbered)) for key, text in taught.items()}


def _row_namer(table: Table, found: list[int], origin: Record) -> Callable[[Row], Record]:
    """Return a function that gives the cells which tell a row from the others."""
    ids = [at for at in columns.naming_columns(table) if at not in found]
    titles = unused_names([table.columns[at] for at in ids], (*OWN_COLUMNS, "text"))
    return lambda row: {ROW: row.number, **dict(zip(titles, texts_of(row, ids, table), strict=True)), **origin}


def _remembered_columns(path: Path) -> list[str]:
    with warnings.catch_warnings(action="ignore"):  # it is read again
        if not read_records(path, [])[0]:
            return []
        return input_columns(read_labelled(path, [ROW, LABEL]))


def _is_ours(kind: Any) -> bool:
    """Tell whether a cell states the kind of task or is blank, and so is no note in a user's column of that title."""
    return is_blank(kind) or kind in LABEL_KINDS


def lock_labels(output: str) -> AbstractContextManager[None]:
    """Check the path of a labels file, and return a lock that keeps other processes from writing to it."""
    path = Path(output)
    if FORMATS.get(path.suffix.lower()) not in ("csv", "tsv", "jsonl") or not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: it must be a .jsonl, .csv or .tsv in an existing folder.")
    return hold_lock(Path(f"{path}.lock"), f"Another process is labelling into {path}. End that first.")


def read_records(path: Path, fields: list[str]) -> tuple[list[Record], dict[str, str], str | None]:
    """Return a labels file's records, its columns' titles by the records' keys, and any kind that it states."""
    if not path.exists() or not path.stat().st_size:
        return [], {}, None
    table = read_labelled(path, [ROW, LABEL])
    if not is_labels_file(table) or not set(fields) <= set(table.columns):
        raise ValueError(
            f"{path} is not a file of labels for these texts, so it is left alone. Choose another --output."
        )
    keys = unused_names(table.columns)
    records = [dict(zip(keys, row.cells, strict=True)) for row in table.rows()]
    return records, dict(zip(keys, table.columns, strict=True)), table.kind if table.kind in LABEL_KINDS else None
