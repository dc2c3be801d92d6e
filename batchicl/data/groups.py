"""A column's values as groups of rows: dates by week or month, and anything else as it is."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any, Literal, NamedTuple

import numpy as np

from batchicl.task.inputs import format_list, is_missing
from batchicl.task.spelling import label_key, shorten

MAX_GROUPS, MAX_DATES = 500, 50_000
BLANK = "(blank)"
# Dates that span more than this are grouped by month.
MOST_WEEKS = timedelta(weeks=6)
_EXCEL_EPOCH = date(1899, 12, 30)
# A date counts as it is written, whatever its time zone.
_TIME = re.compile(
    r"(?i)(?:T|,? ?(?:at )?)\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\.?)?"
    r"(?: ?(?:Z|[A-Z]{3,4}\b))?(?: ?[+-]\d\d:?(?:\d\d)?)?"
)
_YEAR_LAST = re.compile(r"(?<![\d./-])(\d\d?)([./-]) ?(\d\d?)\2 ?\d\d")
# dateparser would also find a date in a version such as 1.2.10, in a name such as May, and a wrong one in 2026-W12.
_LIKELY_DATE = re.compile(r"(19|20)\d\d|\d[/-]\d\d?[/-]\d\d|\d\d\.\d\d\.\d\d|\d\W[^\W\d]{3,}\W+\d\d")
_LONGER_PERIOD = re.compile(r"(?i)(?<![a-z])(Q|H|FY|[CK]?W|week)\W?\d")


class Groups(NamedTuple):
    """The groups that a summary compares."""

    names: list[Any]
    """In their order. `BLANK` comes last, and is never part of a sequence. Rows with no groups have the one name None."""
    members: np.ndarray
    """[rows] Each row's number among the names."""
    kind: Literal["dates", "sequence", "categories"] = "categories"
    """A sequence has an order but no calendar, as several files have."""


def number_groups(values: Sequence[Any], name: str = "by", is_sorted: bool = False) -> Groups:
    """Texts keep the order in which they first appear, as the names of months need."""
    distinct = [value for value in dict.fromkeys(values) if not is_missing(value)]
    if len(distinct) > MAX_GROUPS:
        raise ValueError(f"{name} has {len(distinct):,} different values, and the limit is {MAX_GROUPS} groups.")
    if not distinct:
        return Groups([None], np.zeros(len(values), int))
    if is_sorted or all(isinstance(value, int | float | np.number) for value in distinct):
        distinct.sort()
    number_of = {value: at for at, value in enumerate(distinct)}
    numbers = np.array([number_of.get(value, len(distinct)) for value in values])
    return Groups(distinct + [BLANK] * bool(numbers.max() == len(distinct)), numbers)


def find_groups(cells: Sequence[Any], name: str, period: str | None = None, order: str | None = None) -> Groups:
    """`order` is "dmy" or "mdy". With a `period`, numbers count as dates too."""
    if period not in (None, "week", "month"):
        raise ValueError(f"The period is 'week' or 'month', not {period!r}.")
    written = ["" if is_missing(cell) else str(cell).strip() for cell in cells]
    texts = [_TIME.sub("", text).strip() for text in written]
    counts = Counter(filter(None, texts))
    dates = _read_dates(counts, name, bool(period), order)
    if not dates:
        if period:
            raise ValueError(f"{name} has no dates, but values such as {format_list(list(counts), 3)}.")
        return number_groups(_merge_spellings(written), name)
    if unread := [text for text in counts if text not in dates]:
        warnings.warn(f"In {name}, these are no dates, and count as blank: {format_list(unread, 3)}.", stacklevel=2)
    days = set(dates.values())
    by_week = period == "week" if period else max(days) - min(days) <= MOST_WEEKS and any(day.day > 1 for day in days)
    names = {
        text: f"week of {day - timedelta(day.weekday())}" if by_week else f"{day:%Y-%m}" for text, day in dates.items()
    }
    return number_groups(list(map(names.get, texts)), name, is_sorted=True)._replace(kind="dates")


def _merge_spellings(texts: list[str]) -> list[Any]:
    counts = Counter(filter(None, texts))
    if all(text.isdecimal() and str(int(text)) == text for text in counts):
        return [int(text) if text else None for text in texts]
    spellings = {label_key(text): text for text, _ in reversed(counts.most_common())}
    return list(map({text: spellings[label_key(text)] for text in counts}.get, texts))


def _read_dates(counts: Counter[str], name: str, is_stated: bool, order: str | None) -> dict[str, date]:
    """Empty unless most rows have one."""
    tried = dict(counts.most_common(20))
    dated = (
        count for text, count in tried.items() if any(_read_date(text, each, is_stated) for each in ("DMY", "MDY"))
    )
    if 2 * sum(dated) <= sum(tried.values()):
        return {}
    if sum(not text.replace(".", "", 1).isdecimal() for text in counts) > MAX_DATES:
        raise ValueError(f"{name} has over {MAX_DATES:,} different dates. Write them like 2026-01-31.")
    order = (order or _find_order(list(counts), name)).upper()
    return {text: day for text in counts if (day := _read_date(text, order, is_stated))}


def _find_order(texts: list[str], name: str) -> str:
    found = [match for match in map(_YEAR_LAST.search, texts) if match and int(match[1]) != int(match[3])]
    day_first, month_first = ([match.string for match in found if int(match[at]) > 12] for at in (1, 3))
    if day_first and month_first:
        raise ValueError(f"{name} has the day first in {day_first[0]!r}, and the month first in {month_first[0]!r}.")
    if not day_first and not month_first and (unclear := [match.string for match in found if match[2] != "."]):
        raise ValueError(
            f"In {name}, {shorten(unclear[0])!r} may have the day or the month first. Say which with --date-order, or "
            "write dates like 2026-01-31."
        )
    return "MDY" if month_first else "DMY"


def _read_date(text: str, order: str, is_stated: bool) -> date | None:
    import dateparser  # it takes half a second

    text = re.sub(r"^((?:19|20)\d\d)([01]\d)([0-3]\d)$", r"\1-\2-\3", text)
    if re.fullmatch(r"\d+(\.\d+)?", text) and not re.fullmatch(r"\d\d?\.\d{4}|\d{4}\.\d\d", text):
        number = float(text)
        if not (is_stated and number < 1e13):
            return None
        if number < 1e5:
            return _EXCEL_EPOCH + timedelta(number)
        return date(1970, 1, 1) + timedelta(seconds=number if number < 1e10 else number / 1000)
    if _LONGER_PERIOD.search(text) or not (_LIKELY_DATE.search(text) or (is_stated and _YEAR_LAST.search(text))):
        return None
    settings: Any = {
        "DATE_ORDER": "YMD" if re.match(r"\d{4}", text) else order,
        "PARSERS": ["absolute-time"],
        "REQUIRE_PARTS": ["month", "year"],
        "PREFER_DAY_OF_MONTH": "first",
    }
    parsed = dateparser.parse(text, settings=settings)
    return parsed.date() if parsed else None
