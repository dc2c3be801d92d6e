"""Writing rows as they come, in bounded memory."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, time
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from zipfile import ZIP_DEFLATED, ZipFile

import pyarrow as pa
import pyarrow.parquet as pq

from batchicl.task.spelling import plain

FORMATS = {".csv": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet", ".xlsx": "xlsx"}
# Excel's limits.
SHEET_ROWS, SHEET_COLUMNS, CELL_CHARACTERS = 1_048_575, 16_384, 32_767
FIRST_SHEET_YEAR = 1900
ROW_GROUP = 4096
# Readers of Parquet refuse a schema that is nested very deep.
MAX_LIST_DEPTH = 16
# Arrow's own inference turns true into 1.0 beside a float, and 5 into a moment of 1970 beside a date.
_TYPES: list[tuple[set[str], pa.DataType]] = [
    (set(), pa.null()),
    ({"str"}, pa.string()),
    ({"bool"}, pa.bool_()),
    ({"int", "long"}, pa.int64()),
    ({"int", "float"}, pa.float64()),
    ({"date"}, pa.date32()),
    ({"datetime"}, pa.timestamp("us")),
    ({"time"}, pa.time64("us")),
    ({"timedelta"}, pa.duration("us")),
]
_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?[\d.,]*\d([eE][+-]?\d+)?%?\s*")

Item = TypeVar("Item")
CellRows = Callable[[], Iterable[list[Any]]]


class ColumnStyle(NamedTuple):
    """How Excel shows a column."""

    width: int
    """In characters."""
    number_format: str | None = None


def write_table(
    path: Path,
    kind: str,
    columns: Sequence[str],
    types: Sequence[pa.DataType | None],
    rows: CellRows,
    bom: bool = False,
    styles: Sequence[ColumnStyle] = (),
) -> None:
    """Write rows in the format `kind`. `types` are for Parquet, where None means to infer one from the cells.

    With a `bom`, Excel opens a CSV file as UTF-8. `styles` are for .xlsx, where they also keep the titles in view.
    """
    if kind == "xlsx":
        _write_sheet(path, columns, rows, styles)
        return
    if kind == "parquet":
        _write_parquet(path, unused_names(list(map(_encodable, columns))), types, rows)
        return
    # Half an emoji, which JSON input can hold, is written as the escape that it came as.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        if kind == "jsonl":
            keys = unused_names(columns)
            file.writelines(_json(dict(zip(keys, cells, strict=True))) + "\n" for cells in rows())
        else:
            if bom:
                file.write("\ufeff")
            writer = csv.writer(file, delimiter="\t" if kind == "tsv" else ",")
            writer.writerow(map(_inert, columns))
            writer.writerows(map(_inert, cells) for cells in rows())


def unused_names(names: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    """Make names unique by numbering them. They are compared with those `taken` without regard to case."""
    result: list[str] = []
    others = set(map(plain, taken))
    for name in names:
        choices = (name if number == 1 else f"{name}_{number}" for number in count(1))
        result.append(next(choice for choice in choices if choice not in result and plain(choice) not in others))
    return result


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def check_fits_sheet(rows: Iterable[list[Any]]) -> None:
    for number, cells in enumerate(rows, 1):
        if len(cells) > SHEET_COLUMNS:
            raise ValueError(f"An Excel sheet holds {SHEET_COLUMNS:,} columns, not {len(cells):,}. Write a .csv.")
        if number > SHEET_ROWS or any(len(_sheet_text(cell) or "") > CELL_CHARACTERS for cell in cells):
            raise ValueError(
                f"An Excel sheet holds {SHEET_ROWS:,} rows and {CELL_CHARACTERS:,} characters a cell, and row "
                f"{number:,} is past that. Write a .csv."
            )


def _write_sheet(path: Path, columns: Sequence[str], rows: CellRows, styles: Sequence[ColumnStyle]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.utils import get_column_letter
    from openpyxl.writer.excel import ExcelWriter

    check_fits_sheet([list(columns)])
    check_fits_sheet(rows())
    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    for number, style in enumerate(styles, 1):
        sheet.column_dimensions[get_column_letter(number)].width = style.width
    if styles:
        sheet.freeze_panes = "A2"
    number_formats = {at: style.number_format for at, style in enumerate(styles)}

    def as_cell(value: Any, number_format: str | None) -> Any:
        if value is None or value != value:
            return None
        if not _is_sheet_value(value):
            cell = WriteOnlyCell(sheet, _sheet_text(value))
            cell.data_type = "s"  # and never a formula
            return cell
        if number_format is None:
            return value
        cell = WriteOnlyCell(sheet, value)
        cell.number_format = number_format
        return cell

    for cells in chain([columns], rows()):
        sheet.append([as_cell(value, number_formats.get(at)) for at, value in enumerate(cells)])
    # After a failure `book.save` leaves the sheet and the archive open, and each prints a traceback when collected.
    sheet.close()
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        ExcelWriter(book, archive).save()


def _is_sheet_value(value: Any) -> bool:
    """Say whether Excel can hold this as a number, a date or a time. Anything else is written as text."""
    if isinstance(value, int | float):
        return abs(value) < 1e15  # Excel keeps 15 digits
    if isinstance(value, date) and value.year < FIRST_SHEET_YEAR:
        return False
    return isinstance(value, date | time) and not getattr(value, "tzinfo", None)


def _sheet_text(cell: Any) -> str | None:
    """With Excel's escapes for what XML cannot hold."""
    text = _text(cell)
    return text and _NOT_XML.sub(lambda sign: f"_x{ord(sign[0]):04X}_", text)


def _write_parquet(path: Path, names: list[str], known: Sequence[pa.DataType | None], rows: CellRows) -> None:
    found: dict[int, set[tuple[int, str]]] = {at: set() for at, kind in enumerate(known) if kind is None}
    for row in rows() if found else ():
        for at, kinds in found.items():
            kinds.update(_kinds(row[at]))
    types = [_exact_type(found[at]) or pa.string() if at in found else kind for at, kind in enumerate(known)]
    schema = pa.schema(zip(names, types, strict=True))
    with pq.ParquetWriter(path, schema) as writer:
        for batch in batched(rows(), ROW_GROUP):
            columns = zip(zip(*batch, strict=True), types, strict=True)
            arrays = [pa.array(map(_as_json, cells) if kind == pa.string() else cells, kind) for cells, kind in columns]
            writer.write_batch(pa.record_batch(arrays, schema=schema))


def _kinds(cell: Any, depth: int = 0) -> Iterator[tuple[int, str]]:
    """Yield the list depth and type name of a cell and of everything in it."""
    if isinstance(cell, list):
        yield depth, "list"
        for part in cell:
            yield from _kinds(part, depth + 1)
    elif type(cell) is int and abs(cell) > 2**53:  # which a float would round
        yield depth, "long" if -(2**63) <= cell < 2**63 else "other"
    elif cell is not None:
        yield depth, "other" if isinstance(cell, str) and cell != _encodable(cell) else type(cell).__name__


def _exact_type(kinds: set[tuple[int, str]], depth: int = 0) -> pa.DataType | None:
    """The Arrow type that changes no value, or None for mixed types and for JSON objects, whose keys may vary."""
    here = {kind for at, kind in kinds if at == depth}
    if here == {"list"} and depth < MAX_LIST_DEPTH:
        inner = _exact_type(kinds, depth + 1)
        return None if inner is None else pa.list_(inner)
    return next((exact for held, exact in _TYPES if here <= held), None)


def _as_json(cell: Any) -> str | None:
    return _json(cell) if isinstance(cell, bool) else _text(cell)


def _text(cell: Any) -> str | None:
    return None if cell is None else _encodable(_json(cell) if isinstance(cell, list | dict) else str(cell))


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _json(data: Any) -> str:
    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(part) for key, part in value.items()}
        if isinstance(value, list):
            return list(map(finite, value))
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(data), ensure_ascii=False, default=str)


def _inert(cell: Any) -> str | None:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula, except for signed numbers."""
    text = _text(cell)
    return "'" + text if text and _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def without_guard(cell: Any) -> Any:
    """Undoes `_inert`."""
    return cell[1:] if isinstance(cell, str) and cell.startswith("'") and _inert(cell[1:]) == cell else cell
