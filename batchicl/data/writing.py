"""Writing rows as they come, in bounded memory."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, time
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar
from zipfile import ZIP_DEFLATED, ZipFile

import pyarrow as pa
import pyarrow.parquet as pq

from batchicl.task.spelling import plain

FORMATS = {".csv": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet", ".xlsx": "xlsx"}

# These are Excel's limits. The rows are those under the header.
SHEET_ROWS = 1_048_575
SHEET_COLUMNS = 16_384
CELL_CHARACTERS = 32_767
FIRST_SHEET_YEAR = 1900
# Excel keeps 15 digits of a number, so from this size on a number is written as text.
_SHEET_NUMBER_LIMIT = 1e15

# A Parquet file is written in groups of this many rows, which bounds the memory. It is a rough choice, not tuned.
ROW_GROUP = 4096
# Readers of Parquet refuse a schema that is nested very deep, so deeper lists become JSON. It is a rough choice.
MAX_LIST_DEPTH = 16
# A float64 holds every integer up to the first size exactly, and an int64 holds those under the second.
_EXACT_FLOAT_LIMIT = 2**53
_INT64_LIMIT = 2**63
# A column gets the first Arrow type whose Python types include all of its own. A "long" is an int that a float would
# round. Arrow's own inference turns true into 1.0 beside a float, and 5 into a moment of 1970 beside a date.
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
# This matches a character that XML cannot hold, or an underscore that Excel would take for the start of an escape.
_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
# A spreadsheet may run a cell that starts like this as a formula.
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?[\d.,]*\d([eE][+-]?\d+)?%?\s*")

Item = TypeVar("Item")
CellRows = Callable[[], Iterable[list[Any]]]
"""A function that yields the cells of each row. Some formats call it twice."""


class ColumnStyle(NamedTuple):
    """How Excel shows a column."""

    width: int
    """The width is counted in characters."""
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
    elif kind == "parquet":
        _write_parquet(path, unused_names(list(map(_encodable, columns))), types, rows)
    elif kind == "jsonl":
        _write_json_lines(path, unused_names(columns), rows)
    else:
        _write_delimited(path, columns, rows, "\t" if kind == "tsv" else ",", bom)


def unused_names(names: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    """Make names unique by numbering them. They are compared with those `taken` without regard to case."""
    result: list[str] = []
    others = set(map(plain, taken))
    for name in names:
        choice = name
        number = 1
        while choice in result or plain(choice) in others:
            number += 1
            choice = f"{name}_{number}"
        result.append(choice)
    return result


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Yield the items in lists of this size. The last list may be shorter."""
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def check_fits_sheet(rows: Iterable[list[Any]]) -> None:
    """Refuse rows that are too many, too wide or too long for an Excel sheet."""
    for number, cells in enumerate(rows, 1):
        if len(cells) > SHEET_COLUMNS:
            raise ValueError(f"An Excel sheet holds {SHEET_COLUMNS:,} columns, not {len(cells):,}. Write a .csv.")
        if number > SHEET_ROWS or any(len(_sheet_text(cell) or "") > CELL_CHARACTERS for cell in cells):
            raise ValueError(
                f"An Excel sheet holds {SHEET_ROWS:,} rows and {CELL_CHARACTERS:,} characters a cell, and row "
                f"{number:,} is past that. Write a .csv."
            )


def _open_text(path: Path) -> TextIO:
    # Half an emoji, which JSON input can hold, is written as the escape that it came as.
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def _write_json_lines(path: Path, keys: list[str], rows: CellRows) -> None:
    with _open_text(path) as file:
        file.writelines(_json(dict(zip(keys, cells, strict=True))) + "\n" for cells in rows())


def _write_delimited(path: Path, columns: Sequence[str], rows: CellRows, delimiter: str, bom: bool) -> None:
    with _open_text(path) as file:
        if bom:
            file.write("\N{BYTE ORDER MARK}")
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(_with_guard, columns))
        writer.writerows(map(_with_guard, cells) for cells in rows())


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
        if value is None or value != value:  # only NaN differs from itself
            return None
        if not _is_sheet_value(value):
            cell = WriteOnlyCell(sheet, _sheet_text(value))
            cell.data_type = "s"  # so that it is never taken for a formula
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
    """Tell whether Excel can hold this as a number, a date or a time. Anything else is written as text."""
    if isinstance(value, int | float):
        return abs(value) < _SHEET_NUMBER_LIMIT
    if isinstance(value, date) and value.year < FIRST_SHEET_YEAR:
        return False
    return isinstance(value, date | time) and not getattr(value, "tzinfo", None)


def _sheet_text(cell: Any) -> str | None:
    """Return a cell as text, with Excel's escapes for what XML cannot hold."""
    text = _text(cell)
    if not text:
        return text
    return _NOT_XML.sub(lambda sign: f"_x{ord(sign[0]):04X}_", text)


def _write_parquet(path: Path, names: list[str], known: Sequence[pa.DataType | None], rows: CellRows) -> None:
    types = _infer_types(known, rows)
    schema = pa.schema(zip(names, types, strict=True))
    with pq.ParquetWriter(path, schema) as writer:
        for batch in batched(rows(), ROW_GROUP):
            columns = zip(*batch, strict=True)
            arrays = [_as_array(cells, arrow_type) for cells, arrow_type in zip(columns, types, strict=True)]
            writer.write_batch(pa.record_batch(arrays, schema=schema))


def _infer_types(known: Sequence[pa.DataType | None], rows: CellRows) -> list[pa.DataType]:
    """Fill in the types that are not known, in one pass over the rows. A column of mixed types becomes text."""
    found: dict[int, set[tuple[int, str]]] = {at: set() for at, given in enumerate(known) if given is None}
    if found:
        for row in rows():
            for at, kinds in found.items():
                kinds.update(_kinds(row[at]))
    types = list(known)
    for at, kinds in found.items():
        types[at] = _exact_type(kinds) or pa.string()
    return types


def _kinds(cell: Any, depth: int = 0) -> Iterator[tuple[int, str]]:
    """Yield the list depth and type name of a cell and of everything in it. What Arrow cannot hold is "other"."""
    if isinstance(cell, list):
        yield depth, "list"
        for part in cell:
            yield from _kinds(part, depth + 1)
    elif type(cell) is int and abs(cell) > _EXACT_FLOAT_LIMIT:
        yield depth, "long" if -_INT64_LIMIT <= cell < _INT64_LIMIT else "other"
    elif isinstance(cell, str) and cell != _encodable(cell):
        yield depth, "other"
    elif cell is not None:
        yield depth, type(cell).__name__


def _exact_type(kinds: set[tuple[int, str]], depth: int = 0) -> pa.DataType | None:
    """Return the Arrow type that changes no value, or None for mixed types and for objects, whose keys may vary."""
    here = {kind for at, kind in kinds if at == depth}
    if here == {"list"} and depth < MAX_LIST_DEPTH:
        inner = _exact_type(kinds, depth + 1)
        return None if inner is None else pa.list_(inner)
    return next((exact for held, exact in _TYPES if here <= held), None)


def _as_array(cells: Sequence[Any], arrow_type: pa.DataType) -> pa.Array:
    if arrow_type == pa.string():
        return pa.array(map(_parquet_text, cells), arrow_type)
    return pa.array(cells, arrow_type)


def _parquet_text(cell: Any) -> str | None:
    """Return a cell for a Parquet column of text, where booleans are spelled as in JSON."""
    return _json(cell) if isinstance(cell, bool) else _text(cell)


def _text(cell: Any) -> str | None:
    """Return a cell as text, with lists and objects as JSON. None stays None."""
    if cell is None:
        return None
    return _encodable(_json(cell) if isinstance(cell, list | dict) else str(cell))


def _encodable(text: str) -> str:
    """Replace what UTF-8 cannot encode, such as half an emoji, by its escape."""
    return text.encode(errors="backslashreplace").decode()


def _json(data: Any) -> str:
    """Return data as JSON, with null for NaN and the infinities, which JSON lacks."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(part) for key, part in value.items()}
        if isinstance(value, list):
            return list(map(finite, value))
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(data), ensure_ascii=False, default=str)


def _with_guard(cell: Any) -> str | None:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula, except for signed numbers."""
    text = _text(cell)
    if text and _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        return "'" + text
    return text


def without_guard(cell: Any) -> Any:
    """Remove the apostrophe that `write_table` puts before a formula in a CSV file. Other cells stay unchanged."""
    if isinstance(cell, str) and cell.startswith("'") and _with_guard(cell[1:]) == cell:
        return cell[1:]
    return cell
