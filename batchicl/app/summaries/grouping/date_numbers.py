"""Dates that are written as one number: 20260131, 202601, a spreadsheet's serial number or a Unix time."""

import re
from datetime import datetime, timedelta

NUMBER = re.compile(r"\d+(?:[.,]\d+)?")
_DIGITS_OF_DATE = re.compile(r"((?:19|20)\d\d)(\d\d)(?:(\d\d)(?:(\d\d)(\d\d)(\d\d)?)?)?(?:\.0)?")
YEAR_AND_MONTH = re.compile(r"\d{6}(?:\.0)?")

_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_UNIX_EPOCH = datetime(1970, 1, 1)
# These span 1927 to 2100. Smaller numbers are far more often years, months or counts.
_FIRST_SERIAL = 10_000
_LAST_SERIAL = 73_050
# These span 1973 to 2100, which is narrow enough for a number's size to tell its unit.
_FIRST_UNIX_SECOND = 1e8
_LAST_UNIX_SECOND = 4.1e9
_UNITS_PER_SECOND = (1, 1e3, 1e6, 1e9)


def read_digits(text: str) -> datetime | None:
    """Read a number whose digits spell a year and a month, and perhaps a day and a time."""
    match = _DIGITS_OF_DATE.fullmatch(text)
    if not match:
        return None
    year, month, day, hour, minute, _ = match.groups()
    try:
        return datetime(int(year), int(month), int(day or 1), int(hour or 0), int(minute or 0))
    except ValueError:
        return None


def read_elapsed(text: str) -> datetime | None:
    """Read a number as the time since an epoch: a spreadsheet's days, or a Unix time, which gives UTC."""
    number = float(text.replace(",", "."))
    if _FIRST_SERIAL <= number <= _LAST_SERIAL:
        return _SPREADSHEET_EPOCH + timedelta(days=number)
    for units in _UNITS_PER_SECOND:
        if _FIRST_UNIX_SECOND <= number / units <= _LAST_UNIX_SECOND:
            return _UNIX_EPOCH + timedelta(seconds=number / units)
    return None
