"""Where the header is, in a sheet or a delimited file that may have a title above it."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from batchicl.tables.columns import TEXT_NAMES, is_familiar
from batchicl.tables.table import Row, is_blank, plain

SAMPLE_ROWS = 100
# In a single column a title looks like any other row, so only this many lines can pass for one.
_TITLE_LINES = 2


class Header(NamedTuple):
    """The greatest is the likeliest."""

    is_wanted: bool
    regular_share: float
    """Of the rows below, how many have its width. Single columns count as 0, since any text looks like one."""
    width: int
    position: int
    """Among the rows that are not empty."""
    skips_wide_rows: bool


def find_header(sample: Sequence[Row], wanted: Collection[str]) -> Header:
    """The first row that is as wide as the table, unless another has a better claim by its names."""
    wanted = set(map(plain, wanted))
    widths = [max(at for at, cell in enumerate(row.cells, 1) if not is_blank(cell)) for row in sample]
    filled = list(map(_filled, sample))
    usual = max(Counter(widths).items(), key=lambda item: item[::-1])[0]
    first = next(at for at, width in enumerate(widths) if width >= usual and filled[at] >= min(2, max(filled[at:])))
    names = [{plain(cell) for cell in row.cells if plain(cell) in wanted or is_familiar(cell)} for row in sample]

    def has_claim(at: int) -> bool:
        if at <= first or len(names[at] & wanted) > 1:
            return at == first or bool(names[at] & wanted)
        # A name further down may be data, such as a type of message called "text".
        if names[first] & wanted or names[at].isdisjoint([*wanted, *TEXT_NAMES]):
            return False
        if any(re.fullmatch(r"\d[\d.,:/ -]*", plain(cell)) for cell in sample[at].cells):
            return False
        if any(names[at] & later for later in names[at + 1 :]):
            return False
        return len(names[at]) > 1 or _follows_title(sample, at)

    position = max(
        filter(has_claim, range(len(sample))),
        key=lambda at: (len(names[at]), len(names[at] & wanted), min(2, filled[at]), -at),
    )
    width = len(sample[position].cells)
    below = [len(row.cells) == width for row in sample[position:]]
    share = sum(below) / len(sample) if width > 1 else 0.0
    return Header(bool(names[position] & wanted), share, width, position, position > first)


def header_row(sample: Sequence[Row], header: Header, name: str) -> Row:
    """Rows that could have been data are never dropped in silence."""
    row = sample[header.position]
    if header.skips_wide_rows:
        warnings.warn(f"In {name}, reading row {row.number} as the header and all above it as a title.", stacklevel=2)
    return row


def _filled(row: Row) -> int:
    return sum(not is_blank(cell) for cell in row.cells)


def _follows_title(sample: Sequence[Row], at: int) -> bool:
    above, widest = sample[at - 1], max(map(_filled, sample[:at]))
    after_gap = sample[at].number > above.number + 1 + sum(str(cell).count("\n") for cell in above.cells)
    after_caption = any(plain(cell).endswith(":") for cell in above.cells)  # as in "Exported:", "Monday"
    return after_gap or after_caption or _filled(sample[at]) > widest or (widest == 1 and at <= _TITLE_LINES)
