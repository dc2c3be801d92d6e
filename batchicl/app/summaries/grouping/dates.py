"""The day that each value of a column means, however it is written."""

import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import MAXYEAR, MINYEAR, UTC, date, datetime, timedelta
from functools import cache
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from batchicl.app.summaries.grouping.date_numbers import NUMBER, YEAR_AND_MONTH, read_digits, read_elapsed
from batchicl.app.summaries.grouping.date_options import DateOptions
from batchicl.app.summaries.grouping.date_order import THREE_NUMBERS, find_order, readings_of, starts_with_year
from batchicl.task.inputs import format_list
from batchicl.task.spelling import shorten

SAMPLE_SIZE = 20
"""So many values decide whether a column holds dates."""
MAX_PARSED = 20_000
"""dateparser takes a few milliseconds for a value, and is given up to four for each day and zone."""
MAX_FAILURES = 50
"""dateparser tries every language before it gives up, which can take a second."""
LIKELY_YEARS = range(2000, 2050)
"""Serial numbers and Unix times are suspected, unasked, only if they all fall in these years."""

_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:$|[T ])|\d{8}T")
_CLOCK = re.compile(r"(?<![\d+])([01]?\d|2[0-3]):([0-5]\d)(?::\d\d(?:[.,]\d+)?)?")
# dateparser would also find a date in a version such as 1.2.10, in a name such as May, and a wrong one in 2026-W12.
_LIKELY_DATE = re.compile(
    r"""(?<!\d)(19|20)\d\d(?!\d)           # a full year
    | \d[/-]\d\d?[/-]\d\d                  # 1/2/26
    | \d\d\.\d\d\.\d\d | \d\.\d\d,?\s\d\d?:  # 01.02.26, or 1.2.26 with a time
    | \d\W+[^\W\d]{3,}\W+\d\d              # 1-Feb-26
    | [^\W\d]{3}\.?\s\d\d?,\s\d\d          # Feb 1, 26
    | \d\d\s?[年년]""",
    re.VERBOSE,
)
_NO_DAY_OR_MONTH = re.compile(r"(?i)^v\d|(?<![a-z])(?:(?:Q|FY|[CK]?W|week)\W?\d|H[12]\b)")
_MONTH_WITH_DOT = re.compile(r"\d\d?\.(?:19|20)\d\d|(?:19|20)\d\d\.\d\d")
_VERSION_OR_DATE = re.compile(r"\d{4}\.[1-9]\d?\.[1-9]\d?")
_TITLE_OF_DATES = re.compile(r"(?i:date|time|created|updated|(?<![a-z])(?:day|ts|datum|fecha)(?![a-z]))|_at\b")
# dateparser cannot read the dates of Twitter and of web servers' logs.
_OTHER_FORMATS = ("%a %b %d %H:%M:%S %z %Y", "%d/%b/%Y:%H:%M:%S %z")


class Dates(NamedTuple):
    """What was read from a column."""

    days: dict[str, date]
    """The day of each value that has one. This is empty if the column does not hold dates."""
    whole_month: str | None = None
    """A value that names a month but no day, if there is one. Such values count as the month's first day."""


class _Parsed(NamedTuple):
    moment: datetime
    has_day: bool


def read_dates(texts: Sequence[str], options: DateOptions) -> Dates:
    """Read the distinct values of a column, if most of them are dates."""
    numbers, others = list[str](), list[str]()
    for text in texts:
        is_number = NUMBER.fullmatch(text) and not _MONTH_WITH_DOT.fullmatch(text)
        (numbers if is_number else others).append(text)

    moments = _read_numbers(numbers, options)
    whole_months = list(filter(YEAR_AND_MONTH.fullmatch, moments))
    share_of_dates = (len(moments) + len(others) * _share_of_dates(others, options)) / len(texts)
    if share_of_dates < 0.5 or (share_of_dates == 0.5 and not options.expects_dates):
        return Dates({})
    _ask_about_versions(others, options)

    iso = {text: moment for text in others if (moment := _read_iso(text))}
    free_form, more_months = _read_free_form([text for text in others if text not in iso], options)
    moments |= iso | free_form
    # Programs write the first or the last year that there is for a date that is missing.
    days = _days_of({text: moment for text, moment in moments.items() if MINYEAR < moment.year < MAXYEAR}, options)
    return Dates(days, min(whole_months + more_months, default=None))


def _read_numbers(numbers: list[str], options: DateOptions) -> dict[str, datetime]:
    """Read numbers as dates if the user says so, or if nothing else would explain them all."""
    if options.expects_dates:
        return {text: moment for text in numbers if (moment := read_digits(text) or read_elapsed(text))}
    # A zero often stands in for a missing date.
    numbers = [text for text in numbers if text != "0"]
    moments = {}
    needs_epoch = None
    for text in numbers:
        moment = read_digits(text)
        if moment is None:
            moment = read_elapsed(text)
            if moment is None or moment.year not in LIKELY_YEARS:
                return {}
            needs_epoch = needs_epoch or text
        moments[text] = moment
    # Postcodes, prices and ids look the same, so only the column's title can settle it.
    if needs_epoch and not _TITLE_OF_DATES.search(options.name):
        warnings.warn(
            f"The numbers in {options.name} may be dates, with {needs_epoch} for {moments[needs_epoch].date()}. If so, "
            f"pass {options.spell('period', 'month')}, or another period.",
            stacklevel=2,
        )
        return {}
    return moments


def _share_of_dates(texts: list[str], options: DateOptions) -> float:
    """Estimate from an even sample how many of the texts are dates in some order."""
    sample = texts[:: len(texts) // SAMPLE_SIZE + 1]
    dates = 0
    for text in sample:
        if _read_iso(text):
            dates += 1
        elif _LIKELY_DATE.search(text) or (options.expects_dates and THREE_NUMBERS.search(text)):
            order = next(iter(readings_of(text) or ["dmy"]))
            dates += _parse(text, order) is not None
    return dates / len(sample) if sample else 0


def _ask_about_versions(texts: list[str], options: DateOptions) -> None:
    if texts and not options.expects_dates and all(map(_VERSION_OR_DATE.fullmatch, texts)):
        raise ValueError(
            f"In {options.name}, {texts[0]!r} may be a date ({options.spell('date_order', 'ymd')}) or a version "
            f"({options.spell('period', 'none')}). Say which."
        )


def _read_iso(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text) if _ISO.match(text) else None
    except ValueError:
        return None


def _read_free_form(texts: list[str], options: DateOptions) -> tuple[dict[str, datetime], list[str]]:
    """Read texts with dateparser, and return their moments and those of them that name no day."""
    alike = _by_half_day(text for text in texts if _LIKELY_DATE.search(text) or THREE_NUMBERS.search(text))
    if len(alike) > MAX_PARSED:
        raise ValueError(
            f"There are too many different days in {options.name} to read them in the form {shorten(alike[0][0][0])!r}"
            f": the limit is {MAX_PARSED:,}, counting each half of a day and each zone. Write them like 2026-01-31."
        )
    order = find_order((members[0][0] for members in alike), options)

    moments, whole_months, failures = {}, [], []
    for members in alike:
        first_text, first_minutes = members[0]
        parsed = _parse(first_text, order)
        if parsed is None:
            failures.append(first_text)
            if len(failures) > MAX_FAILURES:
                raise ValueError(
                    f"Over {MAX_FAILURES} values in {options.name} cannot be read as dates, such as "
                    f"{format_list(list(map(shorten, failures)), 3)}. Write them like 2026-01-31."
                )
            continue
        if not parsed.has_day:
            whole_months.append(first_text)
        for text, minutes in members:
            moments[text] = parsed.moment + timedelta(minutes=minutes - first_minutes)
    return moments, whole_months


def _by_half_day(texts: Iterable[str]) -> list[list[tuple[str, int]]]:
    """Gather the texts that differ only in their clock, each with its minutes, so that one can be parsed for all.

    Hours from 12 are kept apart, since 12:30 AM comes before 1:30 AM and 12:30 without AM comes after 1:30.
    """
    alike: dict[Any, list[tuple[str, int]]] = {}
    for text in texts:
        clock = _CLOCK.search(text)
        if clock is None:
            alike[text] = [(text, 0)]
            continue
        hour, minute = int(clock[1]), int(clock[2])
        key = text[: clock.start()], hour >= 12, text[clock.end() :]
        alike.setdefault(key, []).append((text, 60 * hour + minute))
    return list(alike.values())


def _parse(text: str, order: str) -> _Parsed | None:
    if _NO_DAY_OR_MONTH.search(text):
        return None
    for each in _OTHER_FORMATS:
        with suppress(ValueError):
            return _Parsed(datetime.strptime(text, each), has_day=True)
    if starts_with_year(text):
        order = "ymd"
    # dateparser only prefers an order, and would try the others on numbers that do not fit it.
    readings = readings_of(text)
    if readings is not None and order not in readings:
        return None
    found = _parser(order).get_date_data(text)
    return _Parsed(found.date_obj, has_day=found.period not in ("month", "year")) if found.date_obj else None


@cache
def _parser(order: str) -> Any:
    import dateparser  # it takes half a second

    settings: Any = {
        "DATE_ORDER": order.upper(),
        "PARSERS": ["absolute-time"],
        "REQUIRE_PARTS": ["month", "year"],
        "PREFER_DAY_OF_MONTH": "first",
    }
    return dateparser.DateDataParser(settings=settings)


def _days_of(moments: dict[str, datetime], options: DateOptions) -> dict[str, date]:
    """Take each date as it is written, unless zones are mixed: then one instant could fall on two days."""
    if _is_one_zone(moments.values()):
        return {text: moment.date() for text, moment in moments.items()}
    warnings.warn(f"The times in {options.name} are in several zones, so their days are those of UTC.", stacklevel=2)
    return {text: (moment.astimezone(UTC) if moment.tzinfo else moment).date() for text, moment in moments.items()}


def _is_one_zone(moments: Iterable[datetime]) -> bool:
    """Tell whether the clocks of one place, with its summer and winter time, would have shown all these offsets."""
    one_a_day = {(moment.date(), moment.utcoffset()): moment for moment in moments if moment.tzinfo}
    if len({offset for _, offset in one_a_day}) <= 1:
        return True
    return any(
        all(moment.astimezone(zone).utcoffset() == offset for (_, offset), moment in one_a_day.items())
        for zone in map(ZoneInfo, available_timezones())
    )
