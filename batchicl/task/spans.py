"""Checks of a caller's spans against their texts. Other modules import all that they need of spans from here."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from batchicl.task.span_counting import COUNTINGS, LAST_SINGLE_UNIT, Counting
from batchicl.task.span_forms import QuotedSpan, Span, read_spans
from batchicl.task.span_words import meant_cuts, words
from batchicl.task.spelling import shorten, tidy

# For a single row that quotes no text, only these ways of counting can be told apart.
_UNQUOTED_COUNTINGS = (Counting(), Counting(encoding="UTF-16"))


def checked_spans(text: str, given: Any, where: str) -> list[Span]:
    """Check one example's spans, and return them sorted, without copies or outer spaces.

    Offsets are converted to code points where another unit is certain. Errors call the example's label by `where`.
    """
    spans = set()
    for start, end, label in _in_code_points(text, read_spans(given, where), where):
        part = text[start:end]
        leading_spaces = len(part) - len(part.lstrip())
        spans.add(Span(start + leading_spaces, start + len(part.rstrip()), label))
    ordered = sorted(spans, key=lambda span: (span.start, span.end, str(span.label)))
    for first, second in pairwise(ordered):
        if second.start < first.end:
            shown = " and ".join(repr(shorten(text[span.start : span.end])) for span in (first, second))
            raise ValueError(f"{where} has spans that overlap: {shown}. Keep one of them.")
    return ordered


def check_not_word_numbers(texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> None:
    """Refuse offsets that seem to count words. They can pass for characters in any one row, but not in all rows."""
    cuts_a_word = [
        any(_is_between_letters(text, edge) for edge in {span.start, span.end} - meant)
        for text, row, meant in zip(texts, spans, meant_cuts(texts, spans), strict=True)
        for span in row
    ]
    most_cut_a_word = 2 * sum(cuts_a_word) > len(cuts_a_word)
    if not most_cut_a_word:
        return
    could_count_words = all(row[-1].end <= len(words(text)) for text, row in zip(texts, spans, strict=True) if row)
    if could_count_words:
        number = next(number for number, row in enumerate(spans) if row)
        start, end, _ = spans[number][0]
        raise ValueError(
            f"The offsets seem to count words: labels[{number}] has {texts[number][start:end]!r}. Count "
            'characters, or give each span its "text".'
        )


def _is_between_letters(text: str, offset: int) -> bool:
    return bool(re.fullmatch(r"[A-Za-z]{2}", text[max(offset - 1, 0) : offset + 1]))


def _in_code_points(text: str, found: list[QuotedSpan], where: str) -> list[Span]:
    """Convert one row's spans, which are all counted in one way, to code points.

    The text that they quote settles the way. Without that, the words' edges can still show UTF-16.
    """
    given = [span for span, _ in found]
    quotes = [quoted for _, quoted in found]

    def fits(spans: list[Span]) -> bool:
        return all(_is_valid(text, span, quoted) for span, quoted in zip(spans, quotes, strict=True))

    if all(quotes):
        if fits(given):
            return given
        readings = [way.convert(text, given) for way in COUNTINGS]
        readings += [_from_word_numbers(text, given, is_inclusive) for is_inclusive in (False, True)]
    else:
        if fits(given) and max(text, default="") <= LAST_SINGLE_UNIT:
            return given
        edges = {edge for word in words(text) for edge in word}
        converted = [way.convert(text, given) for way in _UNQUOTED_COUNTINGS]
        readings = [spans for spans in converted if all(edges.issuperset(span[:2]) for span in spans)]
        readings.append(given)
    for spans in readings:
        if fits(spans):
            return spans

    (start, end, _), quoted = next(pair for pair in found if not _is_valid(text, *pair))
    if quoted:
        problem = f"is {shorten(text[start:end])!r}, and not {shorten(quoted)!r}"
    else:
        problem = f"is no part of its text of {len(text):,} characters"
    raise ValueError(f"In {where}, the span from {start} to {end} {problem}. Count characters, and leave out the end.")


def _is_valid(text: str, span: Span, quoted: str | None) -> bool:
    """Tell whether a span lies within its text, is not blank, and holds the text that it quotes, if any."""
    part = text[span.start : span.end]
    is_quoted_part = quoted is None or tidy(str(quoted)) == tidy(part)
    return 0 <= span.start < span.end <= len(text) and not part.isspace() and is_quoted_part


def _from_word_numbers(text: str, spans: list[Span], is_inclusive: bool) -> list[Span]:
    """Convert spans whose offsets count the words between spaces. An edge at a word that does not exist becomes -1."""
    spaced_words = list(re.finditer(r"\S+", text))
    start_of = {number: word.start() for number, word in enumerate(spaced_words)}
    end_of = {number: word.end() for number, word in enumerate(spaced_words, start=0 if is_inclusive else 1)}
    return [Span(start_of.get(start, -1), end_of.get(end, -1), label) for start, end, label in spans]
