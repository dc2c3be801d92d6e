"""Rows under the header that are headers too: a survey's second row, or the header again where exports were joined.

They are no texts, so they are neither learned, answered nor counted. An output still has them in their places.
"""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any

from batchicl.data.documents import FILE
from batchicl.data.table import ExtraHeader, Row, Table, is_blank
from batchicl.task.spelling import plain

# SurveyMonkey writes these under a question that has no parts.
_SURVEY_SUBTITLES = {"open-ended response", "response", "other (please specify)"}
# Qualtrics has the questions, and then their ids, under the header.
_QUALTRICS_IDS = ('{"ImportId":', "{'ImportId':")
_NUMBER_OR_DATE = re.compile(r"(?i)[\d\W_]*\d[\d\W_tz]*([ap]m)?")
_WORDS = re.compile(r"\D*[^\W\d]{2}\D*")
# These words stand for a missing number, so they are no sign of a title.
_NO_VALUE = {"na", "n/a", "nan", "null", "none", "unknown"}
# A second header row is judged against this many of the first rows. It is a rough choice, not tuned.
_SAMPLE_ROWS = 50
# Only this much of a cell is matched as a number or a date, which bounds the work. It is a rough choice, not tuned.
_MATCHED_CHARACTERS = 100


def set_aside_headers(table: Table) -> Table:
    """Return the table without its extra header rows, which it then lists apart."""
    subheaders = _find_subheaders(table)
    extra = [*(ExtraHeader(0, row) for row in subheaders), *_find_repeats(table, subheaders)]
    if not extra:
        return table
    numbers = [header.row.number for header in extra]
    if not any(map(_has_qualtrics_ids, subheaders)):  # those ids leave no doubt, so they need no warning
        what = "a further header, and not as a text" if len(numbers) == 1 else "further headers, and not as texts"
        warnings.warn(f"In {table.name}, reading {table.list_rows(numbers)} as {what}.", stacklevel=2)
    skipped = set(numbers)
    subtitles = [_as_title(cell) for cell in subheaders[0].cells] if subheaders else []
    return replace(
        table,
        columns=_name_columns(table.columns, subtitles) if subtitles else table.columns,
        rows=lambda: (row for row in table.rows() if row.number not in skipped),
        count=table.count - len(extra),
        subtitles=tuple(subtitles),
        extra_headers=tuple(extra),
    )


def has_subtitles(titles: Sequence[Any], second: Sequence[Any], below: Sequence[Row]) -> bool:
    """Tell whether the `second` row names the parts of the questions above it, as in a survey's export.

    Such a row is blank under an id, or under the first two titles, where the rows `below` are not.
    """
    pairs = zip_longest(map(_as_title, titles), map(_as_title, second), fillvalue="")
    titles, second = zip(*pairs, strict=True)  # both now have the same length
    used = [at for at in range(_first_own(titles), len(titles)) if titles[at] or second[at]]
    gaps = [at for at in used if not second[at] and _is_mostly_filled(below, at)]
    starts_with_gaps = len(gaps) > 1 and not any(second[at] for at in used if at < gaps[1])
    lacks_an_id = starts_with_gaps or any(_has_id_title(titles[at]) for at in gaps)
    # A title spans its parts, so all but the first have none. The output of `predict` has named them after the part.
    has_parts = any(second[at] and second[at - 1] and _is_unnamed(titles[at], second[at]) for at in used[1:])
    has_survey_words = not _SURVEY_SUBTITLES.isdisjoint(map(plain, second))
    return lacks_an_id and (has_parts or has_survey_words)


def _find_subheaders(table: Table) -> list[Row]:
    """Return the rows that continue the header."""
    sample = list(islice(table.rows(), _SAMPLE_ROWS))
    for count, row in enumerate(sample[:2], 1):
        if _has_qualtrics_ids(row):
            return sample[:count]
    if len(sample) < 2 or not all(isinstance(cell, str) or is_blank(cell) for cell in sample[0].cells):
        return []
    second = sample[0].cells
    start = _first_own(table.columns)
    below = [row for row in sample if row.cells[start:] != second[start:] and not _repeats(table.columns, row.cells)]
    is_header = has_subtitles(table.columns, second, below) or _has_long_titles(table.columns, second, below)
    return sample[:1] if is_header else []


def _has_long_titles(titles: Sequence[str], second: Sequence[Any], below: Sequence[Row]) -> bool:
    """Tell whether the `second` row spells out the titles. It then has words wherever the rows below have numbers."""

    def is_numeric(at: int) -> bool:
        if not _is_mostly_filled(below, at):
            return False
        filled = (str(row.cells[at]).strip() for row in below if not is_blank(row.cells[at]))
        return all(_NUMBER_OR_DATE.fullmatch(cell[:_MATCHED_CHARACTERS]) for cell in filled)

    def letters(title: Any) -> str:
        return re.sub(r"[\W_]", "", plain(title))

    if len(below) < 2 or len(titles) < 2 or _repeats(titles, second):
        return False
    numeric = [at for at in range(len(titles)) if not is_blank(second[at]) and is_numeric(at)]
    worded = [at for at in numeric if _WORDS.fullmatch(_as_title(second[at])) and plain(second[at]) not in _NO_VALUE]
    if not numeric or worded != numeric:
        return False
    # One word among numbers may be an odd value, such as a label, unless it plainly names its column.
    names_its_column = any(letters(second[at]) == letters(titles[at]) or _has_id_title(second[at]) for at in numeric)
    starts_with_numbers = numeric[0] == _first_own(titles)
    has_several_words = len({plain(second[at]) for at in numeric}) > 1
    return names_its_column or (starts_with_numbers and has_several_words)


def _find_repeats(table: Table, subheaders: list[Row]) -> Iterator[ExtraHeader]:
    """Yield each later row that repeats the header, or one of the rows that continue it."""
    titles = list(map(_key, table.columns))
    names = set(titles) - {""}
    start = _first_own(table.columns)
    continuations = [row.cells[start:] for row in subheaders]
    first_titled = next((at for at in range(start, len(titles)) if titles[at]), 0)
    rows_before = 0
    for row in islice(table.rows(), len(subheaders), None):
        # One cell is looked at first, so that an ordinary row costs little.
        may_repeat = len(names) > 1 and _key(row.cells[first_titled]) in names
        if row.cells[start:] in continuations or (may_repeat and _repeats(table.columns, row.cells)):
            yield ExtraHeader(rows_before, row)
        elif may_repeat and _reorders(titles[start:], list(map(_key, row.cells[start:]))):
            raise ValueError(
                f"{table.place(row.number)} is the header again, with its columns in another order. "
                "Give the rows below it the same order, or a file of their own."
            )
        else:
            rows_before += 1


def _repeats(titles: Sequence[str], cells: Sequence[Any]) -> bool:
    """Tell whether the cells are the titles. In the output of `predict`, such a row has gaps.

    One cell is too little to tell by, since a text may well be the word "feedback".
    """
    start = _first_own(titles)
    pairs = [(_key(title), _key(cell)) for title, cell in zip(titles[start:], cells[start:], strict=True)]
    titled = [cell for title, cell in pairs if title]
    return len(titled) > 1 and all(titled[:2]) and all(cell in ("", title) for title, cell in pairs)


def _reorders(titles: Sequence[str], cells: Sequence[str]) -> bool:
    """Tell whether the cells are two or more of the titles, with some out of place. Both are given as keys.

    Titles that are mere numbers prove nothing, since an ordinary row may have the same.
    """
    filled = [cell for cell in cells if cell]
    are_titles = len(filled) == len(set(filled)) > 1 and set(filled) <= set(titles)
    is_moved = any(cell not in ("", title) for title, cell in zip(titles, cells, strict=True))
    return are_titles and is_moved and any(map(str.isalpha, "".join(filled)))


def _first_own(titles: Sequence[str]) -> int:
    """Return the first column that is the user's. The output for several files names the file in every row."""
    return 1 if len(titles) > 2 and titles[0] == FILE else 0


def _name_columns(titles: list[str], subtitles: list[str]) -> list[str]:
    """Name each column that has no title after its subtitle, and also after its question where that is not enough."""
    uses = Counter(map(plain, [*titles, *subtitles]))
    names = []
    question = ""
    for title, subtitle in zip(titles, subtitles, strict=True):
        question = title.strip() or question
        if title.strip() or not subtitle:
            names.append(title)
        elif uses[plain(subtitle)] == 1:
            names.append(subtitle)
        else:
            names.append(f"{question} - {subtitle}")
    return names


def _has_qualtrics_ids(row: Row) -> bool:
    return any(isinstance(cell, str) and cell.startswith(_QUALTRICS_IDS) for cell in row.cells)


def _is_unnamed(title: str, subtitle: str) -> bool:
    """Tell whether a column has no title, or only one that pandas or `_name_columns` has made up for it."""
    return title in ("", subtitle) or title.startswith("Unnamed: ") or title.endswith(f" - {subtitle}")


def _has_id_title(title: str) -> bool:
    return re.fullmatch(r"(.*[ _-]|respondent|response)?id", plain(title)) is not None


def _is_mostly_filled(rows: Sequence[Row], at: int) -> bool:
    return 2 * sum(at < len(row.cells) and not is_blank(row.cells[at]) for row in rows) > len(rows)


def _as_title(cell: Any) -> str:
    return "" if is_blank(cell) else str(cell).strip()


def _key(cell: Any) -> str:
    """Normalise a cell for comparison with a title.

    Where files were joined, a byte-order mark stays before each header. It keeps the quotes after it from being parsed.
    """
    return plain(_as_title(cell).removeprefix("\N{BYTE ORDER MARK}").strip('"'))
