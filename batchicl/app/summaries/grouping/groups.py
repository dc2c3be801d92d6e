"""A column's values as groups of rows: dates by their period, and anything else as it is."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from batchicl.app.summaries.grouping.date_options import AS_WRITTEN, DateOptions
from batchicl.app.summaries.grouping.dates import read_dates
from batchicl.app.summaries.grouping.periods import NamedPeriods, find_named_periods, name_periods
from batchicl.task.inputs import format_list, is_missing
from batchicl.task.spelling import label_key, shorten

BLANK = "(blank)"
MAX_GROUPS = 500
"""More groups than this are refused. It is a rough choice, with room for each day of a year."""
MOST_STEPS = 60
"""Consecutive whole numbers are a sequence up to this many, which leaves room for the weeks of a year."""
NEARLY_ALL = 0.9
"""With this many different values for each row, a column names its rows and does not group them."""
ROWS_TO_WARN = 5
"""From this many rows on, such a column gets a warning."""
ROWS_TO_REFUSE = 30
"""A few rows may well differ by chance, so such a column is refused only from this many rows on."""

# A table's library writes whole numbers as 3.0 once their column has a blank.
_WHOLE_FLOAT = re.compile(r"-?\d+\.0")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9]\d*")
_HAS_TIME_OR_DATE = re.compile(r"\d:\d\d|\d[/.-]\d\d?[/.-]\d")


class Groups(NamedTuple):
    """The groups that a summary compares."""

    names: list[Any]
    """The names in their order. `BLANK` comes last, and is in no sequence. Rows with no groups have the name None."""
    members: np.ndarray
    """Each row's number among the names [rows]."""
    kind: Literal["dates", "sequence", "categories"] = "categories"
    """The kind of the groups. A sequence has an order but no calendar, as several files have."""


def groups_of(values: Sequence[Any], period: str | None = None, date_order: str | None = None) -> Groups:
    """Group the values that a program passes. Those that are no dates become the groups' names, unchanged."""
    options = DateOptions("by", period, date_order, is_command=False)
    texts = _as_texts(values)
    return _group_dates(texts, options) or _group_values(values, texts, options)


def find_groups(cells: Sequence[Any], name: str, period: str | None = None, order: str | None = None) -> Groups:
    """Group the cells of a file's column, which messages call `name`. Spellings such as EU and eu are one group."""
    options = DateOptions(name, period, order)
    texts = _as_texts(cells)
    if groups := _group_dates(texts, options):
        return groups
    return _group_values(_merge_spellings(texts), texts, options)


def number_groups(values: Sequence[Any], name: str = "by") -> Groups:
    """Make a group of each value. Numbers are sorted, and other values keep the order in which they first appear."""
    distinct = _distinct(values)
    if len(distinct) > MAX_GROUPS:
        raise ValueError(f"There are {len(distinct):,} different values in {name}, and the limit is {MAX_GROUPS}.")
    if all(isinstance(value, int | float | np.number) for value in distinct):
        distinct.sort()
    groups = _in_order(values, distinct)
    is_sequence = len(distinct) > 1 and (_are_steps(distinct) or _are_blocks(groups.members, len(distinct)))
    return groups._replace(kind="sequence" if is_sequence else "categories")


def _as_texts(values: Sequence[Any]) -> list[str]:
    """Write each value as a file would hold it, with an empty text for a blank."""
    texts = ["" if _is_blank(value) else str(value).strip() for value in values]
    if all(_WHOLE_FLOAT.fullmatch(text) for text in texts if text):
        return [text.removesuffix(".0") for text in texts]
    return texts


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return is_missing(value) or (isinstance(value, np.datetime64) and bool(np.isnat(value)))


def _distinct(values: Sequence[Any]) -> list[Any]:
    return [value for value in dict.fromkeys(values) if not _is_blank(value)]


def _in_order(values: Sequence[Any], names: list[Any]) -> Groups:
    """Number the rows by the given names. Any other value counts as blank."""
    if not names:
        return Groups([None], np.zeros(len(values), int))
    number_of = {name: at for at, name in enumerate(names)}
    members = np.array([number_of.get(value, len(names)) for value in values])
    has_blanks = members.max() == len(names)
    return Groups([*names, BLANK] if has_blanks else names, members)


def _are_steps(names: list[Any]) -> bool:
    """Tell whether sorted names are a few consecutive whole numbers."""
    if len(names) > MOST_STEPS or any(isinstance(name, bool) for name in names):
        return False
    if not all(isinstance(name, int | float | np.number) and float(name).is_integer() for name in names):
        return False
    return bool(int(names[-1]) - int(names[0]) == len(names) - 1)


def _are_blocks(members: np.ndarray, count: int) -> bool:
    """Tell whether the rows of each of `count` groups follow one another, as in lists that were joined."""
    filled = members[members < count]
    return bool(np.count_nonzero(np.diff(filled)) == count - 1)


def _group_dates(texts: list[str], options: DateOptions) -> Groups | None:
    """Group rows by the period that their date falls in, or return None if they have no dates."""
    distinct = _distinct(texts)
    if not distinct or options.period == AS_WRITTEN or find_named_periods(distinct, options):
        return None
    dates = read_dates(distinct, options)
    if not dates.days:
        return None
    name_of = name_periods(dates, options)
    names = sorted(set(name_of.values()))
    if len(names) > MAX_GROUPS:
        raise ValueError(
            f"The dates in {options.name} fall in {len(names):,} periods, and the limit is {MAX_GROUPS}. Choose longer "
            f"ones, as with {options.spell('period', 'year')}."
        )
    if unread := [shorten(text) for text in distinct if text not in dates.days]:
        warnings.warn(
            f"In {options.name}, these are no dates, and count as blank: {format_list(unread, 3)}.", stacklevel=2
        )
    periods = [name_of[dates.days[text]] if text in dates.days else None for text in texts]
    return _in_order(periods, names)._replace(kind="dates")


def _group_values(values: Sequence[Any], texts: list[str], options: DateOptions) -> Groups:
    """Make a group of each value. `texts` has the same values as a file would hold them."""
    if options.period == AS_WRITTEN or not any(texts):
        return number_groups(values, options.name)
    distinct = _distinct(texts)
    periods = find_named_periods(distinct, options)
    _check_period(periods, distinct, options)
    if periods and len(distinct) <= MAX_GROUPS:
        place_of = {text: at for at, text in enumerate(periods.texts)}
        places = {value: place_of[text] for value, text in zip(values, texts, strict=True) if text}
        return _in_order(values, sorted(places, key=places.__getitem__))._replace(kind="dates")
    _check_repeats(_distinct(values), sum(map(bool, texts)), options)
    return number_groups(values, options.name)


def _check_period(periods: NamedPeriods | None, texts: list[str], options: DateOptions) -> None:
    """Refuse to group by a period, or to read in an order, what has no dates."""
    examples = format_list([shorten(text) for text in texts[:4]], 3)
    if periods is None and options.expects_dates:
        raise ValueError(f"There are no dates in {options.name}, but values such as {examples}.")
    if periods and options.period not in (None, periods.period):
        raise ValueError(
            f"The values in {options.name} are {periods.period}s, such as {examples}, and cannot be grouped by "
            f"{options.period}. Leave out {options.spell('period', str(options.period))}."
        )


def _check_repeats(distinct: list[Any], rows: int, options: DateOptions) -> None:
    """Speak up where there would be a group for nearly every row, or too many groups, and name the likely cause."""
    is_too_many = len(distinct) > MAX_GROUPS
    if not is_too_many and (rows < ROWS_TO_WARN or len(distinct) < NEARLY_ALL * rows):
        return
    example = shorten(str(distinct[0]))
    found = f"There are {len(distinct):,} different values in the {rows:,} rows of {options.name}, such as {example!r}."
    if _HAS_TIME_OR_DATE.search(example):
        cause = "If they are dates, they could not be read: write them like 2026-01-31."
    else:
        cause = "Ids, amounts and free text do not make groups: choose values that recur."
    if is_too_many:
        raise ValueError(f"{found} The limit is {MAX_GROUPS} groups. {cause}")
    message = f"{found} {cause} {options.how_to_keep_values}"
    if rows >= ROWS_TO_REFUSE:
        raise ValueError(message)
    warnings.warn(message, stacklevel=2)


def _merge_spellings(texts: list[str]) -> list[Any]:
    """Turn a column of whole numbers into numbers, and give any other value its commonest spelling."""
    counts = Counter(filter(None, texts))
    if all(map(_WHOLE_NUMBER.fullmatch, counts)):
        return [int(text) if text else None for text in texts]
    commonest = {label_key(text): text for text, _ in reversed(counts.most_common())}
    spelling_of = {text: commonest[label_key(text)] for text in counts}
    return [spelling_of.get(text) for text in texts]
