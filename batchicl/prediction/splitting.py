"""The splitting of a text into passages.

Passages are lines and sentences. In a text far longer than the examples, they are runs of about the examples' length.
"""

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from batchicl.task.sentences import Edges, sentences
from batchicl.task.template import Fields

# Every constant here is a rough choice, for the reason that its comment gives.

# A field is long, and so unlike the examples, beyond this many times their median length.
LONG_FACTOR = 4
# However short the examples are, a field of up to this many characters is not long.
LONG_CHARACTERS = 400
# The runs of a long text aim at no fewer characters than this, so that each can say something.
MIN_PASSAGE_CHARACTERS = 40
# A blank line may be where the message ends, so it ends a run that has at least this many characters.
MIN_PARAGRAPH_CHARACTERS = MIN_PASSAGE_CHARACTERS // 2
# To take in another sentence, a run may pass its aim by its present length over this number.
OVERSHOOT_DIVISOR = 4
# Of a text that is not long, this many opening passages are read alone, as possible greetings. That bounds the cost.
FIRST_PASSAGES = 4
# So are this many closing passages, as possible signatures and footers.
LAST_PASSAGES = 10

_WORD = re.compile(r"\S+")
# A possible salutation is up to three words and a comma, with at least three more words to follow.
_SALUTATION = re.compile(r"(?:[^\s,]+ ){0,2}[^\s,]+,(?= +\S+ \S+ \S)")


@dataclass(frozen=True)
class Split:
    """A split is a text with the spans of its passages. Indexing it gives a passage, or a range of them, as a text."""

    text: Fields
    field: int
    """This field of the text is split. The other fields stand whole in every passage."""
    spans: list[Edges]
    guessed: frozenset[int] = frozenset()
    """These passages begin within a sentence, where a full stop may have been left out."""
    is_long: bool = False

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def value(self) -> str:
        """The value is the string in the field that is split."""
        return self.text[self.field]

    @property
    def read_alone(self) -> list[int]:
        """These passages are judged one by one: all those of a long text, and otherwise those near either end."""
        count = len(self.spans)
        return [at for at in range(count) if self.is_long or at < FIRST_PASSAGES or at >= count - LAST_PASSAGES]

    def gap(self, at: int) -> str:
        """Return the characters between a passage and the one before it. At either end of the text there are none."""
        if not 0 < at < len(self):
            return ""
        return self.value[self.spans[at - 1][1] : self.spans[at][0]]

    def __getitem__(self, passages: int | range) -> Fields:
        if isinstance(passages, int):
            start, end = self.spans[passages]
        else:
            start = self.spans[passages[0]][0]
            end = self.spans[passages[-1]][1]
        return (*self.text[: self.field], self.value[start:end], *self.text[self.field + 1 :])


@dataclass(frozen=True)
class Splitter:
    """A splitter divides texts into passages, and judges their length against that of some examples."""

    usual: tuple[int, ...]
    """The usual length of each field is the examples' median, in characters."""

    @classmethod
    def like(cls, examples: Sequence[Fields]) -> "Splitter":
        """Return a splitter for texts like these examples."""
        values_by_field = zip(*examples, strict=True)
        return cls(tuple(statistics.median_high(map(len, values)) for values in values_by_field))

    def is_long(self, text: Fields) -> bool:
        """Return whether any field of the text is far longer than in the examples."""
        return any(len(value) > self.limit(field) for field, value in enumerate(text))

    def split(self, text: Fields) -> Split:
        """Split the field of the text that most exceeds its expected length."""
        if self.is_long(text):
            return self._split_long(text)
        field = max(range(len(text)), key=lambda field: len(text[field]) - self.usual[field])
        value = text[field]
        spans: list[Edges] = []
        guessed = []
        for sentence in sentences(value) or [(0, len(value))]:
            for number, clause in enumerate(_clauses(value, sentence)):
                if number > 0:
                    guessed.append(len(spans))
                spans.append(clause)
        return Split(text, field, spans, frozenset(guessed))

    def _split_long(self, text: Fields) -> Split:
        """Split a long text into runs of sentences."""
        field = max(range(len(text)), key=lambda field: len(text[field]) - self.limit(field))
        value = text[field]
        # The other fields are repeated in every passage. A run is no shorter than they are, which bounds the cost.
        repeated_length = sum(map(len, text)) - len(value)
        aim = max(self.usual[field], MIN_PASSAGE_CHARACTERS, repeated_length)
        longest_sentence = max(self.limit(field), aim)
        spans = sentences(value) or [(0, len(value))]
        return Split(text, field, _runs(value, spans, aim, longest_sentence), is_long=True)

    def limit(self, field: int) -> int:
        """Return the number of characters beyond which a field is long."""
        return max(LONG_FACTOR * self.usual[field], LONG_CHARACTERS)


def _clauses(text: str, sentence: Edges) -> Iterator[Edges]:
    """Part a sentence after a possible salutation, and before the last word that may begin another sentence."""
    start, end = sentence
    salutation = _SALUTATION.match(text, 0, end) if start == 0 else None
    if salutation:
        yield 0, salutation.end()
        start = salutation.end()

    words = list(_WORD.finditer(text, start, end))
    for at in range(len(words) - 2, 1, -1):  # each part keeps at least two words
        word = words[at][0]
        is_capitalised = word.istitle() and len(word) > 1 and word.rstrip(",").isalpha()
        # Beside another capitalised word, this one is more likely part of a name.
        if is_capitalised and words[at + 1][0].islower() and not words[at - 1][0].istitle():
            yield words[0].start(), words[at - 1].end()
            words = words[at:]
            break
    if words:
        start = words[0].start()
    yield start, end


def _runs(text: str, spans: list[Edges], aim: int, longest_sentence: int) -> list[Edges]:
    """Join short sentences into runs of about `aim` characters. An overlong sentence is first parted between words."""
    # A piece is up to twice the aim. It ends with a word, unless one word is longer than that.
    piece_pattern = re.compile(rf"(?s)\S.{{0,{2 * aim - 2}}}\S(?!\S)|\S{{1,{2 * aim}}}")
    pieces: list[Edges] = []
    for start, end in spans:
        if end - start > longest_sentence:
            pieces += [match.span() for match in piece_pattern.finditer(text, start, end)]
        else:
            pieces.append((start, end))

    runs = pieces[:1]
    for start, end in pieces[1:]:
        run_start, run_end = runs[-1]
        run_length = run_end - run_start
        ends_paragraph = run_length >= MIN_PARAGRAPH_CHARACTERS and "\n\n" in text[run_end:start]
        has_room = run_length < aim and run_length + end - start <= aim + run_length // OVERSHOOT_DIVISOR
        if has_room and not ends_paragraph:
            runs[-1] = (run_start, end)
        else:
            runs.append((start, end))
    return runs
