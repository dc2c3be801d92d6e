"""The rows of a file that may be labelled, and the labels so far."""

import os
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchicl.data import columns
from batchicl.data.exports import RANDOM, ROW, is_labels_file
from batchicl.data.labelled import texts_of
from batchicl.data.reading import read_labelled, read_table, split_source
from batchicl.data.writing import FORMATS, batched, write_table
from batchicl.task.template import Fields
from batchicl.utils.files import put_in_place
from batchicl.utils.hashing import row_digest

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

    @classmethod
    def open(cls, flags: Namespace, verbatim: bool = False) -> "LabelsFile":
        path, source = Path(flags.output), split_source(flags.input)[0]
        if FORMATS.get(path.suffix.lower()) not in ("csv", "tsv", "jsonl") or not path.parent.is_dir():
            raise ValueError(f"Cannot write {path}: it must be a .jsonl, .csv or .tsv in an existing folder.")
        if path.exists() and os.path.exists(source) and path.samefile(source):
            raise ValueError(f"The output {path} would overwrite the input. Choose another name.")
        table = read_table(flags.input, flags.text_column or columns.TEXT_NAMES[:1], flags.encoding)
        found, kept = columns.text_columns(table, flags.text_column), dict[str, tuple[int, Fields]]()
        for part in batched(table.rows(), MAX_ROWS):
            pairs = ((row.number, tuple(texts_of(row, found, table, verbatim))) for row in reversed(part))
            kept = {row_digest(text): (number, text) for number, text in pairs if any(map(str.strip, text))} | kept
            kept = dict(sorted(kept.items())[:MAX_ROWS])
        if not kept:
            raise ValueError(f"{table.name} has no texts.")
        fields = [table.columns[at] for at in found] if len(found) > 1 else ["text"]
        return cls(path, fields, dict(kept.values()), records_in(path, fields))

    def text_of(self, record: Record) -> Fields:
        return tuple(str(record.get(name) or "") for name in self.fields)

    def new_record(self, row: int, is_random: bool) -> Record:
        return {ROW: row, **dict(zip(self.fields, self.texts[row], strict=True)), "label": None, RANDOM: is_random}

    def write(self, records: list[Record]) -> None:
        """They are on disk when this returns."""
        titles = list(
            dict.fromkeys([ROW, *self.fields, "label", RANDOM, *(key for record in records for key in record)])
        )
        draft, kind = self.path.with_name(f"{self.path.name}.partial"), FORMATS[self.path.suffix.lower()]
        write_table(draft, kind, titles, [], lambda: (list(map(record.get, titles)) for record in records))
        put_in_place(draft, self.path)
        self.records = records


def records_in(path: Path, fields: list[str]) -> list[Record]:
    if not path.exists() or not path.stat().st_size:
        return []
    table = read_labelled(path, [ROW, "label"])
    if not is_labels_file(table) or not set(fields) <= set(table.columns):
        raise ValueError(
            f"{path} is not a file of labels for these texts, so it is left alone. Choose another --output."
        )
    return [record for _, record in table.records()]
