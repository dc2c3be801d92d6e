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
from batchicl.data.header import HEADER_SAMPLE_ROWS, Header, find_header, header_row
from batchicl.data.table import Row, Table, failing_as, is_blank
from batchicl.task.spelling import plain

# A part of a number format is quoted text, an escaped letter, spacing, a colour or locale, or any one character.
_FORMAT_PART = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]|.')
# A number format with one of these parts shows an amount, such as a decimal or a percentage, and not a code.
_AMOUNT_PARTS = frozenset(".,%Ee?")


def read_sheet(path: Path, sheet: str | None, likely_names: Collection[str]) -> Table:
    """Read the named sheet of a workbook, or else the only sheet that seems to hold texts."""
    with _workbook(path) as book:
        samples = {each.title: list(islice(_rows(each), HEADER_SAMPLE_ROWS)) for each in book.worksheets}
    headers = {title: find_header(sample, likely_names) for title, sample in samples.items() if sample}
    title = _choose_sheet(path, sheet, samples, headers)
    position = headers[title].position
    titles = header_row(samples[title], headers[title], str(path), "row").cells

    with _workbook(path) as book:
        merged, uncomputed = _hidden_cells(book[title])
    if uncomputed:
        raise ValueError(
            f"In {path}, the formula in {uncomputed} has never been computed. Open the workbook, and save it again."
        )

    def rows() -> Iterator[Row]:
        with _workbook(path) as book:
            yield from _with_merged_values(islice(_rows(book[title]), position + 1, None), merged)

    return Table.scan(str(path), "row", ["" if cell is None else str(cell) for cell in titles], rows)


def _choose_sheet(path: Path, named: str | None, samples: dict[str, list[Row]], headers: dict[str, Header]) -> str:
    """Return the title of the sheet to read. `headers` has an entry for each sheet that is not empty."""
    if not headers:
        raise ValueError(f"{path} is empty.")

    def has_texts(title: str) -> bool:
        header = headers[title]
        cells = samples[title][header.position].cells
        return header.has_likely_name or any(plain(cell) in TEXT_NAMES for cell in cells)

    likely = [named] if named else list(filter(has_texts, headers))
    if not likely:
        likely = list(headers)
    if len(likely) > 1 or likely[0] not in headers:
        raise ValueError(f"{path} has the sheets {list(headers)}. Choose one, as in '{path}@{next(iter(headers))}'.")
    return likely[0]


def _with_merged_values(rows: Iterator[Row], merged: dict[int, list[tuple[int, int]]]) -> Iterator[Row]:
    """Yield the rows with the value of each merged cell repeated in every row that it covers."""
    covering: dict[int, tuple[int, Any]] = {}  # for each column, the last row of its merge and the merge's value
    for number, cells in rows:
        covering |= {at: (last, cells[at]) for at, last in merged.get(number, ()) if at < len(cells)}
        covering = {at: (last, value) for at, (last, value) in covering.items() if last >= number}
        cells += [None] * (max(covering, default=-1) + 1 - len(cells))
        for at, (_, value) in covering.items():
            cells[at] = value
        yield Row(number, cells)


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
    """Find the cells that look filled in Excel, but that openpyxl's streaming reader gives as empty.

    Returns:
        For each row, the column and the last row of each merge that starts in it. Then the address of the first
        formula that has no value, or None.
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
    """Yield the rows that have any content."""
    sheet.reset_dimensions()  # some programs record a wrong size, which would drop rows
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = list(map(_value, row))
        if not all(map(is_blank, cells)):
            yield Row(number, cells)


def _value(cell: Any) -> Any:
    """Return a cell's value. A whole number that is shown with leading zeros becomes text, so that it keeps them."""
    value = cell.value
    if type(value) in (int, float) and value % 1 == 0:
        with suppress(IndexError):  # some programs write no styles
            return _as_code(int(value), cell.number_format) or value
    return unescape(value) if isinstance(value, str) else value


def _as_code(number: int, number_format: str) -> str | None:
    """Return the number as shown if its format adds leading zeros, as 00000 and 000-00-0000 do, and otherwise None."""
    parts = list(takewhile(";".__ne__, _FORMAT_PART.findall(number_format)))  # the section for positive numbers
    slots = [at for at, part in enumerate(parts) if part in ("0", "#")]
    if not slots or not _AMOUNT_PARTS.isdisjoint(parts):
        return None
    # This is what each part shows where no digit fills it. Colours, spacing and "#" show nothing.
    shown = ["" if part[0] in "[_*#" else part.strip('"').removeprefix("\\") for part in parts]
    if "0" not in "".join(shown[: slots[-1]]):
        return None

    # The digits fill the slots from the right, and the first slot takes all that are left.
    digits = str(abs(number))
    for at in reversed(slots):
        taken = digits if at == slots[0] else digits[-1:]
        shown[at] = taken or shown[at]
        digits = digits.removesuffix(taken)
    sign = "-" if number < 0 else ""
    return sign + "".join(shown)
