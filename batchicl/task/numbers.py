"""Numbers as people write them. Cells, labels and the values of JSON answers are all read by this one grammar."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import product
from typing import NamedTuple

import regex

from batchicl.task.marks import (
    DASHES,
    SCALE_LETTERS,
    SCALE_WORDS,
    Figure,
    Mark,
    scale_mark,
    sign_mark,
    with_ledger_convention,
)

# By the decimal mark. Digits are grouped by threes, or as in India by twos before the last three.
_FORMS = {
    point: regex.compile(rf"(?:(?!0)\d{{1,3}}(?:[{group} ']\d{{3}})+|{indian}\d+)(?:[{point}]\d+)?{leading}")
    for point, group, indian, leading in (
        (".", ",", r"(?!0)\d\d?(?:,\d\d)+,\d{3}|", r"|\.\d+"),
        (",", ".", "", ""),
    )
}
_SIGNS = str.maketrans(
    DASHES + "\N{RIGHT SINGLE QUOTATION MARK}\N{ARABIC THOUSANDS SEPARATOR}\N{ARABIC DECIMAL SEPARATOR}",
    "-" * len(DASHES) + "''.",
)
# A float holds no more exactly.
_MAX_DIGITS = 15

_SCALE_WORD = r"(?:[\p{Zs}-]?(?i:\L<words>)(?!\w)|\L<unspaced>)"
# A letter that starts "T-shirt" or "B&B" is no scale.
_SCALE = rf"(?:{_SCALE_WORD}|(?i:\L<letters>)\b|\p{{Zs}}(?i:\L<letters>)\b(?![-&'.]\p{{L}}))"
_SCALE_LISTS = {
    "words": SCALE_WORDS,
    "unspaced": [word for word in SCALE_WORDS if regex.match(r"\p{Han}|\p{Hangul}", word)],
    "letters": SCALE_LETTERS,
}


def _run_pattern(spaces: bool) -> regex.Pattern:
    """All that a reader would take for one number, well formed or not, so that no part passes for the whole."""
    spaced = r"(?<!\d[:/-])(?!0)\d{1,3}(?: \d{3}(?!\d))+|" if spaces else ""
    mark = r"[.,'\u2019\u066b\u066c\u00a0\u2009\u202f]|(?<=[\uff10-\uff19])[\uff0c\uff0e]"
    digits = rf"(?:{spaced}\d+|(?<![\w.])\.\d+)(?:(?:{mark})\d+)*(?: ?\p{{No}}|[eE]-?\d+\b)?"
    # A sum, such as "2 lakh 50 thousand", is one run too.
    rest = rf"(?:\d+| \d+(?=(?! ?(?i:cr)\b){_SCALE_WORD}|[kKM]\b)){_SCALE}*"
    return regex.compile(rf"(?P<digits>{digits})(?:(?P<scale>{_SCALE})+(?P<rest>{rest})*)?", **_SCALE_LISTS)


_RUNS = {spaces: _run_pattern(spaces) for spaces in (True, False)}


class Number(NamedTuple):
    """A figure in a text. It starts at its first digit, and ends after any word that scales it."""

    start: int
    end: int
    value: int | float | None
    """None for what is not exactly one number, such as "1.2.3", and where the meaning of a mark is in doubt."""
    digits: int | float | None
    """The value without any of the marks."""
    marks: tuple[Mark, ...]
    has_currency: bool
    extent: tuple[int, int]
    """Its edges with the marks that make it negative, and so with any currency in between."""

    def meanings_for(self, value: float) -> dict[str, int] | None:
        """Return the likeliest factors of the marks, by name, that give this value, or None if none do."""
        for factors in product(*(mark.factors for mark in self.marks)):
            if _multiply(self.digits, factors) == value:
                return {mark.name: factor for mark, factor in zip(self.marks, factors, strict=True)}
        return None


class Notation(NamedTuple):
    """How the texts of one task write the numbers of a field, where a number's own form leaves that open."""

    point: str = "."
    spaces: bool = True
    """Whether "3 250" is one number."""
    scales: bool = True
    """Whether "2 million" is 2000000, and not 2."""
    meanings: tuple[tuple[str, int], ...] = ()
    """The factor of each mark that the examples have, by its name."""
    is_money: bool = False
    """Whether some example has a currency."""
    is_count: bool = False
    """Whether all examples are whole numbers, with no sign and no currency."""

    def find_numbers(self, text: str) -> list[Number]:
        return [self._read(run) for run in _RUNS[self.spaces].finditer(text)]

    def taught(self, examples: Iterable[tuple[str, float]]) -> "Notation":
        """Return it with what these texts, each with the value that was taken from it, show of their marks."""
        found = [(number, value) for text, value in examples if (number := self.find_source(text, value))]
        votes = defaultdict[str, Counter[int]](Counter)
        for number, value in found:
            # Zero is the same under every factor, so it shows nothing.
            for name, factor in ((value and number.meanings_for(value)) or {}).items():
                votes[name][factor] += 1
        meanings = {name: max(sorted(counts), key=counts.__getitem__) for name, counts in votes.items()}
        meanings = with_ledger_convention(meanings)
        is_money = any(number.has_currency for number, _ in found)
        is_count = not is_money and all(isinstance(number.digits, int) and value >= 0 for number, value in found)
        return self._replace(meanings=tuple(sorted(meanings.items())), is_money=is_money, is_count=is_count)

    def find_source(self, text: str, value: float) -> Number | None:
        """Find the number that can be read as this value. One that is read so anyway goes first."""
        sources = [number for number in self.find_numbers(text) if number.meanings_for(value) is not None]
        return min(sources, key=lambda number: (number.value != value, len(number.marks)), default=None)

    def _read(self, run: regex.Match) -> Number:
        figure = Figure(run.string, *run.span())
        digits = number_of(run["digits"], self.point)
        has_currency = figure.has_currency
        is_count = self.is_count and run["digits"].isdigit() and not has_currency
        scales = [scale_mark(figure, start, end, self.is_money) for start, end in run.spans("scale")]
        if not self.scales:
            scales = [mark for mark in scales if -1 in mark.factors]  # a credit is no scale
        marks = (*filter(None, [sign_mark(figure, is_count)]), *scales)

        shown = dict(self.meanings)
        factors = [shown.get(mark.name, mark.factors[0] if mark.is_clear else None) for mark in marks]
        applied = [(mark, factor) for mark, factor in zip(marks, factors, strict=True) if factor is not None]
        end = max([run.end("digits"), *(mark.end for mark, factor in applied if factor > 1)])
        if run["rest"] and scales:
            end, digits = run.end(), None
        is_in_doubt = len(applied) < len(marks) and digits != 0
        value = None if is_in_doubt else _multiply(digits, [factor for _, factor in applied])
        edges = [run.start(), end, *(edge for mark, factor in applied if factor < 0 for edge in (mark.start, mark.end))]
        return Number(run.start(), end, value, digits, marks, has_currency, (min(edges), max(edges)))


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
    runs = [_normalise(run["digits"]) for text in texts for run in _RUNS[True].finditer(text)]
    return max(_FORMS, key=lambda mark: sum(bool(_FORMS[mark].fullmatch(run)) for run in runs))


def _normalise(text: str) -> str:
    """With plain signs and spaces. Raised digits and fractions stay as they are, and so are no digits."""
    plain = (sign if sign.isnumeric() else unicodedata.normalize("NFKC", sign) for sign in text.strip())
    return "".join(plain).translate(_SIGNS)


def _multiply(value: int | float | None, factors: Sequence[int]) -> int | float | None:
    """Apply the marks' factors. Two that are negative say the same twice, and do not cancel."""
    if value is None:
        return None
    sign = -1 if value and min(factors, default=1) < 0 else 1
    scale = abs(math.prod(factors))
    if scale == 1:
        return sign * value
    if (scaled := Decimal(str(value)) * scale) >= 10**_MAX_DIGITS:
        return None
    return sign * (int(scaled) if scaled == int(scaled) else float(scaled))
