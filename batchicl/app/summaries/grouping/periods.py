"""Periods of the calendar: the one that a day falls in, and the order of those that a column names itself."""

import calendar
import re
from collections.abc import Sequence
from datetime import date, timedelta
from typing import NamedTuple

from batchicl.app.summaries.grouping.date_options import DateOptions
from batchicl.app.summaries.grouping.dates import Dates

MOST_WEEKS = timedelta(weeks=6)
"""Dates that span more than this are grouped by month."""
MOST_MONTHS = timedelta(days=3653)
"""Dates that span more than ten years are grouped by year."""

_YEAR = re.compile(r"(?:19|20)\d\d")
_MONTH_NUMBER = re.compile(r"0?[1-9]|1[0-2]")
_TITLE_OF_MONTHS = re.compile(r"(?i)month(?!s|ly)")
_MONTH_OF_NAME = {
    names[month].casefold(): month for names in (calendar.month_name, calendar.month_abbr) for month in range(1, 13)
} | {"sept": 9}
_YEAR_OF_PART = r"(?:FY ?)?(?:\d{4}|'?\d\d)"
_PARTS_OF_YEAR = {
    "week": r"(?:[CK]?W|week)\W?(?P<number>[0-4]?\d|5[0-3])",
    "quarter": r"Q(?P<number>[1-4])",
    "half-year": r"H(?P<number>[12])",
}
_FISCAL_YEAR = re.compile(r"(?i)FY ?(?:\d\d)?\d\d")
_SPAN_OF_YEARS = re.compile(r"((?:19|20)\d\d)[/-](?:19|20)?(\d\d)")
# With no year beside them, W1 and H1 are as likely to be codes.
_PART_WITH_NO_YEAR = {"week": re.compile(r"(?i)week ?\d\d?"), "quarter": re.compile(r"(?i)Q[1-4]")}
# Of so many distinct days, one at each end may be a mistake.
DAYS_PER_STRAY = 20


class NamedPeriods(NamedTuple):
    """The values of a column that are periods already, such as 2026, March or 2026-W12."""

    period: str
    texts: list[str]
    """The values, in the order of the calendar."""


def name_periods(dates: Dates, options: DateOptions) -> dict[date, str]:
    """Name the period of each day, so that the names sort in the order of the calendar."""
    days = set(dates.days.values())
    period = options.period or _period_for(days, has_whole_months=bool(dates.whole_month))
    if dates.whole_month and period in ("day", "week"):
        raise ValueError(f"In {options.name}, {dates.whole_month!r} is a whole month, so its {period} is not known.")
    return {day: _name_period(day, period) for day in days}


def _period_for(days: set[date], has_whole_months: bool) -> str:
    ordered = sorted(days)
    span = ordered[-1] - ordered[0]
    # A few mistyped years must not turn months into years.
    strays = len(ordered) // DAYS_PER_STRAY
    if ordered[-1 - strays] - ordered[strays] > MOST_MONTHS:
        return "year"
    stand_for_months = has_whole_months or all(day.day == 1 for day in days)
    return "month" if stand_for_months or span > MOST_WEEKS else "week"


def _name_period(day: date, period: str) -> str:
    match period:
        case "day":
            return day.isoformat()
        case "week":
            return f"week of {day - timedelta(day.weekday())}"
        case "month":
            return f"{day.year:04}-{day.month:02}"
        case "quarter":
            return f"{day.year:04}-Q{(day.month + 2) // 3}"
        case _:
            return f"{day.year:04}"


def find_named_periods(texts: Sequence[str], options: DateOptions) -> NamedPeriods | None:
    """Put distinct texts in order, if all of them name periods of one length."""
    if all(map(_YEAR.fullmatch, texts)) or all(map(_FISCAL_YEAR.fullmatch, texts)):
        return NamedPeriods("year", sorted(texts, key=_digits_of))
    if options.period in (None, "year") and len(texts) > 1 and all(map(_is_span_of_years, texts)):
        return NamedPeriods("year", sorted(texts))
    if months := _months_of(texts, options):
        return NamedPeriods("month", _in_order_of_months(months))
    for period, part in _PARTS_OF_YEAR.items():
        if places := _places_in_years(texts, part):
            return NamedPeriods(period, sorted(texts, key=places.__getitem__))
    for period, pattern in _PART_WITH_NO_YEAR.items():
        if all(map(pattern.fullmatch, texts)):
            return NamedPeriods(period, sorted(texts, key=_digits_of))
    return None


def _digits_of(text: str) -> int:
    return int(re.sub(r"\D", "", text))


def _is_span_of_years(text: str) -> bool:
    """Tell whether a text names a year and the next, as the school year 2011-12 does."""
    match = _SPAN_OF_YEARS.fullmatch(text)
    return match is not None and (int(match[1]) + 1) % 100 == int(match[2])


def _months_of(texts: Sequence[str], options: DateOptions) -> dict[str, int]:
    if all(map(_MONTH_NUMBER.fullmatch, texts)):
        # Ratings and levels are small numbers too, but they seldom run from 1 to 12.
        are_months = options.period == "month" or len(texts) == 12 or _TITLE_OF_MONTHS.search(options.name)
        return {text: int(text) for text in texts} if are_months else {}
    months = {}
    for text in texts:
        month = _MONTH_OF_NAME.get(text.casefold().removesuffix("."))
        if month is None:
            return {}
        months[text] = month
    return months


def _in_order_of_months(months: dict[str, int]) -> list[str]:
    """Start from January, unless the months are an unbroken run over the new year, such as November to February."""
    present = set(months.values())
    starts = [month for month in present if (month - 2) % 12 + 1 not in present]
    first = starts[0] if len(starts) == 1 else 1
    if not starts:
        # A full year may begin in any month, which only the order of the rows can show.
        as_listed = list(dict.fromkeys(months.values()))
        if as_listed == sorted(present, key=lambda month: (month - as_listed[0]) % 12):
            first = as_listed[0]
    return sorted(months, key=lambda text: (months[text] - first) % 12)


def _places_in_years(texts: Sequence[str], part: str) -> dict[str, tuple[int, int]]:
    """Find each text's year and its number within the year. The result is empty unless all have both."""
    year = f"(?P<year>{_YEAR_OF_PART})"
    patterns = [re.compile(pattern, re.IGNORECASE) for pattern in (rf"{year}\W*{part}", rf"{part}\W+{year}")]
    places = {}
    for text in texts:
        match = patterns[0].fullmatch(text) or patterns[1].fullmatch(text)
        if match is None:
            return {}
        places[text] = _digits_of(match["year"]), int(match["number"])
    return places
