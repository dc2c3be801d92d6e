"""JSON and JSON Lines."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from batchicl.tables.table import Row, Table

# One JSON document cannot be streamed, and takes several times its size in memory.
MAX_JSON_BYTES = 500_000_000

Records = Callable[[], Iterator[tuple[int, Any]]]


def read_json(path: Path, encoding: str) -> Table:
    """Whichever the name says: people put either kind in both .json and .jsonl files."""
    records = (lambda: _lines(path, encoding)) if _is_lines(path, encoding) else _document(path, encoding)
    keys = list({key: None for number, record in records() for key in _checked(record, number, path)})
    return Table.scan(
        str(path), keys, lambda: (Row(number, list(map(record.get, keys))) for number, record in records() if record)
    )


def _checked(record: Any, number: int, path: Path) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f'Row {number} of {path} is not an object. Write each row like {{"text": "..."}}.')
    return record


def _is_lines(path: Path, encoding: str) -> bool:
    with path.open(encoding=encoding) as file:
        lines = filter(str.strip, file)
        first, second = next(lines, "").strip(), next(lines, None)
    if not first:
        raise ValueError(f"{path} is empty.")
    return first.startswith("{") and first.endswith("}") and (second is not None or path.suffix.lower() != ".json")


def _lines(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    with path.open(encoding=encoding) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield number, _parse(line.strip(), path, number)


def _document(path: Path, encoding: str) -> Records:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{path} is over {MAX_JSON_BYTES // 10**6} MB of JSON. Save it as JSON Lines or Parquet.")
    data = _parse(path.read_text(encoding=encoding), path, 1)
    if isinstance(data, dict):
        data = _unwrapped(data, path)
    return lambda: enumerate(data if isinstance(data, list) else [data], 1)


def _unwrapped(data: dict[str, Any], path: Path) -> list[Any]:
    """The rows of an object that holds a list of them, or that holds columns as pandas writes them."""
    values = list(data.values())
    lists = [key for key, value in data.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) > 1:
        raise ValueError(f"{path} has several lists of rows, {lists}. Save one of them by itself.")
    if lists:
        return data[lists[0]]
    if {"columns", "data"} <= set(data) <= {"columns", "data", "index"}:
        return [dict(zip(data["columns"], cells, strict=False)) for cells in data["data"]]
    if values and all(isinstance(value, dict) for value in values):
        if all(key.isdigit() for key in data):  # rows by their index
            return values
        return [{key: column.get(index) for key, column in data.items()} for index in values[0]]
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(data, cells, strict=True)) for cells in zip(*values, strict=True)]
    return [data]


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"Line {line} of {path} is not valid JSON ({error.msg}). Mend or delete it.") from error
