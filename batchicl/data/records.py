"""JSON and JSON Lines."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from batchicl.data.table import Table

# One JSON document cannot be streamed, and takes several times its size in memory. The limit is a rough choice.
MAX_JSON_BYTES = 500_000_000
# Python recurses to read and to write JSON. This depth is a rough choice, well under its limit on recursion.
MAX_JSON_DEPTH = 100


def read_json(path: Path, encoding: str) -> Table:
    """Read JSON or JSON Lines, judging by content, since people put either in both .json and .jsonl files."""
    if _is_lines(path, encoding):
        return Table.of_records(str(path), "line", lambda: _without_spacy_pairs(_read_lines(path, encoding)))
    records = _read_document(path, encoding)
    return Table.of_records(str(path), "row", lambda: _without_spacy_pairs(enumerate(records, 1)))


def _without_spacy_pairs(records: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """Yield numbered records, turning spaCy's pairs of a text and its annotations into objects."""
    for number, record in records:
        if isinstance(record, list) and list(map(type, record)) == [str, dict]:
            text, annotations = record
            yield number, {"text": text, **annotations}
        else:
            yield number, record


def parse_json(text: str | bytes, path: Path, line: int | None = None) -> Any:
    """Parse a whole file or one line of it, with errors that name the place."""
    place = f"Line {line} of {path}" if line else path
    try:
        data = json.loads(text)
        level = [data]  # all values at one depth
        for _ in range(MAX_JSON_DEPTH + 1):
            containers = [value for value in level if isinstance(value, list | dict)]
            if not containers:
                return data
            level = [value for each in containers for value in (each.values() if isinstance(each, dict) else each)]
    except json.JSONDecodeError as error:
        place = f"Line {line or error.lineno} of {path}"
        raise ValueError(f"{place} is not valid JSON ({error.msg}). Mend or delete it.") from error
    except ValueError as error:  # bytes that are not text, or an integer of thousands of digits
        raise ValueError(f"{place} cannot be read as JSON ({error}).") from error
    except RecursionError:
        pass  # it is too deep even to parse
    raise ValueError(f"{place} nests lists or objects over {MAX_JSON_DEPTH} deep. Flatten them, or leave them out.")


def _is_lines(path: Path, encoding: str) -> bool:
    """Tell whether a file is JSON Lines, by whether its first line is a whole row. A .json file needs a second."""
    with path.open(encoding=encoding) as file:
        lines = filter(str.strip, file)
        first = next(lines, "").strip()
        second = next(lines, None)
    if not first:
        raise ValueError(f"{path} is empty.")
    is_object = first.startswith("{") and first.endswith("}")
    is_spacy_pair = first.startswith('["') and first.endswith("}]")
    return (is_object or is_spacy_pair) and (second is not None or path.suffix.lower() != ".json")


def _read_lines(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    with path.open(encoding=encoding) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield number, parse_json(line.strip(), path, number)


def _read_document(path: Path, encoding: str) -> list[Any]:
    """Return the rows of a file that is one JSON document."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{path} is over {MAX_JSON_BYTES // 10**6} MB of JSON. Save it as JSON Lines or Parquet.")
    data = parse_json(path.read_text(encoding=encoding), path)
    if isinstance(data, dict):
        return _rows_of_object(data, path)
    return data if isinstance(data, list) else [data]


def _rows_of_object(data: dict[str, Any], path: Path) -> list[Any]:
    """Return the rows of an object that holds a list of them, or a table as pandas writes it. Any other is one row."""
    lists = [key for key, value in data.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) > 1:
        raise ValueError(f"{path} has several lists of rows, {lists}. Save one of them by itself.")
    if lists:
        return data[lists[0]]
    if {"columns", "data"} <= set(data) <= {"columns", "data", "index"}:
        return _rows_under_titles(data["columns"], data["data"], path)

    values = list(data.values())
    if values and all(isinstance(value, dict) for value in values):
        if all(key.isdigit() for key in data):  # these are rows by their index
            return values
        # These are columns, and each has its cells by their rows' index.
        indices = dict.fromkeys(index for column in values for index in column)
        return [{title: column.get(index) for title, column in data.items()} for index in indices]
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(data, cells, strict=True)) for cells in zip(*values, strict=True)]
    return [data]


def _rows_under_titles(titles: Any, rows: Any, path: Path) -> list[Any]:
    """Return the rows that pandas writes with `orient="split"`."""
    are_lists = isinstance(titles, list) and isinstance(rows, list)
    if not are_lists or not all(isinstance(cells, list) and len(cells) <= len(titles) for cells in rows):
        raise ValueError(f'In {path}, "columns" must be a list of names, and "data" a list of rows of that length.')
    return [dict(zip(map(str, titles), cells, strict=False)) for cells in rows]
