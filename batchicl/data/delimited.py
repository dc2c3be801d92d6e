"""CSV and its relatives. Cells stay as written: `NA` is not missing, and `007` is not 7."""

import csv
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from batchicl.data.columns import TEXT_NAMES, is_familiar, names_text
from batchicl.data.header import SAMPLE_ROWS, find_header, header_row
from batchicl.data.table import Row, Table, is_blank
from batchicl.task.spelling import plain, shorten

SEPARATORS = ",;\t|"
MAX_CELL_CHARACTERS = 100_000_000
_CONTINUED = re.compile(r" [^\W\d]+ \w")
_NO_SEPARATOR = "\x1f"  # `csv` must have one


class _BadQuotes(ValueError):
    """A line that `csv` cannot parse, usually because of an unclosed quote."""


def read_delimited(path: Path, encoding: str, likely_names: Collection[str]) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    layouts, splitting = [], []
    for separator in SEPARATORS:
        if sample := _sample(path, encoding, delimiter=separator, skipinitialspace=True):
            prose = {row.number for row in _sample(path, encoding, delimiter=separator) if _is_prose(row)}
            layouts.append((header := find_header(sample, likely_names, prose), separator, sample))
            widths = {len(row.cells) for row in sample[header.position + 1 :]}
            if len(widths) == 1 and 1 not in widths and sample[header.position + 1].number not in prose:
                splitting.append(separator)
    if not layouts:
        raise ValueError(f"{path} is empty.")
    header, separator, sample = max(layouts, key=lambda layout: layout[0][:3])
    start = header_row(sample, header, str(path), "row").number
    if header.width == 1:
        separator = _NO_SEPARATOR
        if splitting:
            advice = f"If {splitting[0]!r} separates its columns, start it with a header that names them all."
            warnings.warn(f"Reading {path} as one column, since row {start} has one name. {advice}", stacklevel=2)
    as_typed = next(_records(path, encoding, start, delimiter=separator)).cells
    spaced = len(as_typed) > 1 and all(cell.startswith(" ") for cell in as_typed[1:])
    dialect = {"delimiter": separator, "skipinitialspace": spaced, "strict": True}
    titles = sample[header.position].cells if spaced else as_typed
    fewest = min(len(row.cells) for row in sample[header.position :]) if not spaced else len(titles)

    def scan(**quoting: Any) -> Table:
        table = Table.scan(
            str(path), "row", titles, lambda: _rows(path, encoding, start, len(titles), fewest, dialect | quoting)
        )
        _check_no_joined_rows(table, separator)
        return table

    if separator == "\t" or len(titles) == 1:  # such files are often written with no quoting at all
        with suppress(_BadQuotes):
            return scan()
        return scan(quoting=csv.QUOTE_NONE)
    return scan()


def starts_with_header(path: Path, encoding: str, likely_names: Collection[str]) -> bool:
    """Whether a text file is a table, and not a document."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    for separator in SEPARATORS:
        if not (sample := _sample(path, encoding, delimiter=separator, skipinitialspace=True)):
            return False
        # Any other lone word, such as "Message" or "Review", is as likely to be the heading of a letter.
        if list(map(plain, sample[0].cells)) == [TEXT_NAMES[0]]:
            return True
        header = find_header(sample, likely_names)
        titles = sample[header.position].cells
        below = sample[header.position + 1 :]
        is_named = header.has_likely_name or any(is_familiar(title, ()) or names_text(title) for title in titles)
        is_regular = bool(below) and all(len(row.cells) == len(titles) for row in below)
        if len(titles) > 1 and ((is_named and header.regular_share > 0.5) or (is_regular and separator == "\t")):
            return True
    return False


def _sample(path: Path, encoding: str, **dialect: Any) -> list[Row]:
    return list(islice(filter(_has_content, _records(path, encoding, **dialect)), SAMPLE_ROWS))


def _is_prose(row: Row) -> bool:
    """Whether a space follows a separator, or a sentence goes on after it."""
    return any(re.match(r" |[a-z]\S* \S+ ", cell) for cell in row.cells[1:])


def _check_no_joined_rows(table: Table, separator: str) -> None:
    """Two stray quotes make one cell of all the rows between them. Its lines then have the other columns' cells."""
    width = len(table.columns)
    known = {pair for row in islice(table.rows(), SAMPLE_ROWS) for pair in enumerate(row.cells)}
    for number, cells in table.rows() if width > 1 else ():
        for at in (at for at, cell in enumerate(cells) if cell and "\n" in cell):
            lines = [line.split(separator) for line in cells[at].splitlines()]
            if len(lines[0]) == width - at and len(lines[-1]) == at + 1:
                hidden = [*enumerate(lines[-1][:-1]), *enumerate(lines[0][1:], at + 1)]
                fit = (
                    (column, cell) in known or (cell + (cells[column] or "")).isdigit()
                    for column, cell in hidden
                    if cell
                )
                if all(cell for _, cell in hidden) and (separator == "\t" or all(fit)):
                    raise ValueError(
                        f"{table.place(number)} opens a quote that seems to take in the rows below it. Put that text "
                        'in quotes, and write its own quote as "".'
                    )


def _has_content(row: Row) -> bool:
    return not all(map(is_blank, row.cells))


def _records(path: Path, encoding: str, first_line: int = 1, **dialect: Any) -> Iterator[Row]:
    with path.open(encoding=encoding, newline="") as file:
        reader = csv.reader(islice(file, first_line - 1, None), **dialect)
        line = first_line
        try:
            for cells in reader:
                yield Row(line, cells)
                line = first_line + reader.line_num
        except csv.Error as error:
            raise _BadQuotes(
                f"Cannot read line {line} of {path} ({error}). "
                'Close its quotes, and write a quote in quoted text as "".'
            ) from error


def _rows(
    path: Path, encoding: str, header_line: int, width: int, fewest: int, dialect: dict[str, Any]
) -> Iterator[Row]:
    separator = dialect["delimiter"]
    records = islice(_records(path, encoding, header_line, **dialect), 1, None)
    for number, (_, cells) in enumerate(records, header_line + 1):  # as in a spreadsheet, however many lines each has
        row = Row(number, cells)
        if not _has_content(row):
            if width == 1 and row.cells == [""]:  # written "", so it is an empty text rather than an empty line
                yield row
        elif width == 1:  # a separator can only be text
            yield Row(row.number, [separator.join(row.cells)])
        elif len(row.cells) > fewest and (parted := next(filter(_CONTINUED.match, row.cells[1:]), None)):
            raise ValueError(
                f"Row {row.number} of {path} has more cells than others, and {shorten(parted)!r} seems to continue "
                f"a text. Put quotes around text that contains {separator!r}."
            )
        elif all(map(is_blank, row.cells[width:])):
            yield Row(row.number, row.cells + [""] * (width - len(row.cells)))
        else:
            raise ValueError(
                f"Row {row.number} of {path} has {len(row.cells)} cells, but the header has {width}. "
                f"Put quotes around text that contains {separator!r}."
            )
