"""Which rows of a summary's input came from the file that some checks were drawn from."""

import os
import re
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
import pandas as pd

from batchicl.app.summaries.checking.checks import count_earlier_copies, key_as_written, key_of
from batchicl.app.summaries.grouping.groups import MAX_GROUPS
from batchicl.data import columns
from batchicl.data.labelled import texts_of
from batchicl.data.labels_sheet import FILE, ROW, name_row
from batchicl.data.reading import read_table, split_source
from batchicl.data.table import Table
from batchicl.data.writing import without_guard
from batchicl.task.spelling import plain

# The column that names each row's file in the output of predict. It is numbered if its title was taken.
_FILE_COLUMN = re.compile(r"file(_\d+)?")


@dataclass(frozen=True)
class InputRows:
    """The rows of the input, as far as matching them to checks needs. Each array has an entry for every row."""

    name: str
    keys: np.ndarray
    written_keys: np.ndarray
    numbers: np.ndarray
    """The rows' numbers as a spreadsheet shows them, in each row's own file."""
    files: np.ndarray
    """Each row's place among the `file_names`."""
    file_names: list[str]
    parts: list[tuple[str, np.ndarray]]
    """The name and the rows of each input file, and of each file that predict has joined into one of those."""

    @classmethod
    def read(cls, table: Table, found: list[int]) -> "InputRows":
        """Read the keys and origins of a table's rows. `found` has the places of its text columns."""
        keys = np.zeros((2, table.count), np.uint64)
        for at, row in enumerate(table.rows()):
            text = tuple(texts_of(row, found, table))
            key = key_of(text)
            is_guarded = text != tuple(map(without_guard, text))
            keys[:, at] = key, (key_as_written(text) if is_guarded else key)
        inputs = table.parts or (table,)
        files = np.repeat(np.arange(len(inputs)), [each.count for each in inputs])
        parts = []
        for at, each in enumerate(inputs):
            rows = np.flatnonzero(files == at)
            parts += [(each.name, rows), *((name, rows[own]) for name, own in _find_joined_files(each))]
        numbers = np.fromiter((number for _, number in table.origins()), int)
        return cls(table.name, keys[0], keys[1], numbers, files, [each.name for each in inputs], parts)

    def name_row(self, row: int) -> str:
        """Name a row for a message, by its number and its file."""
        return name_row({ROW: self.numbers[row], FILE: self.file_names[self.files[row]]})


def _find_joined_files(table: Table) -> list[tuple[str, np.ndarray]]:
    joined = []
    for at in (at for at, title in enumerate(table.columns) if _FILE_COLUMN.fullmatch(plain(title))):
        members, names = pd.factorize(pd.Series([str(without_guard(row.cells[at])) for row in table.rows()]))
        if len(names) <= MAX_GROUPS:  # more are the names of documents
            joined += [(name, np.flatnonzero(members == number)) for number, name in enumerate(names)]
    return joined


class SourceFinder:
    """A finder of each source's rows among the input's. A name counts only if the checks' texts bear it out."""

    def __init__(self, rows: InputRows, encoding: str | None) -> None:
        self._rows = rows
        self._encoding = encoding
        self._on_disk: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._claimed = np.zeros(len(rows.keys), int)
        """The number of copies of each row's text that earlier sources have taken."""

    def find(self, source: str, text_columns: list[str], checked: Collection[int]) -> np.ndarray | None:
        """Return the source's rows, or None if nothing tells them. `checked` are keys that the input has."""
        keys = np.array(list(checked), np.uint64)
        parts = [(name, rows, np.isin(keys, self._rows.keys[rows]).mean()) for name, rows in self._rows.parts]
        namesakes = [
            (share, os.path.abspath(name) == os.path.abspath(source), -at)
            for at, (name, _, share) in enumerate(parts)
            if PurePath(name).name == PurePath(source).name and share > 0.5
        ]
        if namesakes:
            return parts[-max(namesakes)[2]][1]
        source_keys, rows = self._read_source(source, text_columns)
        if np.isin(keys, source_keys).mean() > 0.5:  # otherwise a later export has taken its name
            return rows
        holders = [rows for _, rows, share in parts if share == 1 and len(rows) < len(self._rows.keys)]
        return min(holders, key=len, default=None)

    def _read_source(self, source: str, text_columns: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the keys of the file as it is on disk now, and the input's rows that have them."""
        path = os.path.abspath(source)
        if path not in self._on_disk:
            keys = _read_keys(source, text_columns, self._encoding)
            self._on_disk[path] = keys, self._claim_rows(keys)
        return self._on_disk[path]

    def _claim_rows(self, source_keys: np.ndarray) -> np.ndarray:
        """Take as many copies of each text as the source has, and where possible those that no other source took."""
        keys = pd.Series(self._rows.keys)
        wanted = keys.map(pd.Series(source_keys).value_counts()).fillna(0).to_numpy(int)
        present = keys.map(keys.value_counts()).to_numpy(int)
        first = np.minimum(self._claimed, np.maximum(present - wanted, 0))
        self._claimed += wanted
        copies = count_earlier_copies(self._rows.keys).astype(int)
        return np.flatnonzero((first <= copies) & (copies < first + wanted))


def is_on_disk(source: str) -> bool:
    """Tell whether a source names a file that exists."""
    return bool(source) and os.path.exists(split_source(source)[0])


def _read_keys(source: str, text_columns: list[str], encoding: str | None) -> np.ndarray:
    """Return the keys of a source's rows.

    There are none if the file is gone or cannot be read, which must not stop a summary of another.
    """
    if not is_on_disk(source):
        return np.zeros(0, np.uint64)
    titles = text_columns or list(columns.TEXT_NAMES[:1])
    try:
        with warnings.catch_warnings(action="ignore"):  # the user did not ask for this file
            table = read_table(source, titles, encoding)
            found = columns.text_columns(table, titles)
            return np.fromiter((key_of(tuple(texts_of(row, found, table))) for row in table.rows()), np.uint64)
    except (ValueError, OSError):
        return np.zeros(0, np.uint64)
