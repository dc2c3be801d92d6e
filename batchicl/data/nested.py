"""Fields within a column of JSON objects, which are named by their path, as in `source.body` or `messages.0.text`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from batchicl.data.table import SAMPLE_ROWS, Row, Table
from batchicl.task.spelling import plain
from batchicl.utils.hashing import digest_of

# A message offers this many nested fields to choose from, so that it stays short. It is a rough choice, not tuned.
LISTED_FIELDS = 8


def with_nested_fields(table: Table, names: Iterable[str]) -> Table:
    """Add a column for each name that is the path of a nested field. Outputs leave such columns out."""
    titles = list(map(plain, table.columns))
    found: dict[str, int] = {}  # for each name, the column that holds its field
    for name in names:
        path = plain(name)
        if path in titles or path in map(plain, found):
            continue
        for at, title in enumerate(titles):
            if not path.startswith(f"{title}."):
                continue
            if any(_look_up(title, row.cells[at], path) is not None for row in table.rows()):
                found[name] = at
    if not found:
        return table
    paths = [(at, plain(name)) for name, at in found.items()]

    def rows() -> Iterator[Row]:
        for number, cells in table.rows():
            yield Row(number, [*cells, *(_look_up(titles[at], cells[at], path) for at, path in paths)])

    return replace(
        table,
        columns=[*table.columns, *found],
        rows=rows,
        digest=digest_of(table.digest, *found),
        derived=table.derived | set(range(len(titles), len(titles) + len(found))),
    )


def find_nested_fields(table: Table, columns: Iterable[int]) -> list[str]:
    """Return the paths of the texts and numbers within these columns' first rows, with the longest values first."""
    lengths: dict[str, int] = {}
    columns = list(columns)
    for row in islice(table.rows(), SAMPLE_ROWS):
        for at in columns:
            for path, value in _walk(table.columns[at], _parse(row.cells[at])):
                if isinstance(value, str | int | float):
                    lengths[path] = lengths.get(path, 0) + len(str(value))
    return sorted(lengths, key=lambda path: -lengths[path])


def _look_up(title: str, cell: Any, path: str) -> Any:
    """Return the value at a path within a cell, or None. A key may have a full stop, so the path is not split."""
    if title == path:
        return cell
    for key, value in _children(_parse(cell)):
        inner = f"{title}.{plain(key)}"
        if f"{path}.".startswith(f"{inner}."):
            found = _look_up(inner, value, path)
            if found is not None:
                return found
    return None


def _walk(path: str, cell: Any) -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of all that is nested in a cell. A list of plain values counts as one value."""
    for key, value in _children(cell):
        if isinstance(cell, dict) or isinstance(value, dict):
            yield f"{path}.{key}", value
            yield from _walk(f"{path}.{key}", value)


def _children(cell: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(cell, dict):
        return cell.items()
    return enumerate(cell) if isinstance(cell, list) else ()


def _parse(cell: Any) -> Any:
    """Parse a cell that holds JSON, since a CSV file, such as the output of `predict`, has its objects as text."""
    if isinstance(cell, str) and cell.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell
