"""Whole documents as rows, and several tables as one."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from batchicl.data.table import ExtraHeader, Row, Table
from batchicl.data.writing import unused_names
from batchicl.task.inputs import format_list
from batchicl.task.spelling import plain

FILE = "file"
DOCUMENT_SUFFIXES = (".txt", ".text", ".md")
# Files with these endings make a folder a data set, if they are no fewer than its documents.
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".arrow")


def find_documents(folder: Path) -> list[Path]:
    """In it and its subfolders, by name. None, if it is a data set."""
    files = sorted(_list_files(folder))
    documents = [path for path in files if path.suffix.lower() in DOCUMENT_SUFFIXES and path.is_file()]
    tables = sum(path.suffix.lower() in _TABLE_SUFFIXES for path in files)
    if tables >= sum(path.stem.lower() not in ("readme", "license") for path in documents):
        return []
    if others := sorted(path.name for path in {*files} - {*documents}):
        files_that = "1 file that is" if len(others) == 1 else f"{len(others):,} files that are"
        warnings.warn(f"In {folder}, leaving out {files_that} not text ({format_list(others, 3)}).", stacklevel=2)
    return documents


def _list_files(root: Path) -> Iterator[Path]:
    """Yield all that is neither hidden nor a folder. Linked folders are followed, and each folder is read once."""
    # A link to a folder above would lead back here, through all that lies beside this one.
    seen = set(root.resolve().parents)
    waiting = deque([root])
    while waiting:
        folder = waiting.popleft()
        if (real := folder.resolve()) in seen:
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
    """A row for each, with its line ends as they are, so that offsets count in the file's own text."""
    encodings = list(map(encoding_of, paths))
    root = source if source.is_dir() else source.parent

    def rows() -> Iterator[Row]:
        for number, (path, encoding) in enumerate(zip(paths, encodings, strict=True), 1):
            try:
                yield Row(number, [path.relative_to(root).as_posix(), path.read_bytes().decode(encoding)])
            except UnicodeError as error:
                raise ValueError(f"Cannot read {path} as {encoding} text. Save it as UTF-8.") from error

    return Table.scan(str(source), "row", [FILE, "text"], rows)


def join_tables(tables: Sequence[tuple[Table, list[int]]]) -> tuple[Table, list[int]]:
    """One after another, behind a column that names each row's file. Each comes with its text columns."""
    if len(tables) == 1:
        return tables[0]
    titles = dict[Any, str]()
    keyed = []
    for table, found in tables:
        names = unused_names(list(map(plain, table.columns)))
        keyed.append(keys := [found.index(at) if at in found else name for at, name in enumerate(names)])
        titles |= {key: title for key, title in zip(keys, table.columns, strict=True) if key not in titles}

    def joined_cells(table: Table, keys: list[Any], cells: list[Any]) -> list[Any]:
        cell_of = dict(zip(keys, cells, strict=False))  # an extra header has no cells for derived columns
        return [table.name, *(cell_of.get(key) for key in titles)]

    parts = [(table, keys) for (table, _), keys in zip(tables, keyed, strict=True)]

    def rows() -> Iterator[Row]:
        cells = (joined_cells(table, keys, row.cells) for table, keys in parts for row in table.rows())
        return (Row(number, row) for number, row in enumerate(cells, 1))

    extra_headers = []
    start = 0
    for table, keys in parts:
        for rows_before, (number, cells) in table.extra_headers:
            extra_headers.append(ExtraHeader(start + rows_before, Row(number, joined_cells(table, keys, cells))))
        start += table.count
    in_sources = {key for table, keys in parts for key in table.without_derived(keys)}
    derived = frozenset(at for at, key in enumerate(titles, 1) if key not in in_sources)
    header = [*unused_names([FILE], list(titles.values())), *titles.values()]
    joined = Table.scan(" + ".join(table.name for table, _ in tables), "row", header, rows, keep_all=True)
    joined = replace(
        joined, extra_headers=tuple(extra_headers), derived=derived, parts=tuple(table for table, _ in tables)
    )
    return joined, [1 + list(titles).index(field) for field in range(len(tables[0][1]))]
