"""Excel workbooks."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.xml.functions import iterparse

from batchicl.data.columns import TEXT_NAMES
from batchicl.data.header import SAMPLE_ROWS, find_header, header_row
from batchicl.data.table import Row, Table, failing_as, is_blank
from batchicl.task.spelling import plain

# In a number format: quoted text, an escaped letter, spacing, a colour or locale, or any one character.
_FORMAT_PART = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]|.')


def read_sheet(path: Path, sheet: str | None, likely_names: Collection[str]) -> Table:
    with _workbook(path) as book:
        samples = {each.title: list(islice(_rows(each), SAMPLE_ROWS)) for each in book.worksheets}
    headers = {title: find_header(sample, likely_names) for title, sample in samples.items() if sample}
    if not headers:
        raise ValueError(f"{path} is empty.")
    with_text = [
        title
        for title, header in headers.items()
        if header.has_likely_name or any(plain(cell) in TEXT_NAMES for cell in samples[title][header.position].cells)
    ]
    likely = [sheet] if sheet else with_text or list(headers)
    if len(likely) > 1 or likely[0] not in headers:
        raise ValueError(f"{path} has the sheets {list(headers)}. Choose one, as in '{path}@{next(iter(headers))}'.")
    (title,) = likely
    position = headers[title].position
    titles = header_row(samples[title], headers[title], str(path), "row").cells

    with _workbook(path) as book:
        merged, uncomputed = _hidden_cells(book[title])
    if uncomputed:
        raise ValueError(
            f"In {path}, the formula in {uncomputed} has never been computed. Open the workbook, and save it again."
        )

    def rows() -> Iterator[Row]:
        above: dict[int, tuple[int, Any]] = {}  # for each column, a merged value and the last row that it covers
        with _workbook(path) as book:
            for number, cells in islice(_rows(book[title]), position + 1, None):
                above |= {at: (last, cells[at]) for at, last in merged.get(number, ()) if at < len(cells)}
                above = {at: pair for at, pair in above.items() if pair[0] >= number}
                cells += [None] * (max(above, default=-1) + 1 - len(cells))
                yield Row(number, [above[at][1] if at in above else cell for at, cell in enumerate(cells)])

    return Table.scan(str(path), "row", ["" if cell is None else str(cell) for cell in titles], rows)


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    """Open a workbook and report damage for as long as it is open, since sheets are parsed as rows are read."""
    with failing_as(f"{path} is not an xlsx workbook, or is damaged or has a password. Save it again."):
        reader = ExcelReader(path, read_only=True, data_only=True)
        with closing(reader.archive):
            reader.read()
            for sheet, part in reader.parser.find_sheets():
                if part.target not in reader.valid_files:  # which `load_workbook` passes over in silence
                    raise ValueError(f"The sheet {sheet.name!r} is missing.")
            yield reader.wb


def _hidden_cells(sheet: Any) -> tuple[dict[int, list[tuple[int, int]]], str | None]:
    """Cells that look filled, and that openpyxl's streaming reader gives as empty.

    For each row, the column and the last row of the merges that start in it; and the first formula with no value.
    """
    merged = defaultdict(list)
    with sheet._get_source() as source:  # noqa: SLF001
        for _, element in iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                column, first, _, last = range_boundaries(element.get("ref"))
                merged[first].append((column - 1, last))
            elif tag == "c" and element.find("{*}f") is not None:
                if not element.findtext("{*}v") and element.get("t") not in ("str", "inlineStr"):
                    return {}, element.get("r", "a cell")
            elif tag == "row":
                element.clear()
    return merged, None


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs record a wrong size, which would drop rows
    for number, row in enumerate(sheet.iter_rows(), 1):
        if not all(map(is_blank, cells := list(map(_value, row)))):
            yield Row(number, cells)


def _value(cell: Any) -> Any:
    value = cell.value
    if type(value) in (int, float) and value % 1 == 0:
        with suppress(IndexError):  # some programs write no styles
            return _as_code(int(value), cell.number_format) or value
    return unescape(value) if isinstance(value, str) else value


def _as_code(number: int, number_format: str) -> str | None:
    """The number as displayed if its format adds leading zeros, as 00000 and 000-00-0000 do, and otherwise None."""
    parts = list(takewhile(";".__ne__, _FORMAT_PART.findall(number_format)))
    slots = [at for at, part in enumerate(parts) if part in ("0", "#")]
    shown = ["" if part[0] in "[_*#" else part.strip('"').removeprefix("\\") for part in parts]
    if not slots or set(parts) & set(".,%Ee?") or "0" not in "".join(shown[: slots[-1]]):
        return None
    digits = str(abs(number))
    for at in reversed(slots):
        taken = digits if at == slots[0] else digits[-1:]
        shown[at] = taken or shown[at]
        digits = digits.removesuffix(taken)
    return ("-" if number < 0 else "") + "".join(shown)
