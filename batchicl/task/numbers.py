"""Numbers as people write them. Cells, labels and the values of JSON answers are all read by this one grammar."""

import math
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

import regex

# By the decimal mark. Digits are grouped by threes, or as in India by twos before the last three.
_FORMS = {
    point: regex.compile(rf"(?:(?!0)\d{{1,3}}(?:[{group} ']\d{{3}})+|{indian}\d+)(?:[{point}]\d+)?{leading}")
    for point, group, indian, leading in (
        (".", ",", r"(?!0)\d\d?(?:,\d\d)+,\d{3}|", r"|\.\d+"),
        (",", ".", "", ""),
    )
}
_SIGNS = str.maketrans(
    "\N{MINUS SIGN}\N{RIGHT SINGLE QUOTATION MARK}\N{ARABIC THOUSANDS SEPARATOR}\N{ARABIC DECIMAL SEPARATOR}", "-''."
)
# A float holds no more exactly.
_MAX_DIGITS = 15

_POWERS = {
    word: power
    for power, words in {
        2: "hundred 百",
        3: "k thousand tsd tausend mil mille mila тыс тысяч тысячи हज़ार हजार 千 천",
        4: "万 萬 만",
        5: "lakh lakhs lac lacs लाख",
        6: "m mm mn mln mio million millions millionen miljoen millón millones milione milioni milhão milhões млн",
        7: "cr crore crores करोड़",
        8: "亿 億 억",
        9: "b bn billion billions mrd mld milliard milliards milliarde milliarden miljard miliardi млрд",
        12: "tn trillion trillions billionen",
    }.items()
    for word in words.split()
}
# These letters are also units and parts of names, as in "5m of cable" and "seat 12B".
_ONLY_FOR_MONEY = ("m", "mm", "b")
_SCALE = r"(?:[ -]?(?i:\L<words>)(?!\w)|\L<unspaced>|[kKM]\b|(?<=(?:\p{Sc}|\b[A-Z]{3}) ?[\d.,]+)(?i:\L<money>)\b)"
_SCALE_WORDS = {
    "words": [word for word in _POWERS if word not in (*_ONLY_FOR_MONEY, "k")],
    "unspaced": [word for word in _POWERS if regex.match(r"\p{Han}|\p{Hangul}", word)],
    "money": _ONLY_FOR_MONEY,
}


def _run_pattern(spaces: bool) -> regex.Pattern:
    """All that a reader would take for one number, well formed or not, so that no part passes for the whole."""
    spaced = r"(?<!\d[:/-])(?!0)\d{1,3}(?: \d{3}(?!\d))+|" if spaces else ""
    mark = r"[.,'\u2019\u066b\u066c\u00a0\u2009\u202f]|(?<=[\uff10-\uff19])[\uff0c\uff0e]"
    digits = rf"(?:(?<![\w.])[-\u2212])?(?:{spaced}\d+|(?<![\w.])\.\d+)(?:(?:{mark})\d+)*(?: ?\p{{No}}|[eE]-?\d+\b)?"
    # A sum, such as "2 lakh 50 thousand", is one run too.
    rest = rf"(?:\d+| \d+(?={_SCALE})){_SCALE}*"
    return regex.compile(rf"(?P<digits>{digits})(?:(?P<scale>{_SCALE})+(?P<rest>{rest})*)?", **_SCALE_WORDS)


_RUNS = {spaces: _run_pattern(spaces) for spaces in (True, False)}


class Number(NamedTuple):
    start: int
    end: int
    value: int | float | None
    """None for what is not exactly one number, such as "1.2.3"."""


class Notation(NamedTuple):
    """How the texts of one task write numbers, where a number's own form leaves that open."""

    point: str = "."
    spaces: bool = True
    """Whether "3 250" is one number."""
    scales: bool = True
    """Whether "2 million" is 2000000, and not 2."""

    def find_numbers(self, text: str) -> list[Number]:
        numbers = []
        for run in _RUNS[self.spaces].finditer(text):
            value = number_of(run["digits"], self.point)
            if self.scales and run["scale"]:
                factor = math.prod(10 ** _POWERS[word.strip(" -").lower()] for word in run.captures("scale"))
                numbers.append(Number(run.start(), run.end(), None if run["rest"] else _multiply(value, factor)))
            else:
                numbers.append(Number(run.start(), run.end("digits"), value))
        return numbers


def number_of(text: str, point: str = ".") -> int | float | None:
    """None unless the text is one number. Where its own form does not show the decimal mark, that is `point`."""
    digits = _normalise(text)
    sign = -1 if digits.startswith("-") else 1
    digits = digits[digits.startswith(("-", "+")) :]
    for mark in sorted(_FORMS, key=point.__ne__):
        if _FORMS[mark].fullmatch(digits) and sum(map(str.isdigit, digits)) <= _MAX_DIGITS:
            whole, has_mark, decimals = regex.sub(rf"[^\d{mark}]", "", digits).partition(mark)
            return sign * (float(f"{whole}.{decimals}") if has_mark else int(whole))
    return None


def decimal_mark(texts: Iterable[str]) -> str:
    """The one that most of the numbers in these texts show."""
    runs = [_normalise(run["digits"]).lstrip("-") for text in texts for run in _RUNS[True].finditer(text)]
    return max(_FORMS, key=lambda mark: sum(bool(_FORMS[mark].fullmatch(run)) for run in runs))


def _normalise(text: str) -> str:
    """With plain signs and spaces. Raised digits and fractions stay as they are, and so are no digits."""
    plain = (sign if sign.isnumeric() else unicodedata.normalize("NFKC", sign) for sign in text.strip())
    return "".join(plain).translate(_SIGNS)


def _multiply(value: int | float | None, factor: int) -> int | float | None:
    if value is None or abs(product := Decimal(str(value)) * factor) >= 10**_MAX_DIGITS:
        return None
    return int(product) if product == int(product) else float(product)
