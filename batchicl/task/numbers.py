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

# Digits are grouped by threes, or as in India by twos before the last three.
_INDIAN_GROUPS = r"(?!0)\d\d?(?:,\d\d)+,\d{3}"
_GROUPS_WITH_COMMAS = r"(?!0)\d{1,3}(?:[, ']\d{3})+"
_GROUPS_WITH_POINTS = r"(?!0)\d{1,3}(?:[. ']\d{3})+"
# These patterns match a well-formed number, for each decimal mark.
_FORMS = {
    ".": regex.compile(rf"(?:{_GROUPS_WITH_COMMAS}|{_INDIAN_GROUPS}|\d+)(?:[.]\d+)?|\.\d+"),
    ",": regex.compile(rf"(?:{_GROUPS_WITH_POINTS}|\d+)(?:[,]\d+)?"),
}
_SIGNS = str.maketrans(
    DASHES + "\N{RIGHT SINGLE QUOTATION MARK}\N{ARABIC THOUSANDS SEPARATOR}\N{ARABIC DECIMAL SEPARATOR}",
    "-" * len(DASHES) + "''.",
)
# A float holds no more digits than this exactly.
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
    """Compile the pattern of a run, which is all that a person would take for one number.

    A run need not be well formed, so that no part of a malformed number passes for the whole. With `spaces`, digits may
    be grouped by spaces.
    """
    spaced = r"(?<!\d[:/-])(?!0)\d{1,3}(?: \d{3}(?!\d))+|" if spaces else ""
    first_group = rf"{spaced}\d+|(?<![\w.])\.\d+"
    separator = r"[.,'\u2019\u066b\u066c\u00a0\u2009\u202f]|(?<=[\uff10-\uff19])[\uff0c\uff0e]"
    fraction_or_exponent = r" ?\p{No}|[eE]-?\d+\b"
    digits = rf"(?:{first_group})(?:(?:{separator})\d+)*(?:{fraction_or_exponent})?"
    # A sum, such as "2 lakh 50 thousand", is one run too.
    rest = rf"(?:\d+| \d+(?=(?! ?(?i:cr)\b){_SCALE_WORD}|[kKM]\b)){_SCALE}*"
    return regex.compile(rf"(?P<digits>{digits})(?:(?P<scale>{_SCALE})+(?P<rest>{rest})*)?", **_SCALE_LISTS)


_RUNS = {spaces: _run_pattern(spaces) for spaces in (True, False)}


class Number(NamedTuple):
    """A number in a text starts at its first digit, and ends after any word that scales it."""

    start: int
    end: int
    value: int | float | None
    """The value is None for what is not exactly one number, such as "1.2.3", or if a mark's meaning is in doubt."""
    digits: int | float | None
    """The digits alone have this value, without any of the marks."""
    marks: tuple[Mark, ...]
    has_currency: bool
    extent: tuple[int, int]
    """The extent is the number's edges with the marks that make it negative, and so with any currency in between."""

    def meanings_for(self, value: float) -> dict[str, int] | None:
        """Return the likeliest factors of the marks, by name, that give this value, or None if none do."""
        for factors in product(*(mark.factors for mark in self.marks)):
            if _multiply(self.digits, factors) == value:
                return {mark.name: factor for mark, factor in zip(self.marks, factors, strict=True)}
        return None


class Notation(NamedTuple):
    """A notation says how one task's texts write the numbers of a field, where a number's own form leaves that open."""

    point: str = "."
    """This character is the decimal mark."""
    spaces: bool = True
    """If true, "3 250" is one number."""
    scales: bool = True
    """If true, "2 million" is 2000000, and not 2."""
    meanings: tuple[tuple[str, int], ...] = ()
    """The meanings pair the name of each mark that the examples have with its factor."""
    is_money: bool = False
    """If true, some example has a currency."""
    is_count: bool = False
    """If true, all examples are whole numbers, with no sign and no currency."""

    def find_numbers(self, text: str) -> list[Number]:
        """Find and read all the numbers in a text."""
        return [self._read(run) for run in _RUNS[self.spaces].finditer(text)]

    def taught(self, examples: Iterable[tuple[str, float]]) -> "Notation":
        """Return the notation with what the examples show of their marks. Each is a text and a value taken from it."""
        sources = ((self.find_source(text, value), value) for text, value in examples)
        found = [(number, value) for number, value in sources if number is not None]
        votes = defaultdict[str, Counter[int]](Counter)
        for number, value in found:
            if value == 0:  # Zero is the same under every factor, so it shows nothing.
                continue
            for name, factor in (number.meanings_for(value) or {}).items():
                votes[name][factor] += 1
        meanings = {name: max(sorted(counts), key=counts.__getitem__) for name, counts in votes.items()}
        meanings = with_ledger_convention(meanings)
        is_money = any(number.has_currency for number, _ in found)
        is_count = not is_money and all(isinstance(number.digits, int) and value >= 0 for number, value in found)
        return self._replace(meanings=tuple(sorted(meanings.items())), is_money=is_money, is_count=is_count)

    def find_source(self, text: str, value: float) -> Number | None:
        """Find a number in the text that can be read as this value, preferring one that is read so already."""
        sources = [number for number in self.find_numbers(text) if number.meanings_for(value) is not None]
        return min(sources, key=lambda number: (number.value != value, len(number.marks)), default=None)

    def _read(self, run: regex.Match) -> Number:
        """Read one run of digits together with the marks around it."""
        figure = Figure(run.string, *run.span())
        digits = number_of(run["digits"], self.point)
        has_currency = figure.has_currency
        scales = [scale_mark(figure, start, end, self.is_money) for start, end in run.spans("scale")]
        if not self.scales:
            scales = [mark for mark in scales if -1 in mark.factors]  # "CR" may be a credit, which is no scale.
        sign = sign_mark(figure, is_count=self.is_count and run["digits"].isdigit() and not has_currency)
        marks = (sign, *scales) if sign else tuple(scales)

        settled = self._settle(marks)
        end = max([run.end("digits"), *(mark.end for mark, factor in settled if factor > 1)])
        if run["rest"] and scales:  # A sum, such as "2 lakh 50 thousand", is not read.
            end = run.end()
            digits = None
        is_in_doubt = len(settled) < len(marks) and digits != 0
        value = None if is_in_doubt else _multiply(digits, [factor for _, factor in settled])
        sign_edges = [edge for mark, factor in settled if factor < 0 for edge in (mark.start, mark.end)]
        edges = [run.start(), end, *sign_edges]
        return Number(run.start(), end, value, digits, marks, has_currency, extent=(min(edges), max(edges)))

    def _settle(self, marks: Sequence[Mark]) -> list[tuple[Mark, int]]:
        """Pair each mark with the factor that the examples show, or else its clear one. Marks in doubt are left out."""
        shown = dict(self.meanings)
        return [(mark, shown.get(mark.name, mark.factors[0])) for mark in marks if mark.name in shown or mark.is_clear]


def number_of(text: str, point: str = ".") -> int | float | None:
    """Read a text that is exactly one number, or return None. Where either decimal mark fits, `point` is taken."""
    digits = _normalise(text)
    sign = -1 if digits.startswith("-") else 1
    if digits.startswith(("-", "+")):
        digits = digits[1:]
    for mark in ",." if point == "," else ".,":
        if _FORMS[mark].fullmatch(digits) and sum(map(str.isdigit, digits)) <= _MAX_DIGITS:
            whole, has_mark, decimals = regex.sub(rf"[^\d{mark}]", "", digits).partition(mark)
            return sign * (float(f"{whole}.{decimals}") if has_mark else int(whole))
    return None


def decimal_mark(texts: Iterable[str]) -> str:
    """Return the decimal mark under which most of the numbers in these texts are well formed."""
    runs = [_normalise(run["digits"]) for text in texts for run in _RUNS[True].finditer(text)]
    return max(_FORMS, key=lambda mark: sum(bool(_FORMS[mark].fullmatch(run)) for run in runs))


def _normalise(text: str) -> str:
    """Return a text with plain signs and spaces. Raised digits and fractions stay as they are, and so are no digits."""
    plain = (sign if sign.isnumeric() else unicodedata.normalize("NFKC", sign) for sign in text.strip())
    return "".join(plain).translate(_SIGNS)


def _multiply(value: int | float | None, factors: Sequence[int]) -> int | float | None:
    """Apply the marks' factors to a value. Two negative factors say the same thing twice, and do not cancel."""
    if value is None:
        return None
    sign = -1 if value and min(factors, default=1) < 0 else 1
    scale = abs(math.prod(factors))
    if scale == 1:
        return sign * value
    scaled = Decimal(str(value)) * scale
    if scaled >= 10**_MAX_DIGITS:
        return None
    return sign * (int(scaled) if scaled == int(scaled) else float(scaled))
