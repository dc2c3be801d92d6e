"""Finding the header of a sheet or a delimited file, which may have a title above it."""

import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from batchicl.data.columns import TEXT_NAMES, is_familiar, names_text
from batchicl.data.extra_headers import has_subtitles
from batchicl.data.table import Row, Unit, is_blank
from batchicl.task.spelling import plain, shorten

# The header is looked for among this many of the first rows. It is a rough choice, not tuned.
HEADER_SAMPLE_ROWS = 100
# In a single column a title looks like any other row, so only this many lines can pass for one. It is a rough choice.
_TITLE_LINES = 2
_NUMBER_OR_DATE = re.compile(r"\d[\d.,:/ -]*")


class Header(NamedTuple):
    """The row that is likeliest to be the header, with the evidence for it."""

    has_likely_name: bool
    regular_share: float
    """This share of the sample has the header's width. For a single column it is 0, since any text looks like one."""
    width: int
    position: int
    """The position is the header's index among the rows that are not empty."""


def find_header(sample: Sequence[Row], likely_names: Collection[str], prose: Collection[int] = ()) -> Header:
    """Find the header: the first row that is as wide as the table, unless another has likelier column names.

    `prose` has the numbers of the rows whose separators may be a sentence's punctuation.
    """
    search = _Search(sample, set(map(plain, likely_names)), prose)
    position = search.best_position()
    has_likely_name = bool(search.likely_names_in(position))
    if position and has_subtitles(sample[position - 1].cells, sample[position].cells, sample[position + 1 :]):
        position -= 1
    width = len(sample[position].cells)
    regular_rows = sum(len(row.cells) == width for row in sample[position:])
    share = regular_rows / len(sample) if width > 1 else 0.0
    return Header(has_likely_name, share, width, position)


class _Search:
    """The rules that tell a header from a title above it and from the texts below. Rows go by their positions."""

    def __init__(self, sample: Sequence[Row], likely_names: set[str], prose: Collection[int]) -> None:
        self.sample = sample
        self.likely_names = likely_names
        self.prose = prose
        # For each row, these are the cells that look like column names, and the number of cells that are not blank.
        self.names = [_column_names(sample[at:], likely_names) for at in range(len(sample))]
        self.filled = list(map(_count_filled, sample))
        self.first_wide = self._find_first_wide()

    def best_position(self) -> int:
        """Return the likeliest candidate for the header, or the row above it under which it is only a text."""
        best = max(filter(self._may_be_header, range(len(self.sample))), key=self._rank)
        named_first = sorted(range(best), key=lambda at: not (self.names[at] or _names_text(self.sample[at])))
        for top in named_first:
            if self._is_text_under(best, top):
                return top
        return best

    def likely_names_in(self, at: int) -> set[str]:
        return self.names[at] & self.likely_names

    def _find_first_wide(self) -> int:
        """Return the first row that has the table's usual width, and two filled cells if any later row has."""
        widths = [max(at for at, cell in enumerate(row.cells, 1) if not is_blank(cell)) for row in self.sample]
        counts = Counter(widths)
        usual = max(counts, key=lambda width: (counts[width], width))
        return next(
            at for at, width in enumerate(widths) if width >= usual and self.filled[at] >= min(2, max(self.filled[at:]))
        )

    def _rank(self, at: int) -> tuple[int, ...]:
        """Rank a candidate by its column names, its likely names, having several cells, and coming early."""
        return len(self.names[at]), len(self.likely_names_in(at)), self.filled[at] > 1, -at

    def _may_be_header(self, at: int) -> bool:
        if at == self.first_wide or len(self.likely_names_in(at)) > 1:
            return True
        if at < self.first_wide:
            return bool(self.likely_names_in(at))
        # A name further down may be data, such as a type of message called "text".
        has_number = any(_NUMBER_OR_DATE.fullmatch(plain(cell)) for cell in self.sample[at].cells)
        recurs = any(self.names[at] & later for later in self.names[at + 1 :])
        if self.likely_names_in(self.first_wide) or not self._has_wanted_name(at) or has_number or recurs:
            return False
        return len(self.names[at]) > 1 or _follows_title(self.sample, at)

    def _is_text_under(self, at: int, top: int) -> bool:
        """Tell whether a row that could be the header is rather one of the texts under the row `top`."""
        names = self.names[at]
        top_names = self.names[top]
        if len(names) > max(1, len(top_names)):
            return False
        if self.filled[top] > 1 and _is_caption(self.sample[top]):
            return False
        is_prose = self.sample[at].number in self.prose
        is_wider = self.filled[at] > self.filled[top]
        if self._has_wanted_name(top):
            return is_prose or not (is_wider and names)
        if is_wider:
            is_ragged = _names_text(self.sample[top]) and any(len(row.cells) == 1 for row in self.sample[at:])
            top_may_be_header = self.filled[top] == 1 or bool(top_names)
            return (is_prose or is_ragged) and not names and top_may_be_header
        return _names_text(self.sample[top]) and not self._is_title_of(at, top)

    def _has_wanted_name(self, at: int) -> bool:
        return not self.names[at].isdisjoint([*self.likely_names, *TEXT_NAMES])

    def _is_title_of(self, at: int, top: int) -> bool:
        """Tell whether a word such as "Tickets" in the row `top` names the whole sheet, and not a column.

        That takes two of three signs.
        """
        is_plural = _shown(self.sample[top]).endswith(("s", "S"))
        is_right_above = at == top + 1
        stands_apart = _is_after_gap(self.sample, at) and not _is_after_gap(self.sample, at + 1)
        return sum([is_plural, is_right_above, stands_apart]) >= 2


def header_row(sample: Sequence[Row], header: Header, name: str, unit: Unit) -> Row:
    """Return the header's row, and warn of any rows above it that are skipped."""
    row = sample[header.position]
    rows_below = len(sample) - header.position - 1
    most_title_lines = max(1, min(_TITLE_LINES, rows_below))
    if len(row.cells) == 1 and header.position > most_title_lines:
        raise ValueError(
            f"In {name}, {unit} {row.number} ({_shown(row)!r}) may be the header, but the {unit}s above it may be "
            "texts. Start the file with its header, such as text."
        )
    titles = [f"{unit} {above.number} ({_shown(above)!r})" for above in sample[: header.position]]
    if titles:
        skipped = f"skipping {', '.join(titles)} as a title"
        warnings.warn(f"In {name}, reading {unit} {row.number} as the header, and {skipped}.", stacklevel=2)
    return row


def _column_names(rows: Sequence[Row], likely_names: Collection[str]) -> set[str]:
    """Return the cells of the first row that look like column names, normalised."""
    names = set()
    for at, cell in enumerate(rows[0].cells):
        below = (row.cells[at] for row in rows[1:] if at < len(row.cells))
        if plain(cell) in likely_names or is_familiar(cell, below):
            names.add(plain(cell))
    return names


def _names_text(row: Row) -> bool:
    return any(map(names_text, row.cells))


def _shown(row: Row) -> str:
    return shorten(", ".join(str(cell) for cell in row.cells if not is_blank(cell)))


def _count_filled(row: Row) -> int:
    return sum(not is_blank(cell) for cell in row.cells)


def _is_caption(row: Row) -> bool:
    """Tell whether a row has a cell that ends in a colon, as in "Exported:", "Monday"."""
    return any(plain(cell).endswith(":") for cell in row.cells)


def _is_after_gap(sample: Sequence[Row], at: int) -> bool:
    """Tell whether an empty line stands before this row."""
    if at >= len(sample):
        return False
    above = sample[at - 1]
    lines_above = 1 + sum(str(cell).count("\n") for cell in above.cells)
    return sample[at].number > above.number + lines_above


def _follows_title(sample: Sequence[Row], at: int) -> bool:
    """Tell whether the rows above this one look like a title."""
    widest = max(map(_count_filled, sample[:at]))
    if _is_after_gap(sample, at) or _is_caption(sample[at - 1]) or _count_filled(sample[at]) > widest:
        return True
    # A title's second line is a phrase or a date, not one word.
    return widest == 1 and at <= _TITLE_LINES and (at == 1 or not _shown(sample[at - 1]).isalpha())
