"""CSV and its relatives. Cells stay as written: `NA` is not missing, and `007` is not 7."""

import csv
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from batchicl.data.columns import TEXT_NAMES, is_familiar, names_text
from batchicl.data.header import HEADER_SAMPLE_ROWS, Header, find_header, header_row
from batchicl.data.table import Row, Table, is_blank
from batchicl.task.spelling import plain, shorten

SEPARATORS = ",;\t|"
# The `csv` module's own limit on a cell is too low for long documents. This one is a rough choice, far above them.
MAX_CELL_CHARACTERS = 100_000_000
# A cell that starts with a space and two words seems to continue the sentence in the cell before it.
_CONTINUED = re.compile(r" [^\W\d]+ \w")
# The `csv` module must have a separator, so a single column is read with one that texts do not contain.
_NO_SEPARATOR = "\x1f"


class _BadQuotes(ValueError):
    """A line that `csv` cannot parse, usually because of an unclosed quote."""


class _Layout(NamedTuple):
    """How a file's first rows read with one separator."""

    separator: str
    sample: list[Row]
    header: Header
    splits_evenly: bool
    """Whether the separator splits every row under the header into the same number of cells, and more than one."""

    def likelihood(self) -> tuple[bool, float, int]:
        return self.header.has_likely_name, self.header.regular_share, self.header.width


def read_delimited(path: Path, encoding: str, likely_names: Collection[str]) -> Table:
    """Read a delimited file, after finding its separator and its header, which is likely to hold `likely_names`."""
    _allow_long_cells()
    layouts = list(_try_separators(path, encoding, likely_names))
    if not layouts:
        raise ValueError(f"{path} is empty.")
    separator, sample, header, _ = max(layouts, key=_Layout.likelihood)
    start = header_row(sample, header, str(path), "row").number
    if header.width == 1:
        separator = _NO_SEPARATOR
        splitting = [layout.separator for layout in layouts if layout.splits_evenly]
        if splitting:
            advice = f"If {splitting[0]!r} separates its columns, start it with a header that names them all."
            warnings.warn(f"Reading {path} as one column, since row {start} has one name. {advice}", stacklevel=2)

    # A space after a separator is dropped only if the header has one after each of its separators.
    as_typed = next(_records(path, encoding, start, delimiter=separator)).cells
    is_spaced = len(as_typed) > 1 and all(cell.startswith(" ") for cell in as_typed[1:])
    if is_spaced:
        titles = sample[header.position].cells
        fewest_cells = len(titles)
    else:
        titles = as_typed
        fewest_cells = min(len(row.cells) for row in sample[header.position :])

    def scan(**quoting: Any) -> Table:
        dialect = {"delimiter": separator, "skipinitialspace": is_spaced, "strict": True, **quoting}
        rows = partial(_rows, path, encoding, start, len(titles), fewest_cells, dialect)
        table = Table.scan(str(path), "row", titles, rows)
        _check_no_joined_rows(table, separator)
        return table

    if separator == "\t" or len(titles) == 1:  # such files are often written with no quoting at all
        with suppress(_BadQuotes):
            return scan()
        return scan(quoting=csv.QUOTE_NONE)
    return scan()


def starts_with_header(path: Path, encoding: str, likely_names: Collection[str]) -> bool:
    """Tell whether a text file is a table, and not a document."""
    _allow_long_cells()
    for separator in SEPARATORS:
        sample = _sample(path, encoding, delimiter=separator, skipinitialspace=True)
        if not sample:
            return False
        # Any other lone word, such as "Message" or "Review", is as likely to be the heading of a letter.
        if list(map(plain, sample[0].cells)) == [TEXT_NAMES[0]]:
            return True
        header = find_header(sample, likely_names)
        titles = sample[header.position].cells
        below = sample[header.position + 1 :]
        is_named = header.has_likely_name or any(is_familiar(title, ()) or names_text(title) for title in titles)
        is_mostly_regular = header.regular_share > 0.5
        is_regular = bool(below) and all(len(row.cells) == len(titles) for row in below)
        if len(titles) > 1 and ((is_named and is_mostly_regular) or (is_regular and separator == "\t")):
            return True
    return False


def _allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))


def _try_separators(path: Path, encoding: str, likely_names: Collection[str]) -> Iterator[_Layout]:
    """Yield the file's layout under each separator with which it has any content."""
    for separator in SEPARATORS:
        sample = _sample(path, encoding, delimiter=separator, skipinitialspace=True)
        if not sample:
            continue
        prose = {row.number for row in _sample(path, encoding, delimiter=separator) if _is_prose(row)}
        header = find_header(sample, likely_names, prose)
        below = sample[header.position + 1 :]
        widths = {len(row.cells) for row in below}
        splits_evenly = len(widths) == 1 and 1 not in widths and below[0].number not in prose
        yield _Layout(separator, sample, header, splits_evenly)


def _sample(path: Path, encoding: str, **dialect: Any) -> list[Row]:
    """Return the file's first rows that have any content."""
    return list(islice(filter(_has_content, _records(path, encoding, **dialect)), HEADER_SAMPLE_ROWS))


def _is_prose(row: Row) -> bool:
    """Tell whether a space follows a separator, or a sentence goes on after it."""
    return any(re.match(r" |[a-z]\S* \S+ ", cell) for cell in row.cells[1:])


def _check_no_joined_rows(table: Table, separator: str) -> None:
    """Refuse a table in which two stray quotes have made one cell of all the rows between them."""
    if len(table.columns) <= 1:
        return
    known = {pair for row in islice(table.rows(), HEADER_SAMPLE_ROWS) for pair in enumerate(row.cells)}
    for number, cells in table.rows():
        for at, cell in enumerate(cells):
            if cell and "\n" in cell and _holds_other_rows(cells, at, separator, known):
                raise ValueError(
                    f"{table.place(number)} opens a quote that seems to take in the rows below it. Put that text "
                    'in quotes, and write its own quote as "".'
                )


def _holds_other_rows(cells: list[Any], at: int, separator: str, known: set[tuple[int, Any]]) -> bool:
    """Tell whether a cell's first line ends as a row of the table does, and its last line begins as a row does.

    `known` has the column and the value of each cell in the table's first rows.
    """
    lines = cells[at].splitlines()
    first_line = lines[0].split(separator)
    last_line = lines[-1].split(separator)
    if len(first_line) != len(cells) - at or len(last_line) != at + 1:
        return False
    hidden = [*enumerate(last_line[:-1]), *enumerate(first_line[1:], at + 1)]  # as pairs of a column and a cell
    if not all(cell for _, cell in hidden):
        return False
    if separator == "\t":
        return True
    # Texts have other separators by chance, so each hidden cell must be a known value, or a number in a column of them.
    return all((column, cell) in known or (cell + (cells[column] or "")).isdigit() for column, cell in hidden)


def _has_content(row: Row) -> bool:
    return not all(map(is_blank, row.cells))


def _records(path: Path, encoding: str, first_line: int = 1, **dialect: Any) -> Iterator[Row]:
    """Yield the records as `csv` parses them, each numbered by the line on which it starts."""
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
    path: Path, encoding: str, header_line: int, width: int, fewest_cells: int, dialect: dict[str, Any]
) -> Iterator[Row]:
    """Yield the rows under a header of this `width`. They are numbered as in a spreadsheet, whatever their lines.

    `fewest_cells` is the length of the shortest row in the sample. A longer row may have an unquoted separator.
    """
    separator = dialect["delimiter"]
    records = islice(_records(path, encoding, header_line, **dialect), 1, None)
    for number, (_, cells) in enumerate(records, header_line + 1):
        if all(map(is_blank, cells)):
            if width == 1 and cells == [""]:  # it is written "", so it is an empty text rather than an empty line
                yield Row(number, cells)
            continue
        if width == 1:  # a separator can only be text
            yield Row(number, [separator.join(cells)])
            continue
        if len(cells) > fewest_cells:
            continued = next(filter(_CONTINUED.match, cells[1:]), None)
            if continued:
                raise ValueError(
                    f"Row {number} of {path} has more cells than others, and {shorten(continued)!r} seems to continue "
                    f"a text. Put quotes around text that contains {separator!r}."
                )
        if len(cells) > width and not all(map(is_blank, cells[width:])):
            raise ValueError(
                f"Row {number} of {path} has {len(cells)} cells, but the header has {width}. "
                f"Put quotes around text that contains {separator!r}."
            )
        yield Row(number, cells + [""] * (width - len(cells)))
