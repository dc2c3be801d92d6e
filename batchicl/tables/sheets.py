"""Excel workbooks."""

from collections.abc import Collection, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from batchicl.tables.columns import TEXT_NAMES
from batchicl.tables.header import SAMPLE_ROWS, find_header, header_row
from batchicl.tables.table import Row, Table, is_blank, plain


def read_sheet(path: Path, sheet: str | None, wanted: Collection[str]) -> Table:
    with closing(_workbook(path)) as book:
        samples = {each.title: list(islice(_rows(each), SAMPLE_ROWS)) for each in book.worksheets}
    headers = {title: find_header(sample, wanted) for title, sample in samples.items() if sample}
    if not headers:
        raise ValueError(f"{path} is empty.")
    with_text = [
        title
        for title, header in headers.items()
        if header.is_wanted or any(plain(cell) in TEXT_NAMES for cell in samples[title][header.position].cells)
    ]
    likely = [sheet] if sheet else with_text or list(headers)
    if len(likely) > 1 or likely[0] not in headers:
        raise ValueError(f"{path} has the sheets {list(headers)}. Choose one, as in '{path}@{next(iter(headers))}'.")
    (title,) = likely
    position, titles = headers[title].position, header_row(samples[title], headers[title], str(path)).cells

    def rows() -> Iterator[Row]:
        with closing(_workbook(path)) as book:
            yield from islice(_rows(book[title]), position + 1, None)

    return Table.scan(str(path), ["" if cell is None else str(cell) for cell in titles], rows)


def _workbook(path: Path) -> Any:
    try:
        return load_workbook(path, read_only=True, data_only=True)
    except (BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is not an xlsx workbook, or is damaged or has a password. Save it again.") from error


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs record a wrong size, which would drop rows
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        if not all(map(is_blank, cells)):
            yield Row(number, [unescape(cell) if isinstance(cell, str) else cell for cell in cells])
