"""Unlabelled texts: a bounded sample of them, and the boilerplate that they show."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import filterfalse, islice
from typing import Any

from batchicl.task.template import Fields

MAX_UNLABELLED = 2_000
UNLIKE_EXAMPLES = (
    "These texts look unlike the examples, as when they share a footer or a greeting, which can cost much accuracy. "
    "Pass texts like them to fit as unlabelled=, or to the command as --unlabelled FILE."
)
# A phrase is boilerplate if this many of the texts, and this share, have it.
MIN_TEXTS, MIN_SHARE = 5, 0.08
# A phrase that does not fill its clause may be the end of a typical request, so it needs more evidence.
MIN_TAIL_WORDS, MIN_TAIL_SHARE, MAX_TAIL_WORDS = 4, 0.5, 40
# What follows boilerplate at a text's end in short, capitalised clauses is a name or an address.
SIGNATURE_WORDS = 4
# Boilerplate is sought in this many clauses at each end of a text.
EDGE_CLAUSES = 16

# Words up to and with the punctuation or line break that ends them. A full stop within a word ends nothing.
_CLAUSE = re.compile(r"(?:[^\n.,;:!?\]。，！？]|[.,;:!?](?![\s.,;:!?]|$))*+[.,;:!?\]。，！？]*+\s*+")  # noqa: RUF001
_WORD = re.compile(r"\w+")
_DIGITS = re.compile(r"\d+")

Phrase = tuple[str, ...]


def sample_of(texts: Iterable[Fields]) -> list[Fields]:
    """Distinct texts, chosen and sorted by a hash, so that their order cannot matter. Memory is bounded."""
    kept: dict[bytes, Fields] = {}
    remaining = iter(texts)
    while part := list(islice(remaining, 4 * MAX_UNLABELLED)):
        kept |= {hashlib.sha256(json.dumps(text).encode()).digest(): text for text in part if any(map(str.strip, text))}
        kept = dict(sorted(kept.items())[:MAX_UNLABELLED])
    return list(kept.values())


@dataclass(frozen=True)
class Boilerplate:
    """Greetings, footers and signatures: phrases that recur in real texts, and that are not typical of a class."""

    phrases: tuple[frozenset[Phrase], ...]
    """For each field."""

    @classmethod
    def find(cls, traffic: Sequence[Fields], examples: Sequence[Fields], labels: Sequence[Any]) -> "Boilerplate":
        fields = range(len(traffic[0]) if traffic else 0)
        found = [_recurring([text[at] for text in traffic], [text[at] for text in examples], labels) for at in fields]
        return cls(tuple(found))

    def __bool__(self) -> bool:
        return any(self.phrases)

    def longest(self) -> str:
        return max(sorted(" ".join(phrase) for phrases in self.phrases for phrase in phrases), key=len)

    def is_common(self, texts: Sequence[Fields]) -> bool:
        return 3 * sum(self.without(text) != text for text in texts) > len(texts)

    def without(self, text: Fields) -> Fields:
        return tuple(map(_without, text, self.phrases)) if self else text


def _recurring(traffic: list[str], examples: list[str], labels: Sequence[Any]) -> frozenset[Phrase]:
    texts = set(traffic)
    counts = Counter(found for text in texts for found in _candidates(text))
    totals: Counter[Phrase] = Counter()
    for (phrase, _), count in counts.items():
        totals[phrase] += count
    phrases = {
        phrase
        for (phrase, share), count in counts.items()
        if count >= MIN_TEXTS and totals[phrase] >= share * len(texts)
    }
    members = defaultdict(list)
    for text, label in zip(examples, labels, strict=True) if phrases else ():
        members[label].append({phrase for phrase, _ in _candidates(text)} & phrases)

    def is_known(phrase: Phrase) -> bool:
        """The examples have it about as often, or it may tell of one class."""
        having = [(sum(phrase in own for own in group), len(group)) for group in members.values()]
        overall = sum(count for count, _ in having) / max(len(examples), 1)
        return 2 * overall >= totals[phrase] / len(texts) or any(2 * count >= size for count, size in having)

    return frozenset(filterfalse(is_known, phrases))


def _candidates(text: str) -> set[tuple[Phrase, float]]:
    """Phrases that could be boilerplate, each with the share of the texts that would show it to be."""
    found, clauses = set(), _clauses(text)
    for clause in clauses if len(clauses) <= 2 * EDGE_CLAUSES else clauses[:EDGE_CLAUSES] + clauses[-EDGE_CLAUSES:]:
        for phrase, start, first in _tails(clause):
            if first:
                found.add((phrase, MIN_SHARE))
            elif clause[start].isupper() and len(phrase) > 1:  # as when a footer follows a text with no full stop
                found.add((phrase, MIN_SHARE if len(phrase) >= MIN_TAIL_WORDS else MIN_TAIL_SHARE))
            elif len(phrase) >= MIN_TAIL_WORDS or clause[start].isupper():
                found.add((phrase, MIN_TAIL_SHARE))
    return found


def _without(text: str, phrases: frozenset[Phrase]) -> str:
    """A text that is nothing but boilerplate stays."""
    kept, signature = [], None
    for clause in _clauses(text):
        found = next(((start, first) for phrase, start, first in _tails(clause) if phrase in phrases), None)
        if found:
            kept.append("" if found[1] else clause[: found[0]])
            if signature is None and _WORD.search("".join(kept)):
                signature = len(kept)
        else:
            kept.append(clause)
            signature = signature if _is_name(clause) else None
    rest = "".join(kept[:signature])
    return rest.rstrip("-_–— \n").strip() if rest != text and _WORD.search(rest) else text  # noqa: RUF001


def _is_name(clause: str) -> bool:
    words = [word for word in clause.split() if _WORD.search(word)]
    return len(words) <= SIGNATURE_WORDS and all(word[0].isupper() or re.search(r"[\d@]", word) for word in words)


def _clauses(text: str) -> list[str]:
    return list(filter(None, _CLAUSE.findall(text)))


def _tails(clause: str) -> Iterator[tuple[Phrase, int, bool]]:
    """The clause's ends, longest first: the words, where they start, and whether they are all of it."""
    matches = list(_WORD.finditer(clause))
    words = tuple(_DIGITS.sub("0", match[0].casefold()) for match in matches)  # as in "Ticket 4711"
    for at, match in enumerate(matches):
        if at == 0 or len(words) - at <= MAX_TAIL_WORDS:
            yield words[at:], match.start(), at == 0
