"""Where the header is, in a sheet or a delimited file that may have a title above it."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from batchicl.data.columns import TEXT_NAMES, is_familiar, names_text
from batchicl.data.table import Row, Unit, is_blank
from batchicl.task.spelling import plain, shortened

SAMPLE_ROWS = 100
# In a single column a title looks like any other row, so only this many lines can pass for one.
_TITLE_LINES = 2


class Header(NamedTuple):
    """A candidate header row. Candidates compare as tuples, and the greatest is the likeliest."""

    has_likely_name: bool
    regular_share: float
    """The share of rows below that have its width. Single columns count as 0, since any text looks like one."""
    width: int
    position: int
    """Its index among the rows that are not empty."""


def find_header(sample: Sequence[Row], likely_names: Collection[str], prose: Collection[int] = ()) -> Header:
    """Find the header: the first row that is as wide as the table, unless another has likelier column names.

    `prose` has the numbers of the rows whose separators may be a sentence's punctuation.
    """
    likely_names = set(map(plain, likely_names))
    widths = [max(at for at, cell in enumerate(row.cells, 1) if not is_blank(cell)) for row in sample]
    filled = list(map(_filled, sample))
    usual = max(Counter(widths).items(), key=lambda item: item[::-1])[0]
    first = next(at for at, width in enumerate(widths) if width >= usual and filled[at] >= min(2, max(filled[at:])))
    names = [_names(sample[at:], likely_names) for at in range(len(sample))]

    def has_claim(at: int) -> bool:
        if at <= first or len(names[at] & likely_names) > 1:
            return at == first or bool(names[at] & likely_names)
        # A name further down may be data, such as a type of message called "text".
        if names[first] & likely_names or names[at].isdisjoint([*likely_names, *TEXT_NAMES]):
            return False
        if any(re.fullmatch(r"\d[\d.,:/ -]*", plain(cell)) for cell in sample[at].cells):
            return False
        if any(names[at] & later for later in names[at + 1 :]):
            return False
        return len(names[at]) > 1 or _follows_title(sample, at)

    def is_data(at: int, top: int) -> bool:
        """Whether a row that could be the header is rather one of the texts under `top`."""
        is_prose, is_wider = sample[at].number in prose, filled[at] > filled[top]
        if len(names[at]) > max(1, len(names[top])) or (filled[top] > 1 and _is_caption(sample[top])):
            return False
        if names[top] & {*likely_names, *TEXT_NAMES}:
            return is_prose or not (is_wider and names[at])
        is_text_name = any(map(names_text, sample[top].cells))
        if is_wider:
            is_ragged = is_text_name and any(len(row.cells) == 1 for row in sample[at:])
            return (is_prose or is_ragged) and not names[at] and (filled[top] == 1 or bool(names[top]))
        # "Tickets" or "Feedback" may also be a title, which takes two of these signs.
        is_plural, is_next = _shown(sample[top]).endswith(("s", "S")), at == top + 1
        stands_apart = _after_gap(sample, at) and not _after_gap(sample, at + 1)
        return is_text_name and is_plural + is_next + stands_apart < 2

    position = max(
        filter(has_claim, range(len(sample))),
        key=lambda at: (len(names[at]), len(names[at] & likely_names), min(2, filled[at]), -at),
    )
    tops = sorted(range(position), key=lambda at: not (names[at] or any(map(names_text, sample[at].cells))))
    position = next((top for top in tops if is_data(position, top)), position)
    width = len(sample[position].cells)
    below = [len(row.cells) == width for row in sample[position:]]
    share = sum(below) / len(sample) if width > 1 else 0.0
    return Header(bool(names[position] & likely_names), share, width, position)


def header_row(sample: Sequence[Row], header: Header, name: str, unit: Unit) -> Row:
    """Return the header's row, and warn of any rows above it that are skipped."""
    row = sample[header.position]
    if len(row.cells) == 1 and header.position > max(1, min(_TITLE_LINES, len(sample) - header.position - 1)):
        raise ValueError(
            f"In {name}, {unit} {row.number} ({_shown(row)!r}) may be the header, but the {unit}s above it may be "
            "texts. Start the file with its header, such as text."
        )
    if titles := [f"{unit} {above.number} ({_shown(above)!r})" for above in sample[: header.position]]:
        skipped = f"skipping {', '.join(titles)} as a title"
        warnings.warn(f"In {name}, reading {unit} {row.number} as the header, and {skipped}.", stacklevel=2)
    return row


def _names(rows: Sequence[Row], likely_names: Collection[str]) -> set[str]:
    """The cells of the first row that look like column names, normalised."""
    return {
        plain(cell)
        for at, cell in enumerate(rows[0].cells)
        if plain(cell) in likely_names or is_familiar(cell, (row.cells[at] for row in rows[1:] if at < len(row.cells)))
    }


def _shown(row: Row) -> str:
    return shortened(", ".join(str(cell) for cell in row.cells if not is_blank(cell)))


def _filled(row: Row) -> int:
    return sum(not is_blank(cell) for cell in row.cells)


def _is_caption(row: Row) -> bool:
    return any(plain(cell).endswith(":") for cell in row.cells)  # as in "Exported:", "Monday"


def _after_gap(sample: Sequence[Row], at: int) -> bool:
    above = sample[at - 1]
    return at < len(sample) and sample[at].number > above.number + 1 + sum(str(c).count("\n") for c in above.cells)


def _follows_title(sample: Sequence[Row], at: int) -> bool:
    widest = max(map(_filled, sample[:at]))
    if _after_gap(sample, at) or _is_caption(sample[at - 1]) or _filled(sample[at]) > widest:
        return True
    # A title's second line is a phrase or a date, not one word.
    return widest == 1 and at <= _TITLE_LINES and (at == 1 or not _shown(sample[at - 1]).isalpha())
