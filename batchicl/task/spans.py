"""Spans of a text, and the words on whose edges they start and end."""

import operator
import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import regex

from batchicl.task.inputs import WrongTypeError, is_missing, is_several
from batchicl.task.spelling import shortened

# Scripts that put no spaces between words, or join particles to them. There, each character is a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[\p{{L}}--[{_UNSPACED}]]\p{{M}}*"
_WORD = regex.compile(rf"(?V1)(?:{_LETTER}){{1,40}}|\d{{1,40}}(?!\p{{M}})|(?=\S)\X")
_KEYS = {"start": ("start", "start_offset"), "end": ("end", "end_offset"), "label": ("label", "labels")}


class Span(NamedTuple):
    """`text[start:end]`, in code points."""

    start: int
    end: int
    label: Any


def words(text: str) -> list[tuple[int, int]]:
    """Where each run of letters or of digits starts and ends, and each other sign. "$19.99" has four."""
    return [match.span() for match in _WORD.finditer(text)]


def moved_spans(read: str, given: str, spans: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """From offsets into a text as it was `read`, which is stripped and normalised, to those into the one `given`."""
    if read == given:
        return spans
    ours, theirs = ([match.start() for match in regex.finditer(r"(?=\S)\X", text)] for text in (read, given))
    moved = []
    for span in spans:
        start, after = (bisect_left(ours, span[edge]) for edge in ("start", "end"))
        first, last = theirs[start], theirs[after] if after < len(theirs) else len(given)
        moved.append(
            span | {"start": first, "end": first + len(given[first:last].rstrip()), "text": given[first:last].rstrip()}
        )
    return moved


def is_span(item: Any) -> bool:
    if isinstance(item, Mapping):
        return all(not set(names).isdisjoint(item) for names in _KEYS.values())
    return isinstance(item, list | tuple) and len(item) == 3 and all(hasattr(edge, "__index__") for edge in item[:2])


def checked_spans(text: str, given: Any, where: str) -> list[Span]:
    """Sorted, without copies or outer spaces, and in code points where another unit is certain."""
    items: Any = given.get("entities") if isinstance(given, Mapping) else given  # as in spaCy's training data
    if not is_several(items) or not all(map(is_span, items)):
        raise WrongTypeError(
            f'{where} must be a list like [{{"start": 0, "end": 4, "label": "city"}}], not {given!r:.60}.'
        )
    found = [_read(item, where) for item in items]
    spans = set()
    for start, end, label in _in_code_points(text, found, where):
        part = text[start:end]
        spans.add(Span(start + len(part) - len(part.lstrip()), start + len(part.rstrip()), label))
    for first, second in pairwise(ordered := sorted(spans, key=lambda span: (*span[:2], str(span.label)))):
        if second.start < first.end:
            shown = " and ".join(repr(shortened(text[span.start : span.end])) for span in (first, second))
            raise ValueError(f"{where} has spans that overlap: {shown}. Keep one of them.")
    return ordered


def check_not_word_numbers(texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> None:
    """Offsets that count words pass for characters in any one row, but not in all."""
    inside = [
        any(re.fullmatch(r"[A-Za-z]{2}", text[max(edge - 1, 0) : edge + 1]) for edge in span[:2])
        for text, row in zip(texts, spans, strict=True)
        for span in row
    ]
    if 2 * sum(inside) > len(inside) and all(
        row[-1].end <= len(words(text)) for text, row in zip(texts, spans, strict=True) if row
    ):
        row = next(number for number, row in enumerate(spans) if row)
        raise ValueError(
            f"The offsets seem to count words: labels[{row}] has {texts[row][slice(*spans[row][0][:2])]!r}. Count "
            'characters, or give each span its "text".'
        )


def _read(item: Any, where: str) -> tuple[Span, str | None]:
    quoted = item.get("text") if isinstance(item, Mapping) else None
    if isinstance(item, Mapping):
        item = [next(item[name] for name in names if name in item) for names in _KEYS.values()]
    label = item[2][0] if is_several(item[2]) and len(item[2]) == 1 else item[2]
    try:
        return Span(operator.index(item[0]), operator.index(item[1]), label), None if is_missing(quoted) else quoted
    except TypeError:
        raise WrongTypeError(f"In {where}, start and end must be whole numbers, not {item[:2]!r:.60}.") from None


def _in_code_points(text: str, found: list[tuple[Span, str | None]], where: str) -> list[Span]:
    """A row's offsets are all in one unit. Their `text` settles which, or else the edges of the words do."""

    def is_right(span: Span, quoted: str | None) -> bool:
        part = text[span.start : span.end]
        return 0 <= span.start < span.end <= len(text) and not part.isspace() and quoted in (None, part)

    def fits(spans: list[Span]) -> bool:
        return all(map(is_right, spans, (quoted for _, quoted in found)))

    def converted(edge_of: Callable[[int, bool], int]) -> list[Span]:
        return [Span(edge_of(start, False), edge_of(end, True), label) for (start, end, label), _ in found]

    def by_size(size: Callable[[str], int]) -> list[Span]:
        totals = [0, *accumulate(map(size, text))]
        return converted(
            lambda at, _: place if (place := bisect_left(totals, at)) < len(totals) and totals[place] == at else -1
        )

    def by_word(last: int) -> list[Span]:
        spaced = dict(enumerate(match.span() for match in re.finditer(r"\S+", text)))
        return converted(lambda at, is_end: spaced.get(at - last * is_end, (-1, -1))[is_end])

    given, is_quoted = [span for span, _ in found], all(quoted for _, quoted in found)
    if fits(given) and (is_quoted or max(text, default="") <= "\uffff"):
        return given
    others = [by_size(lambda letter: 1 + (letter > "\uffff"))]  # UTF-16, as JavaScript counts
    if is_quoted:
        others += [by_size(lambda letter: len(letter.encode())), by_word(1), by_word(0)]
    edges = {edge for word in words(text) for edge in word}
    fitting = list(filter(fits, [given, *others]))
    if aligned := [spans for spans in fitting if is_quoted or all(edges.issuperset(span[:2]) for span in spans)]:
        return aligned[0]
    if fits(given):
        return given
    (start, end, _), quoted = next(pair for pair in found if not is_right(*pair))
    problem = (
        f"is {shortened(text[start:end])!r}, and not {shortened(quoted)!r}"
        if quoted
        else f"is no part of its text of {len(text):,} characters"
    )
    raise ValueError(f"In {where}, the span from {start} to {end} {problem}. Count characters, and leave out the end.")
