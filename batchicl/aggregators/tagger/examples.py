"""From examples whose spans count characters, to the labelled windows of words that the probes learn from."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from batchicl.aggregators.tagger.probes import FOLDS, LabelledWindow
from batchicl.aggregators.tagger.windows import Window, windows_of
from batchicl.protocol import LM, Examples
from batchicl.task.span_forms import Span
from batchicl.task.span_words import cut_words, find_affixes, words

# The constants are rough choices, not tuned.
# The probes learn from about this many words. They take time with the cube of that number, and memory with its square:
# about half a minute and 2 GB.
MAX_WORDS = 8_000
# New texts' words are cut into parts only if this share of the examples' spans cut a word. Fewer are taken for slips of
# the mouse.
MIN_CUTTING_SHARE = 0.2
# A part needs this many letters, since shorter ones occur in too many words.
MIN_PART_LETTERS = 3


def labelled_windows(lm: LM, examples: Examples) -> Iterator[tuple[Window, list[Span]]]:
    """Yield the distinct examples' windows, in an order that depends on content alone, each with its spans in words."""
    weights = examples.weights.tolist()
    order = examples.ranks.argsort().tolist()
    contents = [("\n".join(examples.queries[at].fields), examples.spans[at]) for at in order if weights[at] > 0]
    parts = word_parts(examples)
    for text, spans in dict.fromkeys(contents):
        edges = _words_cut_at_spans(text, parts, spans)
        marked = in_words(edges, spans)
        for window in windows_of(text, edges, lm.window):
            yield window, _spans_touching(window, marked)


def choose_windows(lm: LM, windows: list[tuple[Window, list[Span]]]) -> list[LabelledWindow]:
    """Keep as many windows as `MAX_WORDS` allows, and deal them into folds.

    The classes take turns, so that each keeps its first window however many words there are. Windows without a span
    take their turns as one more class.
    """
    seen: Counter[Any] = Counter()
    turns = []
    for _, spans in windows:
        labels: set[Any] = {span.label for span in spans if span.start >= 0} or {None}
        turns.append(min(seen[label] for label in labels))
        seen.update(labels)

    kept = []
    total_words = 0
    for row in sorted(range(len(windows)), key=turns.__getitem__):
        window, _ = windows[row]
        total_words += len(window)
        if total_words <= MAX_WORDS or turns[row] == 0:
            kept.append(row)
    if len(kept) < len(windows):
        lm.warn_once(f"The tagger learns from about {MAX_WORDS:,} of the examples' words, chosen to cover every class.")
    return [LabelledWindow(*windows[row], fold=number % FOLDS) for number, row in enumerate(sorted(kept))]


def word_parts(examples: Examples) -> frozenset[str]:
    """Return the pieces and affixes at which `words` should cut new texts' words.

    There are some only if the examples' spans often lie within words, as in compounds.
    """
    texts = ["\n".join(query.fields) for query in examples.queries]
    affixes = find_affixes(texts, examples.spans)
    parts: set[str] = set()
    cuts = 0
    for text, spans in zip(texts, examples.spans, strict=True):
        for edges in cut_words(text, spans):
            cuts += len(edges) - 1
            pieces = [text[start:end].lower() for start, end in edges]
            word_start = edges[0][0]
            word_end = edges[-1][1]
            leaves_out_prefix = f"{pieces[0]}-" in affixes and all(span.start != word_start for span in spans)
            leaves_out_suffix = f"-{pieces[-1]}" in affixes and all(span.end != word_end for span in spans)
            # The stem that an affix leaves would only break up other words, as "Ann" would "Annabel".
            if not (leaves_out_prefix or leaves_out_suffix):
                parts.update(piece for piece in pieces if len(piece) >= MIN_PART_LETTERS and piece.isalpha())
    if cuts < MIN_CUTTING_SHARE * sum(map(len, examples.spans)):
        return frozenset()
    return frozenset(parts | affixes)


def in_words(edges: Sequence[tuple[int, int]], spans: Sequence[Span]) -> list[Span]:
    """Restate spans of characters as spans of the words that they touch. `edges` are each word's start and end."""
    starts = [start for start, _ in edges]
    ends = [end for _, end in edges]
    return [Span(bisect_right(ends, start), bisect_left(starts, end), label) for start, end, label in spans]


def _words_cut_at_spans(text: str, parts: frozenset[str], spans: Sequence[Span]) -> list[tuple[int, int]]:
    """Return each word's start and end. A word in which a span starts or ends is cut there."""
    cuts = sorted({edge for span in spans for edge in span[:2]})
    edges: list[tuple[int, int]] = []
    for start, end in words(text, parts):
        inner_cuts = cuts[bisect_right(cuts, start) : bisect_left(cuts, end)]
        edges += pairwise([start, *inner_cuts, end])
    return edges


def _spans_touching(window: Window, spans: list[Span]) -> list[Span]:
    """Return those of a text's ordered spans that touch a window's own words, counted from the first of those words."""
    low = bisect_right(spans, window.first, key=lambda span: span.end)
    high = bisect_left(spans, window.first + len(window), key=lambda span: span.start)
    return [Span(start - window.first, end - window.first, label) for start, end, label in spans[low:high]]
