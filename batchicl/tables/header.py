"""Where the header is, in a sheet or a delimited file that may have a title above it."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from batchicl.tables.columns import is_familiar
from batchicl.tables.table import Row, is_blank, plain

SAMPLE_ROWS = 100


class Header(NamedTuple):
    """The greatest is the likeliest."""

    is_wanted: bool
    regular_share: float
    """Of the rows below, how many have its width. Single columns count as 0, since any text looks like one."""
    width: int
    position: int
    """Among the rows that are not empty."""


def find_header(sample: Sequence[Row], wanted: Collection[str]) -> Header:
    """The row with the most `wanted` names, or else the first that is as wide as the table."""
    names = set(map(plain, wanted))
    widths = [max(at for at, cell in enumerate(row.cells, 1) if not is_blank(cell)) for row in sample]
    filled = [sum(not is_blank(cell) for cell in row.cells) for row in sample]
    usual = max(Counter(widths).items(), key=lambda item: item[::-1])[0]
    position = next(at for at, width in enumerate(widths) if width >= usual and filled[at] >= min(2, max(filled[at:])))
    found = [names & set(map(plain, row.cells)) for row in sample]
    best = max(range(len(sample)), key=lambda at: (len(found[at]), min(2, filled[at]), -at))
    is_wanted = bool(found[best])
    if len(found[best]) == 1 and best > position:  # it may be data, such as a type of message called "text"
        recurs = sum(words == found[best] for words in found[position:]) > 1
        is_wanted = not recurs and not any(map(is_familiar, sample[position].cells))
    if is_wanted:
        position = best
    width = len(sample[position].cells)
    below = [len(row.cells) == width for row in sample[position:]]
    return Header(is_wanted, sum(below) / len(sample) if width > 1 else 0.0, width, position)
