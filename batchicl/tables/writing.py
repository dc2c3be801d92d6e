"""Writing rows as they come, in bounded memory."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from batchicl.tables.table import plain

FORMATS = {".csv": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
ROW_GROUP = 4096
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?[\d.,]*\d([eE][+-]?\d+)?%?\s*")

Item = TypeVar("Item")
Rows = Callable[[], Iterable[list[Any]]]


def write_table(path: Path, kind: str, columns: Sequence[str], types: Sequence[pa.DataType | None], rows: Rows) -> None:
    """`types` are for Parquet, and None where the cells must show them."""
    if kind == "parquet":
        _write_parquet(path, unused_names(columns), types, rows)
        return
    # Half an emoji, which JSON input can hold, is written as the escape that it came as.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        if kind == "jsonl":
            keys = unused_names(columns)
            file.writelines(_json(dict(zip(keys, cells, strict=True))) + "\n" for cells in rows())
        else:
            writer = csv.writer(file, delimiter="\t" if kind == "tsv" else ",")
            writer.writerow(map(_inert, columns))
            writer.writerows(map(_inert, cells) for cells in rows())


def unused_names(names: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    """Each name, numbered if need be. Letter case does not tell apart a name and one that is `taken`."""
    result: list[str] = []
    others = set(map(plain, taken))
    for name in names:
        choices = (name if number == 1 else f"{name}_{number}" for number in count(1))
        result.append(next(choice for choice in choices if choice not in result and plain(choice) not in others))
    return result


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def _write_parquet(path: Path, names: list[str], known: Sequence[pa.DataType | None], rows: Rows) -> None:
    types = [pa.null() if kind is None else kind for kind in known]
    for batch in batched(rows(), ROW_GROUP) if None in known else ():
        for at, cells in enumerate(zip(*batch, strict=True)):
            if known[at] is None and types[at] != pa.string():
                types[at] = _widened(types[at], cells)
    schema = pa.schema(zip(names, types, strict=True))
    with pq.ParquetWriter(path, schema) as writer:
        for batch in batched(rows(), ROW_GROUP):
            columns = zip(zip(*batch, strict=True), types, strict=True)
            arrays = [pa.array(map(_text, cells) if kind == pa.string() else cells, kind) for cells, kind in columns]
            writer.write_batch(pa.record_batch(arrays, schema=schema))


def _widened(kind: pa.DataType, cells: Sequence[Any]) -> pa.DataType:
    """A type for these cells too. A column of mixed types becomes text, and so do JSON objects, whose keys may vary."""
    try:
        schemas = [pa.schema([("", each)]) for each in (kind, pa.array(cells).type)]
        kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pa.ArrowException, OverflowError, UnicodeError):
        return pa.string()
    return pa.string() if "struct" in str(kind) else kind


def _text(cell: Any) -> str | None:
    if cell is None:
        return None
    return (_json(cell) if isinstance(cell, list | dict) else str(cell)).encode(errors="backslashreplace").decode()


def _json(data: Any) -> str:
    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(part) for key, part in value.items()}
        if isinstance(value, list):
            return list(map(finite, value))
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(data), ensure_ascii=False, default=str)


def _inert(cell: Any) -> str | None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. Signed numbers do not."""
    text = _text(cell)
    return "'" + text if text and _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
