"""Fields within a column of JSON objects, which are named by their path, as in `source.body` or `messages.0.text`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from batchicl.data.table import Row, Table
from batchicl.task.spelling import plain
from batchicl.utils.hashing import digest_of

_SAMPLE_ROWS = 200


def with_nested_fields(table: Table, names: Iterable[str]) -> Table:
    """Add a column for each name that is the path of a nested field. Outputs leave such columns out."""
    titles = list(map(plain, table.columns))
    found: dict[str, int] = {}
    for name in names:
        if plain(name) in (*titles, *map(plain, found)):
            continue
        for at in (at for at, title in enumerate(titles) if plain(name).startswith(f"{title}.")):
            if any(_look_up(titles[at], row.cells[at], plain(name)) is not None for row in table.rows()):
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
    """Return the paths of the texts and numbers within these columns' first rows, those with the longest first."""
    lengths: dict[str, int] = {}
    columns = list(columns)
    for row in islice(table.rows(), _SAMPLE_ROWS):
        for at in columns:
            for path, value in _walk(table.columns[at], _parse(row.cells[at])):
                if isinstance(value, str | int | float):
                    lengths[path] = lengths.get(path, 0) + len(str(value))
    return sorted(lengths, key=lambda path: -lengths[path])


def _look_up(title: str, cell: Any, path: str) -> Any:
    """Return None where the row lacks the field. A key may itself have a full stop, so the path is not split."""
    if title == path:
        return cell
    for key, value in _children(_parse(cell)):
        inner = f"{title}.{plain(key)}"
        if f"{path}.".startswith(f"{inner}.") and (found := _look_up(inner, value, path)) is not None:
            return found
    return None


def _walk(path: str, cell: Any) -> Iterator[tuple[str, Any]]:
    """Yield all that is nested in a cell, but for the items of a plain list, which is one value."""
    for key, value in _children(cell):
        if isinstance(cell, dict) or isinstance(value, dict):
            yield f"{path}.{key}", value
            yield from _walk(f"{path}.{key}", value)


def _children(cell: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(cell, dict):
        return cell.items()
    return enumerate(cell) if isinstance(cell, list) else ()


def _parse(cell: Any) -> Any:
    """A CSV file, such as the output of `predict`, has its objects as text."""
    if isinstance(cell, str) and cell.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell
