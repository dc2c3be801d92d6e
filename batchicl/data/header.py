"""Where the header is, in a sheet or a delimited file that may have a title above it."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from batchicl.data.columns import TEXT_NAMES, is_familiar, names_text
from batchicl.data.extra_headers import has_subtitles
from batchicl.data.table import Row, Unit, is_blank
from batchicl.task.spelling import plain, shorten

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
    search = _Search(sample, set(map(plain, likely_names)), prose)
    position = max(filter(search.may_be_header, range(len(sample))), key=search.rank)
    above = sorted(range(position), key=lambda at: not (search.names[at] or _names_text(sample[at])))
    position = next((top for top in above if search.is_text_under(position, top)), position)
    has_likely_name = bool(search.likely(position))
    if position and has_subtitles(sample[position - 1].cells, sample[position].cells, sample[position + 1 :]):
        position -= 1
    width = len(sample[position].cells)
    below = [len(row.cells) == width for row in sample[position:]]
    share = sum(below) / len(sample) if width > 1 else 0.0
    return Header(has_likely_name, share, width, position)


class _Search:
    """The rules that tell a header from a title above it and from the texts below. Each list of rules is in order."""

    def __init__(self, sample: Sequence[Row], likely_names: set[str], prose: Collection[int]) -> None:
        self.sample = sample
        self.likely_names = likely_names
        self.prose = prose
        self.names = [_names(sample[at:], likely_names) for at in range(len(sample))]
        self.filled = list(map(_count_filled, sample))
        widths = [max(at for at, cell in enumerate(row.cells, 1) if not is_blank(cell)) for row in sample]
        usual = max(Counter(widths).items(), key=lambda item: item[::-1])[0]
        self.first_wide = next(
            at for at, width in enumerate(widths) if width >= usual and self.filled[at] >= min(2, max(self.filled[at:]))
        )

    def likely(self, at: int) -> set[str]:
        return self.names[at] & self.likely_names

    def rank(self, at: int) -> tuple[int, ...]:
        return len(self.names[at]), len(self.likely(at)), min(2, self.filled[at]), -at

    def may_be_header(self, at: int) -> bool:
        if at == self.first_wide or len(self.likely(at)) > 1:
            return True
        if at < self.first_wide:
            return bool(self.likely(at))
        # A name further down may be data, such as a type of message called "text".
        has_number = any(re.fullmatch(r"\d[\d.,:/ -]*", plain(cell)) for cell in self.sample[at].cells)
        recurs = any(self.names[at] & later for later in self.names[at + 1 :])
        if self.likely(self.first_wide) or not self._has_wanted_name(at) or has_number or recurs:
            return False
        return len(self.names[at]) > 1 or _follows_title(self.sample, at)

    def is_text_under(self, at: int, top: int) -> bool:
        """Whether a row that could be the header is rather one of the texts under `top`."""
        names, top_names = self.names[at], self.names[top]
        is_prose = self.sample[at].number in self.prose
        is_wider = self.filled[at] > self.filled[top]
        if len(names) > max(1, len(top_names)) or (self.filled[top] > 1 and _is_caption(self.sample[top])):
            return False
        if self._has_wanted_name(top):
            return is_prose or not (is_wider and names)
        if is_wider:
            is_ragged = _names_text(self.sample[top]) and any(len(row.cells) == 1 for row in self.sample[at:])
            return (is_prose or is_ragged) and not names and (self.filled[top] == 1 or bool(top_names))
        return _names_text(self.sample[top]) and not self._is_title_of(at, top)

    def _has_wanted_name(self, at: int) -> bool:
        return not self.names[at].isdisjoint([*self.likely_names, *TEXT_NAMES])

    def _is_title_of(self, at: int, top: int) -> bool:
        """A word such as "Tickets" or "Feedback" may name a column or the whole sheet. The latter takes two signs."""
        is_plural = _shown(self.sample[top]).endswith(("s", "S"))
        stands_apart = _after_gap(self.sample, at) and not _after_gap(self.sample, at + 1)
        return [is_plural, at == top + 1, stands_apart].count(True) >= 2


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


def _names_text(row: Row) -> bool:
    return any(map(names_text, row.cells))


def _shown(row: Row) -> str:
    return shorten(", ".join(str(cell) for cell in row.cells if not is_blank(cell)))


def _count_filled(row: Row) -> int:
    return sum(not is_blank(cell) for cell in row.cells)


def _is_caption(row: Row) -> bool:
    return any(plain(cell).endswith(":") for cell in row.cells)  # as in "Exported:", "Monday"


def _after_gap(sample: Sequence[Row], at: int) -> bool:
    above = sample[at - 1]
    return at < len(sample) and sample[at].number > above.number + 1 + sum(str(c).count("\n") for c in above.cells)


def _follows_title(sample: Sequence[Row], at: int) -> bool:
    widest = max(map(_count_filled, sample[:at]))
    if _after_gap(sample, at) or _is_caption(sample[at - 1]) or _count_filled(sample[at]) > widest:
        return True
    # A title's second line is a phrase or a date, not one word.
    return widest == 1 and at <= _TITLE_LINES and (at == 1 or not _shown(sample[at - 1]).isalpha())
