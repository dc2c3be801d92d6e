"""Which of three numbers, as in 01/02/26, is the day, which the month and which the year."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache

from batchicl.app.summaries.grouping.date_options import DateOptions
from batchicl.task.spelling import shorten

THREE_NUMBERS = re.compile(r"(?<![\d.:/+])(\d{4}|\d\d?)([./ -]) ?(\d\d?)\2 ?(\d{4}|\d\d?)(?![\d:])")
_FORMATS = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%Y %m %d", "%y %m %d")}
_FIRST_PART = {"dmy": "day", "mdy": "month", "ymd": "year"}
# Days that are mistaken for years scatter a file over decades. A reading is given up if it has this many years, and
# several times as many as another reading.
MANY_YEARS = 10
TIMES_AS_MANY = 3

Readings = dict[str, date]
"""The day that a text means in each order that it fits."""


def readings_of(text: str) -> Readings | None:
    """Read the three numbers of a text in every order. The result is None if it has no such numbers."""
    match = THREE_NUMBERS.search(text)
    return _read_numbers(f"{match[1]} {match[3]} {match[4]}") if match else None


@lru_cache(maxsize=4096)  # a day recurs with each of its times and zones
def _read_numbers(numbers: str) -> Readings:
    readings = {}
    for order, formats in _FORMATS.items():
        for each in formats:
            with suppress(ValueError):
                readings[order] = datetime.strptime(numbers, each).date()
    return readings


def starts_with_year(text: str) -> bool:
    """Tell whether a text leaves no doubt that its year is first, as 2026/01/02 and 26年1月2日 do."""
    match = THREE_NUMBERS.search(text)
    if match:
        return len(match[1]) == len("2026")
    return bool(re.match(r"\d{4}|\d\d ?[年년]", text))


def find_order(texts: Iterable[str], options: DateOptions) -> str:
    """Find the one order in which a column's dates are written, or ask for it."""
    readings = {text: found for text in texts if not starts_with_year(text) and (found := readings_of(text))}
    if options.order:
        _check_stated_order(readings, options.order, options)
        return options.order
    orders = _without_unlikely(_fitting_orders(readings, options), readings)
    for text, found in readings.items():
        if len({found[order] for order in orders}) > 1:
            raise ValueError(_ask_for_order(text, {order: found[order] for order in orders}, options))
    return orders[0]


def _check_stated_order(readings: dict[str, Readings], order: str, options: DateOptions) -> None:
    for text, found in readings.items():
        if order not in found:
            raise ValueError(
                f"In {options.name}, {shorten(text)!r} does not fit {options.spell('date_order', order)}: it has the "
                f"{_FIRST_PART[next(iter(found))]} first."
            )


def _fitting_orders(readings: dict[str, Readings], options: DateOptions) -> list[str]:
    orders = list(_FORMATS)
    deciding = ""
    for text, found in readings.items():
        remaining = [order for order in orders if order in found]
        if not remaining:
            raise ValueError(
                f"The dates in {options.name} have the {_FIRST_PART[orders[0]]} first in {shorten(deciding)!r}, and "
                f"the {_FIRST_PART[next(iter(found))]} first in {shorten(text)!r}. Write them all in one order. "
                f"{options.how_to_keep_values}"
            )
        if remaining != orders:
            orders, deciding = remaining, text
    return orders


def _without_unlikely(orders: list[str], readings: dict[str, Readings]) -> list[str]:
    """Leave out the orders that fit the numbers, but that nobody would have meant."""
    separators = {match[2] for match in map(THREE_NUMBERS.search, readings) if match}
    # Where dates are written with dots, the month does not come first.
    if separators == {"."} and "dmy" in orders:
        orders = [order for order in orders if order != "mdy"]

    years = {order: len({found[order].year for found in readings.values()}) for order in orders}
    fewest = min(years.values())
    # With slashes a short year is seldom first, so any sign against that is enough.
    if separators == {"/"} and years.get("ymd", 0) > fewest:
        orders = [order for order in orders if order != "ymd"]
    return [order for order in orders if years[order] < max(MANY_YEARS, TIMES_AS_MANY * fewest)]


def _ask_for_order(text: str, readings: Readings, options: DateOptions) -> str:
    choices = [f"{day.day} {day:%B %Y} ({options.spell('date_order', order)})" for order, day in readings.items()]
    return (
        f"In {options.name}, {shorten(text)!r} may be {' or '.join(choices)}. Say which. {options.how_to_keep_values}"
    )
