"""Spans of a text, and the words on whose edges they start and end."""

import operator
import re
import warnings
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import regex

from batchicl.task.inputs import WrongTypeError, is_missing, is_several
from batchicl.task.spelling import shorten, tidy

# Scripts that put no spaces between words, or join particles to them. There, each character is a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[\p{{L}}--[{_UNSPACED}]][\p{{M}}\u00ad\u200c\u200d\u2060]*"  # with any soft hyphen or joiner
_WORD = regex.compile(rf"(?V1)(?:{_LETTER}){{1,40}}|\d{{1,40}}(?!\p{{M}})|(?=\S)\X")
_KEYS = {"start": ("start", "start_offset"), "end": ("end", "end_offset"), "label": ("label", "labels")}
# A piece of a word is an affix if spans cut it off so many different words.
MIN_AFFIX_WORDS = 2
# Spans that each lack their last letter have ends that are included, unless so many different words lack the same one
# and it is a common ending, as in "Annas" and "Oslon".
ONE_LETTER_SUFFIXES, MIN_ONE_LETTER_WORDS = ("-s", "-n"), 4
_LAST_CHARACTER = regex.compile(r"\S(?![\p{L}\d])")
# A symbol, a letter or digit after one of the other kind, or a sign that ends no sentence where it stands.
_NO_PUNCTUATION = regex.compile(
    rf"(?V1)[\p{{S}}\p{{Pd}}%\u2030#*\u2032\u2033]|(?<=\d)[\p{{L}}--[{_UNSPACED}]]|(?<=\p{{L}})\d"
    r"|[.!?](?=[,;]| \p{Ll})"
)
_CLOSING = {"(": ")", "[": "]", "{": "}", "\u201c": "\u201d", "«": "»", "\uff08": "\uff09", "「": "」", '"': '"'}


class Span(NamedTuple):
    """`text[start:end]`, in code points."""

    start: int
    end: int
    label: Any


def words(text: str, parts: Set[str] = frozenset()) -> list[tuple[int, int]]:
    """Where each run of letters or of digits starts and ends, and each other sign. "$19.99" has four.

    A word is cut after the longest of the `parts` that it starts with, and before the longest that it ends with.
    A part with a hyphen counts on one side only: "-s" at a word's end, and "al-" at its start.
    """
    if not parts:
        return [match.span() for match in _WORD.finditer(text)]

    def is_part(piece: str, as_affix: str) -> bool:
        return piece.lower() in parts or as_affix.format(piece.lower()) in parts

    found: list[tuple[int, int]] = []
    for start, end in words(text):
        heads = (at for at in range(start + 1, end + 1) if is_part(text[start:at], "{}-"))
        first = max(heads, default=start)
        last = min((at for at in range(first, end) if is_part(text[at:end], "-{}")), default=end)
        found += pairwise(sorted({start, first, last, end}))
    return found


def cut_words(text: str, spans: Iterable[Span]) -> list[list[tuple[int, int]]]:
    """For each word within which a span starts or ends, the edges of its pieces."""
    cuts = sorted({edge for span in spans for edge in span[:2]})
    inner = ((start, cuts[bisect_right(cuts, start) : bisect_left(cuts, end)], end) for start, end in words(text))
    return [list(pairwise([start, *within, end])) for start, within, end in inner if within]


def find_affixes(texts: Sequence[str], rows: Sequence[Sequence[Span]]) -> set[str]:
    """Find the starts and ends that spans cut off several different words. They are written as "al-" and "-ssa"."""
    cut = {
        tuple(text[start:end].lower() for start, end in pieces)
        for text, spans in zip(texts, rows, strict=True)
        for pieces in cut_words(text, spans)
    }
    counts = Counter(affix for first, *_, last in cut for affix in (f"{first}-", f"-{last}"))
    affixes = set()
    for affix, count in counts.items():
        letters = affix.strip("-")
        if len(letters) > 1:
            is_affix = count >= MIN_AFFIX_WORDS and not letters.isdigit()
        else:
            is_affix = affix in ONE_LETTER_SUFFIXES and count == len(cut) >= MIN_ONE_LETTER_WORDS
        if is_affix:
            affixes.add(affix)
    return affixes


def moved_spans(read: str, given: str, spans: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """From offsets into a text as it was `read`, which is stripped and normalised, to those into the one `given`."""
    if read == given:
        return spans
    ours, theirs = ([match.start() for match in regex.finditer(r"(?=\S)\X", text)] for text in (read, given))
    moved = []
    for span in spans:
        start, after = (bisect_left(ours, span[edge]) for edge in ("start", "end"))
        first = theirs[start]
        last = theirs[after] if after < len(theirs) else len(given)
        moved.append(
            span | {"start": first, "end": first + len(given[first:last].rstrip()), "text": given[first:last].rstrip()}
        )
    return moved


def is_span(item: Any) -> bool:
    if isinstance(item, Mapping):
        return all(not set(names).isdisjoint(item) for names in _KEYS.values())
    return isinstance(item, list | tuple) and len(item) == 3 and all(map(_is_offset, item[:2]))


def checked_spans(text: str, given: Any, where: str) -> list[Span]:
    """Sorted, without copies or outer spaces, and in code points where another unit is certain."""
    found = [_read(item, where) for item in _items(given, where)]
    spans = set()
    for start, end, label in _in_code_points(text, found, where):
        part = text[start:end]
        spans.add(Span(start + len(part) - len(part.lstrip()), start + len(part.rstrip()), label))
    for first, second in pairwise(ordered := sorted(spans, key=lambda span: (*span[:2], str(span.label)))):
        if second.start < first.end:
            shown = " and ".join(repr(shorten(text[span.start : span.end])) for span in (first, second))
            raise ValueError(f"{where} has spans that overlap: {shown}. Keep one of them.")
    return ordered


def check_not_word_numbers(texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> None:
    """Offsets that count words pass for characters in any one row, but not in all."""
    inside = [
        any(re.fullmatch(r"[A-Za-z]{2}", text[max(edge - 1, 0) : edge + 1]) for edge in {*span[:2]} - meant)
        for text, row, meant in zip(texts, spans, _meant_cuts(texts, spans), strict=True)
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


def _meant_cuts(texts: Sequence[str], rows: Sequence[Sequence[Span]]) -> list[set[int]]:
    """For each text, the places within words at which a span leaves out an affix, or meets another span."""
    affixes = find_affixes(texts, rows)
    found = []
    for text, spans in zip(texts, rows, strict=True):
        starts, ends = {span.start for span in spans}, {span.end for span in spans}
        cuts = starts & ends
        for (start, first_cut), *_, (last_cut, end) in cut_words(text, spans):
            if first_cut in starts and f"{text[start:first_cut].lower()}-" in affixes:
                cuts.add(first_cut)
            if last_cut in ends and f"-{text[last_cut:end].lower()}" in affixes:
                cuts.add(last_cut)
        found.append(cuts)
    return found


def _items(given: Any, where: str) -> Any:
    items: Any = given.get("entities") if isinstance(given, Mapping) else given  # as in spaCy's training data
    if not is_several(items) or not all(map(is_span, items)):
        raise WrongTypeError(
            f'{where} must be a list like [{{"start": 0, "end": 4, "label": "city"}}], not {given!r:.60}.'
        )
    return items


def _read(item: Any, where: str) -> tuple[Span, str | None]:
    quoted = item.get("text") if isinstance(item, Mapping) else None
    if isinstance(item, Mapping):
        item = [next(item[name] for name in names if name in item) for names in _KEYS.values()]
    label = item[2][0] if is_several(item[2]) and len(item[2]) == 1 else item[2]
    try:
        return Span(_whole(item[0]), _whole(item[1]), label), None if is_missing(quoted) else quoted
    except (TypeError, ValueError):
        raise WrongTypeError(f"In {where}, start and end must be whole numbers, not {item[:2]!r:.60}.") from None


def _is_offset(edge: Any) -> bool:
    return hasattr(edge, "__index__") or (isinstance(edge, float | str) and bool(re.fullmatch(r"\d+(\.0)?", str(edge))))


def _whole(edge: Any) -> int:
    """Tables write 7 as 7.0 or "7"."""
    number: Any = float(edge) if isinstance(edge, str) else edge
    return int(number) if isinstance(number, float) and number.is_integer() else operator.index(number)


class _Counting(NamedTuple):
    """A way in which tools count offsets."""

    is_inclusive: bool = False
    line_end: int = 0
    """How many units each takes, where that is not as the text has it."""
    encoding: str | None = None

    def __str__(self) -> str:
        ways = {
            "include their end": self.is_inclusive,
            f"count each line end as {self.line_end}": self.line_end,
            f"count units of {self.encoding}": self.encoding,
        }
        return " and ".join(way for way, holds in ways.items() if holds)

    def convert(self, text: str, spans: Sequence[Span]) -> list[Span]:
        """To code points. An edge that falls within a character is -1."""
        sizes = [1] * len(text)
        for sign in re.finditer(r"[^\x00-\x7f]", text) if self.encoding else ():
            sizes[sign.start()] = len(sign[0].encode()) if self.encoding == "UTF-8" else 1 + (sign[0] > "\uffff")
        for line_end in re.finditer(r"\r?\n", text) if self.line_end else ():
            sizes[line_end.start()] += self.line_end - len(line_end[0])
        totals = [0, *accumulate(sizes)]

        def place(offset: int) -> int:
            at = bisect_left(totals, offset)
            return at if at < len(totals) and totals[at] == offset else -1

        return [Span(place(start), place(end + self.is_inclusive), label) for start, end, label in spans]


_COUNTINGS = [_Counting(*each) for each in product((False, True), (0, 1, 2), (None, "UTF-16", "UTF-8"))]


def recount(texts: Sequence[str], labels: Sequence[Any], place: str) -> list[Any]:
    """Converts offsets that were counted in another way, where the edges of the words in all rows show that."""
    try:
        rows = [[_read(item, place) for item in _items(label, place)] for label in labels]
    except WrongTypeError:
        return list(labels)  # `checked_spans` names the row
    if any(quoted for row in rows for _, quoted in row):
        return list(labels)  # which settles each row by itself
    given = [[span for span, _ in row] for row in rows]
    bounds = list(map(words, texts))

    def count_misfits(rows: list[list[Span]], meant: Sequence[Set[int]] = (frozenset(),) * len(texts)) -> int:
        count = 0
        for text, spans, edges, cuts in zip(texts, rows, bounds, meant, strict=True):
            starts = {start for start, _ in edges} | cuts
            ends = {end for _, end in edges} | cuts
            count += sum(
                start not in starts or end not in ends or start >= end or _is_unfinished(text, start, end)
                for start, end, _ in spans
            )
        return count

    misfits = count_misfits(given)
    unexplained = count_misfits(given, _meant_cuts(texts, given))
    if misfits < 2 or not unexplained:
        _warn_of_lost_signs(texts, given, place)
        return list(labels)
    readings = {way: list(map(way.convert, texts, given)) for way in _COUNTINGS}
    fitting = [way for way, spans in readings.items() if count_misfits(spans) <= misfits // 10]
    if not fitting:
        if 5 * unexplained > sum(map(len, given)):
            advice = "Unless they are parts of compounds, check their offsets."
            warnings.warn(f"In {place}, {unexplained} spans start or end within a word. {advice}", stacklevel=2)
        return list(labels)
    if rival := next((way for way in fitting if readings[way] != readings[fitting[0]]), None):
        raise ValueError(
            f"In {place}, {misfits} spans cut a word. Their offsets may {fitting[0]}, or {rival}. Count characters "
            'and leave out the end, or give each span its "text".'
        )
    warnings.warn(f"In {place}, taking the offsets to {fitting[0]}, or {misfits} spans would cut a word.", stacklevel=2)
    return [[span._asdict() for span in spans] for spans in readings[fitting[0]]]


def _is_unfinished(text: str, start: int, end: int) -> bool:
    """Whether a span plainly needs the next character, as in "B-7", "C++", "U.S." and "Acme (UK)"."""
    part, following = text[start:end], text[end : end + 1]
    if regex.fullmatch(r"\w[\p{Pd}/_&]\w|\d[.,:]\d|.\+\+", part[-2:] + following):
        return True
    if following == "." and regex.search(r"(?<!\w)(?:\p{L}\.)+\p{L}$", part):
        return True
    return any(
        following == closing
        and (part.count(closing) % 2 if opening == closing else part.rfind(opening) > part.rfind(closing))
        for opening, closing in _CLOSING.items()
    )


def _warn_of_lost_signs(texts: Sequence[str], rows: Sequence[Sequence[Span]], place: str) -> None:
    """Both readings fit where every span stops one short of a sign or a code's end, as in "5%", "Inc." and "14B"."""
    places = [(text, start, end) for text, spans in zip(texts, rows, strict=True) for start, end, _ in spans]
    could_be_longer = all(_LAST_CHARACTER.match(text, end) for text, _, end in places)
    telling = [
        text[start : end + 1]
        for text, start, end in places
        if _NO_PUNCTUATION.match(text, end) or _is_unfinished(text, start, end)
    ]
    if could_be_longer and len(places) > 2 and 2 * len(telling) >= len(places):
        warnings.warn(
            f"In {place}, every span stops before a sign, as in {shorten(telling[0])!r}. If the offsets include "
            'their end, add 1 to each end. If not, giving each span its "text" says so.',
            stacklevel=2,
        )


def _in_code_points(text: str, found: list[tuple[Span, str | None]], where: str) -> list[Span]:
    """A row's offsets are all counted in one way. Their `text` settles which, or for UTF-16 the words' edges do."""

    def is_right(span: Span, quoted: str | None) -> bool:
        part = text[span.start : span.end]
        is_quoted_part = quoted is None or tidy(str(quoted)) == tidy(part)
        return 0 <= span.start < span.end <= len(text) and not part.isspace() and is_quoted_part

    def fits(spans: list[Span]) -> bool:
        return all(map(is_right, spans, (quoted for _, quoted in found)))

    def by_word(last: int) -> list[Span]:
        spaced = dict(enumerate(match.span() for match in re.finditer(r"\S+", text)))
        return [Span(spaced.get(s, (-1, -1))[0], spaced.get(e - last, (-1, -1))[1], label) for s, e, label in given]

    given = [span for span, _ in found]
    is_quoted = all(quoted for _, quoted in found)
    if fits(given) and (is_quoted or max(text, default="") <= "\uffff"):
        return given
    readings = [way.convert(text, given) for way in (_COUNTINGS if is_quoted else _COUNTINGS[:2])]
    edges = {edge for word in words(text) for edge in word}
    fitting = list(filter(fits, [*readings, by_word(1), by_word(0)] if is_quoted else readings))
    if aligned := [spans for spans in fitting if is_quoted or all(edges.issuperset(span[:2]) for span in spans)]:
        return aligned[0]
    if fits(given):
        return given
    (start, end, _), quoted = next(pair for pair in found if not is_right(*pair))
    problem = (
        f"is {shorten(text[start:end])!r}, and not {shorten(quoted)!r}"
        if quoted
        else f"is no part of its text of {len(text):,} characters"
    )
    raise ValueError(f"In {where}, the span from {start} to {end} {problem}. Count characters, and leave out the end.")
