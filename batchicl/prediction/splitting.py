"""A text's passages: its lines and sentences, or in a text far longer than the examples, runs of their length."""

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from batchicl.task.sentences import Edges, sentences
from batchicl.task.template import Fields

# A field is long beyond this many times the examples' median length, and this many characters.
LONG_FACTOR, LONG_CHARACTERS = 4, 400
MIN_PASSAGE_CHARACTERS = 40
# Of any other text, only this many passages at its start and its end are read alone. That bounds the cost.
FIRST_PASSAGES, LAST_PASSAGES = 4, 10

_WORD = re.compile(r"\S+")
_SALUTATION = re.compile(r"(?:[^\s,]+ ){0,2}[^\s,]+,(?= +\S+ \S+ \S)")


@dataclass(frozen=True)
class Split:
    """A text with the spans of its passages."""

    text: Fields
    field: int
    """The one that is split. The others stand in every passage."""
    spans: list[Edges]
    guessed: frozenset[int] = frozenset()
    """The passages that begin within a sentence, where a full stop may have been left out."""
    is_long: bool = False

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def value(self) -> str:
        return self.text[self.field]

    @property
    def read_alone(self) -> list[int]:
        return [at for at in range(len(self)) if self.is_long or not FIRST_PASSAGES <= at < len(self) - LAST_PASSAGES]

    def gap(self, at: int) -> str:
        """What stands between this passage and the one before."""
        return self.value[self.spans[at - 1][1] : self.spans[at][0]] if 0 < at < len(self) else ""

    def __getitem__(self, passages: int | range) -> Fields:
        first, last = (passages, passages) if isinstance(passages, int) else (passages[0], passages[-1])
        part = self.value[self.spans[first][0] : self.spans[last][1]]
        return (*self.text[: self.field], part, *self.text[self.field + 1 :])


@dataclass(frozen=True)
class Splitter:
    """Splits texts by the measure of some examples."""

    usual: tuple[int, ...]
    """The examples' median length in each field."""

    @classmethod
    def like(cls, examples: Sequence[Fields]) -> "Splitter":
        return cls(tuple(statistics.median_high(map(len, values)) for values in zip(*examples, strict=True)))

    def is_long(self, text: Fields) -> bool:
        return any(len(value) > self._limit(at) for at, value in enumerate(text))

    def split(self, text: Fields) -> Split:
        is_long = self.is_long(text)
        at = max(range(len(text)), key=lambda at: len(text[at]) - (self._limit(at) if is_long else self.usual[at]))
        spans = sentences(value := text[at]) or [(0, len(value))]
        if is_long:
            # No shorter than the fields that are repeated, which bounds the cost.
            length = max(self.usual[at], MIN_PASSAGE_CHARACTERS, sum(map(len, text)) - len(value))
            return Split(text, at, _runs(value, spans, length, max(self._limit(at), length)), is_long=True)
        parts = [(part, number > 0) for span in spans for number, part in enumerate(_clauses(value, span))]
        return Split(text, at, [part for part, _ in parts], frozenset(n for n, part in enumerate(parts) if part[1]))

    def _limit(self, field: int) -> int:
        return max(LONG_FACTOR * self.usual[field], LONG_CHARACTERS)


def _clauses(text: str, sentence: Edges) -> Iterator[Edges]:
    """Parted after what may be a salutation, and before the last word that may begin a sentence."""
    start, end = sentence
    if start == 0 and (salutation := _SALUTATION.match(text, 0, end)):
        yield 0, salutation.end()
        start = salutation.end()
    words = list(_WORD.finditer(text, start, end))
    for at in range(len(words) - 2, 1, -1):
        before, word, after = (match[0] for match in words[at - 1 : at + 2])
        if word.rstrip(",").isalpha() and word.istitle() and len(word) > 1 and after.islower() and not before.istitle():
            yield words[0].start(), words[at - 1].end()
            words = words[at:]
            break
    yield words[0].start() if words else start, end


def _runs(text: str, spans: list[Edges], length: int, longest: int) -> list[Edges]:
    """Short sentences are joined up to about `length`, and one over the `longest` is parted between words."""
    runs: list[Edges] = []
    wrapped = re.compile(rf"(?s)\S.{{0,{2 * length - 2}}}\S(?!\S)|\S{{1,{2 * length}}}")
    for span in spans:
        parts = [match.span() for match in wrapped.finditer(text, *span)] if span[1] - span[0] > longest else [span]
        for start, end in parts:
            so_far = runs[-1][1] - runs[-1][0] if runs else length
            # A blank line may be where the message ends.
            is_apart = so_far >= MIN_PASSAGE_CHARACTERS // 2 and runs and "\n\n" in text[runs[-1][1] : start]
            if so_far < length and so_far + end - start <= length + so_far // 4 and not is_apart:
                start = runs.pop()[0]
            runs.append((start, end))
    return runs
