"""Offsets that count something other than a text's code points: how to notice them, and how to convert them."""

import re
import warnings
from bisect import bisect_left
from collections.abc import Sequence, Set
from itertools import accumulate, product
from typing import Any, NamedTuple

import regex

from batchicl.task.inputs import WrongTypeError
from batchicl.task.span_forms import Span, read_spans
from batchicl.task.span_words import UNSPACED, meant_cuts, words
from batchicl.task.spelling import shorten

# A misfit is a span that does not start and end on the edges of words. These limits are rough choices, not tuned.
# Other ways of counting are tried from this many misfits on, since a single misfit may be a slip.
MIN_MISFITS = 2
# Another way of counting fits if it leaves at most one in this many of the misfits.
MISFITS_LEFT_ONE_IN = 10
# If no way fits, there is a warning when more than one span in this many is a misfit.
WARN_ABOVE_ONE_IN = 5
# It takes this many spans that all stop before a sign to suggest that offsets include their end.
MIN_SPANS_BEFORE_SIGNS = 3

# UTF-16 takes two units for any character after this one.
LAST_SINGLE_UNIT = "\uffff"

_VISIBLE_CHARACTER = regex.compile(r"(?=\S)\X")
_LAST_CHARACTER = regex.compile(r"\S(?![\p{L}\d])")
_NO_PUNCTUATION = regex.compile(
    r"(?V1)[\p{S}\p{Pd}%\u2030#*\u2032\u2033]"  # a symbol
    rf"|(?<=\d)[\p{{L}}--[{UNSPACED}]]"  # a letter after a digit
    r"|(?<=\p{L})\d"  # a digit after a letter
    r"|[.!?](?=[,;]| \p{Ll})"  # a stop that ends no sentence where it stands
)
_UNFINISHED_CODE = regex.compile(r"\w[\p{Pd}/_&]\w|\d[.,:]\d|.\+\+")
_UNFINISHED_INITIALS = regex.compile(r"(?<!\w)(?:\p{L}\.)+\p{L}$")
_CLOSING = {"(": ")", "[": "]", "{": "}", "\u201c": "\u201d", "«": "»", "\uff08": "\uff09", "「": "」", '"': '"'}


class Counting(NamedTuple):
    """A counting is one way in which tools count offsets. The default is Python's."""

    is_inclusive: bool = False
    """If true, a span's end is the offset of its last character."""
    line_end: int = 0
    """Each line end takes this many units. With 0, it takes as many as it has in the text."""
    encoding: str | None = None
    """Offsets count the units of this encoding. With None, they count code points."""

    def __str__(self) -> str:
        ways = []
        if self.is_inclusive:
            ways.append("include their end")
        if self.line_end:
            ways.append(f"count each line end as {self.line_end}")
        if self.encoding:
            ways.append(f"count units of {self.encoding}")
        return " and ".join(ways)

    def convert(self, text: str, spans: Sequence[Span]) -> list[Span]:
        """Convert spans that were counted in this way to code points. An edge within a character becomes -1."""
        units_before = [0, *accumulate(self._units(text))]

        def in_code_points(offset: int) -> int:
            at = bisect_left(units_before, offset)
            return at if at < len(units_before) and units_before[at] == offset else -1

        return [
            Span(in_code_points(start), in_code_points(end + self.is_inclusive), name) for start, end, name in spans
        ]

    def _units(self, text: str) -> list[int]:
        """Return how many units each character of the text takes."""
        units = [1] * len(text)
        if self.encoding:
            for character in re.finditer(r"[^\x00-\x7f]", text):
                if self.encoding == "UTF-8":
                    units[character.start()] = len(character[0].encode())
                elif character[0] > LAST_SINGLE_UNIT:
                    units[character.start()] = 2
        if self.line_end:
            for line_end in re.finditer(r"\r?\n", text):
                units[line_end.start()] += self.line_end - len(line_end[0])
        return units


COUNTINGS = [Counting(*way) for way in product((False, True), (0, 1, 2), (None, "UTF-16", "UTF-8"))]
"""These are all the known ways of counting. Where several fit, the first is taken."""


def recount(texts: Sequence[str], labels: Sequence[Any], place: str) -> list[Any]:
    """Return the labels with their offsets converted, if the words' edges in all rows show another way of counting.

    Messages call the labels by `place`.
    """
    try:
        rows = [read_spans(label, place) for label in labels]
    except WrongTypeError:
        return list(labels)  # `checked_spans` raises an error that names the row.
    if any(quoted for row in rows for _, quoted in row):
        return list(labels)  # A quoted "text" settles each row by itself.
    given = [[span for span, _ in row] for row in rows]
    words_of_texts = list(map(words, texts))
    no_cuts: Sequence[Set[int]] = [frozenset()] * len(texts)

    def count_misfits(spans: list[list[Span]], allowed_cuts: Sequence[Set[int]] = no_cuts) -> int:
        return sum(_count_misfits(*row) for row in zip(texts, spans, words_of_texts, allowed_cuts, strict=True))

    misfits = count_misfits(given)
    unexplained = count_misfits(given, meant_cuts(texts, given))
    if misfits < MIN_MISFITS or not unexplained:
        _warn_of_lost_signs(texts, given, place)
        return list(labels)

    readings = {way: list(map(way.convert, texts, given)) for way in COUNTINGS}
    fitting = [way for way, spans in readings.items() if count_misfits(spans) <= misfits // MISFITS_LEFT_ONE_IN]
    if not fitting:
        if WARN_ABOVE_ONE_IN * unexplained > sum(map(len, given)):
            advice = "Unless they are parts of compounds, check their offsets."
            warnings.warn(f"In {place}, {unexplained} spans start or end within a word. {advice}", stacklevel=2)
        return list(labels)
    chosen = fitting[0]
    rivals = [way for way in fitting if readings[way] != readings[chosen]]
    if rivals:
        raise ValueError(
            f"In {place}, {misfits} spans cut a word. Their offsets may {chosen}, or {rivals[0]}. Count characters "
            'and leave out the end, or give each span its "text".'
        )
    warnings.warn(f"In {place}, taking the offsets to {chosen}, or {misfits} spans would cut a word.", stacklevel=2)
    return [[span._asdict() for span in spans] for spans in readings[chosen]]


def moved_spans(read: str, given: str, spans: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Move spans from a text as it was `read`, which is stripped and normalised, to the text that was `given`."""
    if read == given:
        return spans
    # Both texts have the same visible characters, so a span is located by how many of those come before its edges.
    in_read = [match.start() for match in _VISIBLE_CHARACTER.finditer(read)]
    in_given = [match.start() for match in _VISIBLE_CHARACTER.finditer(given)]
    moved = []
    for span in spans:
        start = in_given[bisect_left(in_read, span["start"])]
        following = bisect_left(in_read, span["end"])
        limit = in_given[following] if following < len(in_given) else len(given)
        part = given[start:limit].rstrip()
        moved.append(span | {"start": start, "end": start + len(part), "text": part})
    return moved


def _count_misfits(text: str, spans: list[Span], word_edges: list[tuple[int, int]], allowed_cuts: Set[int]) -> int:
    """Count the spans of one text that are empty or unfinished, or that cut a word anywhere but at an allowed cut."""
    starts = {start for start, _ in word_edges} | allowed_cuts
    ends = {end for _, end in word_edges} | allowed_cuts
    return sum(
        start not in starts or end not in ends or start >= end or _is_unfinished(text, start, end)
        for start, end, _ in spans
    )


def _is_unfinished(text: str, start: int, end: int) -> bool:
    """Tell whether a span plainly needs the next character, as in "B-7", "C++", "U.S." and "Acme (UK)"."""
    part = text[start:end]
    following = text[end : end + 1]
    if _UNFINISHED_CODE.fullmatch(part[-2:] + following):
        return True
    if following == "." and _UNFINISHED_INITIALS.search(part):
        return True
    return any(following == closing and _is_left_open(part, opening, closing) for opening, closing in _CLOSING.items())


def _is_left_open(part: str, opening: str, closing: str) -> bool:
    """Tell whether a part of a text opens a bracket or a quotation that it does not close."""
    if opening == closing:
        return part.count(closing) % 2 == 1
    return part.rfind(opening) > part.rfind(closing)


def _warn_of_lost_signs(texts: Sequence[str], rows: Sequence[Sequence[Span]], place: str) -> None:
    """Warn if every span stops one short of a sign or of a code's end, as in "5%", "Inc." and "14B".

    Such offsets fit the words whether or not they include their end, so they cannot be converted.
    """
    spans = [(text, start, end) for text, row in zip(texts, rows, strict=True) for start, end, _ in row]
    could_be_longer = all(_LAST_CHARACTER.match(text, end) for text, _, end in spans)
    better_if_longer = [
        text[start : end + 1]
        for text, start, end in spans
        if _NO_PUNCTUATION.match(text, end) or _is_unfinished(text, start, end)
    ]
    if could_be_longer and len(spans) >= MIN_SPANS_BEFORE_SIGNS and 2 * len(better_if_longer) >= len(spans):
        warnings.warn(
            f"In {place}, every span stops before a sign, as in {shorten(better_if_longer[0])!r}. If the offsets "
            'include their end, add 1 to each end. If not, giving each span its "text" says so.',
            stacklevel=2,
        )
