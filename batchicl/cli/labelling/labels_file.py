"""The rows of a file that may be labelled, and the labels so far."""

import os
import warnings
from argparse import Namespace
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchicl.data import columns
from batchicl.data.examples import ColumnChoice, read_examples, read_rows
from batchicl.data.labelled import texts_of
from batchicl.data.labels_sheet import (
    CHECKSUM,
    COLUMN,
    KIND,
    LABEL,
    LABEL_KINDS,
    RANDOM,
    ROW,
    checksum_of,
    is_labels_file,
)
from batchicl.data.reading import read_labelled, read_table, split_source
from batchicl.data.table import is_blank
from batchicl.data.writing import FORMATS, batched, unused_names, write_table
from batchicl.task.kinds import KINDS
from batchicl.task.spec import TaskSpec
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.utils.files import drafting, hold_lock
from batchicl.utils.hashing import text_digest

# More than a model takes as examples, with room to choose among.
MAX_ROWS = 16_000

Record = dict[str, Any]


@dataclass
class LabelsFile:
    """It is written whole after each change, so it is always a plain file of examples."""

    path: Path
    fields: list[str]
    texts: dict[int, Fields]
    """A sample of the input by its row numbers, in an order that depends on content alone."""
    records: list[Record]
    titles: dict[str, str]
    """By the records' keys, since the user's own columns may have blank or repeated titles."""
    kind: str | None
    column: str | None
    """The title of a lone text column in the input, unless that is `text`."""

    @classmethod
    def open(cls, flags: Namespace, verbatim: bool = False) -> "LabelsFile":
        path = Path(flags.output)
        source = split_source(flags.input)[0]
        if path.exists() and os.path.exists(source) and path.samefile(source):
            raise ValueError(f"The output {path} would overwrite the input. Choose another name.")
        named = flags.text_column or _remembered_columns(path)
        table = read_table(flags.input, named or columns.TEXT_NAMES[:1], flags.encoding)
        named = flags.text_column or (named if columns.has_columns(table, named) else None)
        found = columns.text_columns(table, named)
        kept = dict[str, tuple[int, Fields]]()
        for part in batched(table.rows(), MAX_ROWS):
            pairs = ((row.number, tuple(texts_of(row, found, table, verbatim))) for row in reversed(part))
            kept = {text_digest(text): (number, text) for number, text in pairs if any(map(str.strip, text))} | kept
            kept = dict(sorted(kept.items())[:MAX_ROWS])
        if not kept:
            raise ValueError(f"{table.name} has no texts.")
        fields = [table.columns[at] for at in found] if len(found) > 1 else ["text"]
        records, titles, kind = read_records(path, fields)
        if flags.kind and kind not in (None, flags.kind) and any(record[LABEL] for record in records):
            raise ValueError(f"{path} has labels for {kind}. Leave out --kind, or choose another --output.")
        column = table.columns[found[0]] if len(found) == 1 and table.columns[found[0]] != "text" else None
        return cls(path, fields, dict(kept.values()), records, titles, flags.kind or kind, column)

    def text_of(self, record: Record) -> Fields:
        return tuple(str(record.get(name) or "") for name in self.fields)

    def original_text(self, record: Record) -> Fields:
        """As the input has it, where a spreadsheet has changed it since."""
        row = str(record[ROW]).strip()
        text = self.texts.get(int(row)) if row.isdigit() else None
        return text if text and checksum_of(text) == record.get(CHECKSUM) else self.text_of(record)

    def new_record(self, row: int, is_random: bool) -> Record:
        text = dict(zip(self.fields, self.texts[row], strict=True))
        record = {ROW: row, **text, LABEL: None, RANDOM: is_random, CHECKSUM: checksum_of(self.texts[row])}
        return record | ({COLUMN: self.column} if self.column else {})

    def read_task(self, instruction: str | None = None, separator: str | None = None) -> Task | None:
        """None until there are two classes, or one of spans."""
        if not self.records:
            return None
        table = read_labelled(self.path, [ROW, LABEL])
        spec = TaskSpec("spans" if self.kind == "spans" else None, instruction)
        choice = ColumnChoice(self.fields, LABEL, separator)
        labels = read_rows(table, spec, choice)[0].labels
        kind = KINDS[self.kind or "classification"]
        if len({name for label in labels for name in kind.names_in(label)}) < 2 - kind.has_spans:
            return None
        return read_examples(table, spec, choice)

    def write(self, records: list[Record]) -> None:
        """They are on disk when this returns."""
        if self.kind:
            records = [record | {KIND: self.kind} if _is_ours(record.get(KIND)) else record for record in records]
        keys = [*self.titles, ROW, *self.fields, LABEL, RANDOM, *(key for record in records for key in record)]
        keys = list(dict.fromkeys(keys))
        header = list(map(self.titles.get, keys, keys))
        kind = FORMATS[self.path.suffix.lower()]
        with drafting(self.path) as draft:
            write_table(draft, kind, header, [], lambda: (list(map(record.get, keys)) for record in records), bom=True)
        self.records = records


def _remembered_columns(path: Path) -> list[str]:
    with warnings.catch_warnings(action="ignore"):  # it is read again
        records, titles, _ = read_records(path, [])
    fields = list(titles.values())[1 : list(titles).index(LABEL)] if titles else []
    return fields if len(fields) > 1 else [str(record[COLUMN]) for record in records if record.get(COLUMN)][-1:]


def _is_ours(kind: Any) -> bool:
    """Rather than a note in a column of the user's that has this title."""
    return is_blank(kind) or kind in LABEL_KINDS


def lock_labels(output: str) -> AbstractContextManager[None]:
    path = Path(output)
    if FORMATS.get(path.suffix.lower()) not in ("csv", "tsv", "jsonl") or not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: it must be a .jsonl, .csv or .tsv in an existing folder.")
    return hold_lock(Path(f"{path}.lock"), f"Another process is labelling into {path}. End that first.")


def read_records(path: Path, fields: list[str]) -> tuple[list[Record], dict[str, str], str | None]:
    """With the titles, and any kind that the file states."""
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
