"""The words of a text, and the affixes within them, on whose edges spans start and end."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from itertools import pairwise

import regex

from batchicl.task.span_forms import Span

# A piece of a word is an affix if spans cut it off this many different words. One word alone may be a slip.
MIN_AFFIX_WORDS = 2
# Spans that each lack their last letter suggest offsets that include their end. So a single letter is an affix only if
# it is one of these common endings, as in "Annas" and "Oslon".
ONE_LETTER_SUFFIXES = ("-s", "-n")
# That letter must also be the only piece that is cut off, from this many different words. It is a rough choice.
MIN_ONE_LETTER_WORDS = 4

# These scripts put no spaces between words, or join particles to them. In them, each character counts as a word.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[\p{{L}}--[{UNSPACED}]][\p{{M}}\u00ad\u200c\u200d\u2060]*"  # with any soft hyphen or joiner
_WORD = regex.compile(
    rf"(?V1)(?:{_LETTER}){{1,40}}"  # a run of letters
    r"|\d{1,40}(?!\p{M})"  # a run of digits
    r"|(?=\S)\X"  # any other character but white space
)


def words(text: str, parts: Set[str] = frozenset()) -> list[tuple[int, int]]:
    """Return the start and the end of each word: a run of letters or of digits, or any other sign. "$19.99" has four.

    A word is cut after the longest of the `parts` that it starts with, and before the longest that it ends with.
    A part with a hyphen counts on one side only: "-s" at a word's end, and "al-" at its start.
    """
    if not parts:
        return [match.span() for match in _WORD.finditer(text)]

    def is_part(piece: str, as_affix: str) -> bool:
        return piece.lower() in parts or as_affix.format(piece.lower()) in parts

    found: list[tuple[int, int]] = []
    for start, end in words(text):
        prefix_ends = (at for at in range(start + 1, end + 1) if is_part(text[start:at], "{}-"))
        prefix_end = max(prefix_ends, default=start)
        suffix_starts = (at for at in range(prefix_end, end) if is_part(text[at:end], "-{}"))
        suffix_start = min(suffix_starts, default=end)
        found += pairwise(sorted({start, prefix_end, suffix_start, end}))
    return found


def cut_words(text: str, spans: Iterable[Span]) -> list[list[tuple[int, int]]]:
    """Return the edges of the pieces of each word within which a span starts or ends."""
    cuts = sorted({edge for span in spans for edge in span[:2]})
    pieces = []
    for start, end in words(text):
        cuts_within = cuts[bisect_right(cuts, start) : bisect_left(cuts, end)]
        if cuts_within:
            pieces.append(list(pairwise([start, *cuts_within, end])))
    return pieces


def find_affixes(texts: Sequence[str], rows: Sequence[Sequence[Span]]) -> set[str]:
    """Find the prefixes and suffixes that spans cut off several different words. They are written "al-" and "-ssa"."""
    distinct_words = {
        tuple(text[start:end].lower() for start, end in pieces)
        for text, spans in zip(texts, rows, strict=True)
        for pieces in cut_words(text, spans)
    }
    counts = Counter(affix for first, *_, last in distinct_words for affix in (f"{first}-", f"-{last}"))
    affixes = set()
    for affix, count in counts.items():
        letters = affix.strip("-")
        if len(letters) > 1:
            is_affix = count >= MIN_AFFIX_WORDS and not letters.isdigit()
        else:
            is_affix = affix in ONE_LETTER_SUFFIXES and count == len(distinct_words) >= MIN_ONE_LETTER_WORDS
        if is_affix:
            affixes.add(affix)
    return affixes


def meant_cuts(texts: Sequence[str], rows: Sequence[Sequence[Span]]) -> list[set[int]]:
    """Return each text's offsets at which a span may rightly cut a word: at an affix, or where two spans meet."""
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
