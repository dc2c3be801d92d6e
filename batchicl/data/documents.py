"""Whole documents as rows, and several tables as one."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from batchicl.data.table import ExtraHeader, Row, Table
from batchicl.data.writing import unused_names
from batchicl.task.inputs import format_list
from batchicl.task.spelling import plain

FILE = "file"
"""This is the title of the column that names each row's file."""
DOCUMENT_SUFFIXES = (".txt", ".text", ".md")
# Files with these endings make a folder a data set, if they are no fewer than its documents.
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".arrow")
# A warning names this many files, so that it stays short. It is a rough choice, not tuned.
_LISTED_FILES = 3


def find_documents(folder: Path) -> list[Path]:
    """Return the documents in a folder and its subfolders, sorted by name. A data set's folder has none."""
    files = sorted(_list_files(folder))
    documents = [path for path in files if path.suffix.lower() in DOCUMENT_SUFFIXES and path.is_file()]
    table_count = sum(path.suffix.lower() in _TABLE_SUFFIXES for path in files)
    document_count = sum(path.stem.lower() not in ("readme", "license") for path in documents)
    if table_count >= document_count:
        return []
    others = sorted(path.name for path in set(files) - set(documents))
    if others:
        files_that = "1 file that is" if len(others) == 1 else f"{len(others):,} files that are"
        shown = format_list(others, _LISTED_FILES)
        warnings.warn(f"In {folder}, leaving out {files_that} not text ({shown}).", stacklevel=2)
    return documents


def _list_files(root: Path) -> Iterator[Path]:
    """Yield all that is neither hidden nor a folder. Linked folders are followed, and each folder is read once."""
    # A link to a folder above would lead back here, through all that lies beside this one.
    seen = set(root.resolve().parents)
    waiting = deque([root])
    while waiting:
        folder = waiting.popleft()
        real = folder.resolve()
        if real in seen:
            continue
        seen.add(real)
        try:
            paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        except PermissionError:
            warnings.warn(f"Leaving out {folder}, which you may not read.", stacklevel=2)
            continue
        for path in paths:
            if not path.is_dir():
                yield path
            elif path.is_symlink():  # links come last, so that a folder that is here too keeps its own name
                waiting.append(path)
            else:
                waiting.appendleft(path)


def read_documents(source: Path, paths: Sequence[Path], encoding_of: Callable[[Path], str]) -> Table:
    """Return a table with a row for each document. Line ends are kept, so that offsets count in the file's own text."""
    encodings = list(map(encoding_of, paths))
    root = source if source.is_dir() else source.parent

    def rows() -> Iterator[Row]:
        for number, (path, encoding) in enumerate(zip(paths, encodings, strict=True), 1):
            try:
                yield Row(number, [path.relative_to(root).as_posix(), path.read_bytes().decode(encoding)])
            except UnicodeError as error:
                raise ValueError(f"Cannot read {path} as {encoding} text. Save it as UTF-8.") from error

    return Table.scan(str(source), "row", [FILE, "text"], rows)


class _Part(NamedTuple):
    """A table that is being joined to others. Columns that have the same key become one column."""

    table: Table
    keys: list[int | str]
    """A text column's key is the index of its field, and any other column's key is its title."""

    @classmethod
    def of(cls, table: Table, text_at: list[int]) -> "_Part":
        names = unused_names(list(map(plain, table.columns)))
        return cls(table, [text_at.index(at) if at in text_at else name for at, name in enumerate(names)])

    def joined_cells(self, cells: list[Any], all_keys: Iterable[int | str]) -> list[Any]:
        """Return a row as the joined table has it: its file's name, and then its cell or None for each key."""
        cell_of = dict(zip(self.keys, cells, strict=False))  # an extra header has no cells for derived columns
        return [self.table.name, *map(cell_of.get, all_keys)]


def join_tables(tables: Sequence[tuple[Table, list[int]]]) -> tuple[Table, list[int]]:
    """Put tables one under another, with a first column that names each row's file.

    Each table comes with its text columns, and so does the result. A single table is returned as it is.
    """
    if len(tables) == 1:
        return tables[0]
    parts = [_Part.of(table, text_at) for table, text_at in tables]
    titles: dict[int | str, str] = {}
    for part in parts:
        for key, title in zip(part.keys, part.table.columns, strict=True):
            titles.setdefault(key, title)
    keys = list(titles)

    def rows() -> Iterator[Row]:
        all_cells = (part.joined_cells(row.cells, keys) for part in parts for row in part.table.rows())
        return (Row(number, cells) for number, cells in enumerate(all_cells, 1))

    name = " + ".join(part.table.name for part in parts)
    header = [*unused_names([FILE], list(titles.values())), *titles.values()]
    in_sources = {key for part in parts for key in part.table.without_derived(part.keys)}
    joined = replace(
        Table.scan(name, "row", header, rows, keep_all=True),
        extra_headers=tuple(_joined_extra_headers(parts, keys)),
        derived=frozenset(at for at, key in enumerate(keys, 1) if key not in in_sources),
        parts=tuple(part.table for part in parts),
    )
    _, first_text_at = tables[0]
    return joined, [1 + keys.index(field) for field in range(len(first_text_at))]


def _joined_extra_headers(parts: list[_Part], keys: list[int | str]) -> Iterator[ExtraHeader]:
    start = 0
    for part in parts:
        for rows_before, (number, cells) in part.table.extra_headers:
            yield ExtraHeader(start + rows_before, Row(number, part.joined_cells(cells, keys)))
        start += part.table.count
