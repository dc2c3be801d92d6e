"""A text's lines and sentences, and those that the examples of every class share."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from batchicl.task.markup import without_markup
from batchicl.task.template import Fields

Edges = tuple[int, int]
"""The edges of a part of a text are its start and its end."""

# A sentence that only some examples have could still be turning their meaning, as "Just kidding." does. So it counts as
# shared only if nearly all examples have it, or if it looks like boilerplate. These limits are rough choices.
# This share of each class's examples is nearly all.
NEARLY_ALL = 0.75
# A sentence looks like boilerplate if it is a line of its own, or has this many words.
MIN_WORDS = 5
# A shared sentence must be in this many examples, or in all if there are fewer.
MIN_EXAMPLES = 3
# A shared sentence may be this many times as common in one class as in another.
MAX_RATE_RATIO = 2
# The search for a line break passes over at most this many spaces, which keeps its time linear in the text.
_MAX_INDENT = 80

_END = re.compile(
    r"(?<=[.!?])\s+"  # after a stop
    r"|(?<=[.!?][\"'”)])\s+"  # after a stop within quotes or brackets
    r"|(?<=[。！？])"  # after a full-width stop, which needs no space  # noqa: RUF001
    r"|\n\s*"  # at a line's end
)
_WORD = re.compile(r"\w")


def sentences(text: str) -> list[Edges]:
    """Split text into sentence spans, each within a line. Wordless marks, such as emoji, join the sentence before."""
    gaps = list(_END.finditer(text))
    starts = [0, *(gap.end() for gap in gaps)]
    limits = [*(gap.start() for gap in gaps), len(text)]
    spans: list[Edges] = []
    for start, limit in zip(starts, limits, strict=True):
        end = start + len(text[start:limit].rstrip())
        if start == end:
            continue
        if spans and not _WORD.search(text, start, end):
            previous_start, previous_end = spans[-1]
            if "\n" not in text[previous_end:start]:
                spans[-1] = (previous_start, end)
                continue
        spans.append((start, end))
    return spans


def _is_line(text: str, span: Edges) -> bool:
    """Tell whether a sentence stands on a line of its own."""
    start, end = span
    before = text[max(start - _MAX_INDENT, 0) : start].rstrip(" \t")
    after = text[end : end + _MAX_INDENT].lstrip(" \t")
    return before[-1:] in ("", "\n") and after[:1] in ("", "\n")


@dataclass(frozen=True)
class SharedSentences:
    """Shared sentences, such as a footer, are about equally common in every class, and so say nothing of the class."""

    of_fields: tuple[frozenset[str], ...] = ()
    """Each field has its own set of shared sentences."""
    markup: bool = False
    """If true, HTML markup says nothing either, and the sentences are those of the text that the HTML shows."""

    @classmethod
    def find(cls, texts: Sequence[Fields], labels: Sequence[tuple[int, ...]]) -> "SharedSentences":
        """Find the sentences that examples share, given the indices of each example's classes.

        None are returned if removing them would make examples with different labels read the same.
        """
        # Among several fields, one sentence may be the premise of an example of each class.
        may_be_rare = all(len(text) == 1 for text in texts)
        found = cls(tuple(_find_shared(values, labels, may_be_rare) for values in zip(*texts, strict=True)))
        if _count_contradictions(map(found.without, texts), labels) > _count_contradictions(texts, labels):
            return cls()
        return found

    def without(self, text: Fields) -> Fields:
        """Return a text as a model reads it, without the shared sentences. A field that has nothing else keeps them."""
        text = without_markup(text) if self.markup else text
        return tuple(map(_without, text, self.of_fields)) if any(self.of_fields) else text


def _count_contradictions(texts: Iterable[Fields], labels: Sequence[tuple[int, ...]]) -> int:
    """Count the different labels that copies of a text have, beyond one for each text."""
    pairs = set(zip(texts, labels, strict=True))
    return len(pairs) - len({text for text, _ in pairs})


def _find_shared(texts: Sequence[str], labels: Sequence[tuple[int, ...]], may_be_rare: bool) -> frozenset[str]:
    """Find the shared sentences of one field. Unless they `may_be_rare`, nearly all examples must have them."""
    # For each text, these map its sentences to whether they stand on a line of their own.
    split_texts = [{text[slice(*span)]: _is_line(text, span) for span in sentences(text)} for text in texts]
    lines = {sentence for split in split_texts for sentence, is_line in split.items() if is_line}
    counts = Counter(sentence for split in split_texts if len(split) > 1 for sentence in split)

    groups_of_texts = _groups_to_compare(labels)
    group_sizes = Counter(group for groups in groups_of_texts for group in groups)
    counts_in_group = Counter(
        (sentence, group)
        for split, groups in zip(split_texts, groups_of_texts, strict=True)
        for sentence in split
        if counts[sentence] >= min(MIN_EXAMPLES, len(texts))
        for group in groups
    )

    def is_shared(sentence: str) -> bool:
        rates = [counts_in_group[sentence, group] / size for group, size in group_sizes.items()]
        is_equally_common = MAX_RATE_RATIO * min(rates) >= max(rates) > 0
        is_boilerplate = may_be_rare and (sentence in lines or len(sentence.split()) >= MIN_WORDS)
        return is_equally_common and (is_boilerplate or min(rates) >= NEARLY_ALL)

    return frozenset(filter(is_shared, {sentence for sentence, _ in counts_in_group}))


def _groups_to_compare(labels: Sequence[tuple[int, ...]]) -> list[list[int]]:
    """List each example's groups, among which a shared sentence must be about equally common.

    Each class is a group. With several labels a text, so are the examples that lack a class, numbered `~index`.
    """
    if all(len(given) == 1 for given in labels):
        return [list(given) for given in labels]
    classes = {index for given in labels for index in given}
    return [[*given, *(~index for index in classes.difference(given))] for given in labels]


def _without(text: str, shared: frozenset[str]) -> str:
    """Remove each shared sentence together with the white space after it, unless that would leave nothing."""
    spans = sentences(text)
    next_starts = [*(start for start, _ in spans[1:]), len(text)]
    kept = [
        text[start:next_start]
        for (start, end), next_start in zip(spans, next_starts, strict=False)
        if text[start:end] not in shared
    ]
    return "".join(kept).rstrip() or text
