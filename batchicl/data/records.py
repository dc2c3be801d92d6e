"""JSON and JSON Lines."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from batchicl.data.table import Table, Unit

# One JSON document cannot be streamed, and takes several times its size in memory.
MAX_JSON_BYTES = 500_000_000
# Python recurses to read and to write JSON.
MAX_JSON_DEPTH = 100

Records = Callable[[], Iterator[tuple[int, Any]]]


def read_json(path: Path, encoding: str) -> Table:
    """Read JSON or JSON Lines, judging by content, since people put either in both .json and .jsonl files."""
    unit: Unit = "line" if _is_lines(path, encoding) else "row"
    records = (lambda: _lines(path, encoding)) if unit == "line" else _document(path, encoding)
    return Table.of_records(str(path), unit, lambda: ((number, _from_spacy(record)) for number, record in records()))


def _from_spacy(record: Any) -> Any:
    """Its training data has pairs of a text and its annotations."""
    is_pair = isinstance(record, list) and list(map(type, record)) == [str, dict]
    return {"text": record[0], **record[1]} if is_pair else record


def parse_json(text: str | bytes, path: Path, line: int | None = None) -> Any:
    """Parse a whole file or one line of it, with errors that name the place."""
    place = f"Line {line} of {path}" if line else path
    try:
        level = [data := json.loads(text)]
        for _ in range(MAX_JSON_DEPTH + 1):
            if not (nested := [part for part in level if isinstance(part, list | dict)]):
                return data
            level = [part for each in nested for part in (each.values() if isinstance(each, dict) else each)]
    except json.JSONDecodeError as error:
        place = f"Line {line or error.lineno} of {path}"
        raise ValueError(f"{place} is not valid JSON ({error.msg}). Mend or delete it.") from error
    except ValueError as error:  # bytes that are not text, or an integer of thousands of digits
        raise ValueError(f"{place} cannot be read as JSON ({error}).") from error
    except RecursionError:
        pass
    raise ValueError(f"{place} nests lists or objects over {MAX_JSON_DEPTH} deep. Flatten them, or leave them out.")


def _is_lines(path: Path, encoding: str) -> bool:
    with path.open(encoding=encoding) as file:
        lines = filter(str.strip, file)
        first = next(lines, "").strip()
        second = next(lines, None)
    if not first:
        raise ValueError(f"{path} is empty.")
    is_row = first[0] + first[-1] == "{}" or (first.startswith('["') and first.endswith("}]"))
    return is_row and (second is not None or path.suffix.lower() != ".json")


def _lines(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    with path.open(encoding=encoding) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield number, parse_json(line.strip(), path, number)


def _document(path: Path, encoding: str) -> Records:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{path} is over {MAX_JSON_BYTES // 10**6} MB of JSON. Save it as JSON Lines or Parquet.")
    data = parse_json(path.read_text(encoding=encoding), path)
    if isinstance(data, dict):
        data = _unwrap(data, path)
    return lambda: enumerate(data if isinstance(data, list) else [data], 1)


def _unwrap(data: dict[str, Any], path: Path) -> list[Any]:
    """The rows of an object that holds a list of them, or that holds columns as pandas writes them."""
    values = list(data.values())
    lists = [key for key, value in data.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) > 1:
        raise ValueError(f"{path} has several lists of rows, {lists}. Save one of them by itself.")
    if lists:
        return data[lists[0]]
    if {"columns", "data"} <= set(data) <= {"columns", "data", "index"}:
        titles, rows = data["columns"], data["data"]
        if not isinstance(rows, list) or not all(
            isinstance(r, list) and len(r) <= len(titles) for r in [titles, *rows]
        ):
            raise ValueError(f'In {path}, "columns" must be a list of names, and "data" a list of rows of that length.')
        return [dict(zip(map(str, titles), cells, strict=False)) for cells in rows]
    if values and all(isinstance(value, dict) for value in values):
        if all(key.isdigit() for key in data):  # rows by their index
            return values
        indices = {index: None for column in values for index in column}
        return [{key: column.get(index) for key, column in data.items()} for index in indices]
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(data, cells, strict=True)) for cells in zip(*values, strict=True)]
    return [data]
