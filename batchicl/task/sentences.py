"""A text's lines and sentences, and those that the examples of every class share."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from batchicl.task.markup import without_markup
from batchicl.task.template import Fields

Edges = tuple[int, int]

# A sentence that not nearly all examples have could still be turning their meaning, as "Just kidding." does. So it
# must look like boilerplate too: a line of its own, or this many words.
NEARLY_ALL, MIN_WORDS = 0.75, 5
MIN_EXAMPLES = 3

_END = re.compile(r"(?<=[.!?])\s+|(?<=[.!?][\"'”)])\s+|(?<=[。！？])|\n\s*")  # noqa: RUF001
_WORD = re.compile(r"\w")


def sentences(text: str) -> list[Edges]:
    """Split text into sentence spans, each within a line. Wordless marks, such as emoji, join the sentence before."""
    spans: list[Edges] = []
    ends = [(match.start(), match.end()) for match in _END.finditer(text)]
    for start, (end, _) in zip([0, *(after for _, after in ends)], [*ends, (len(text), 0)], strict=True):
        if start == (end := start + len(text[start:end].rstrip())):
            continue
        if spans and not _WORD.search(text, start, end) and "\n" not in text[spans[-1][1] : start]:
            start = spans.pop()[0]
        spans.append((start, end))
    return spans


def _is_line(text: str, span: Edges) -> bool:
    before = text[max(span[0] - 80, 0) : span[0]].rstrip(" \t")
    after = text[span[1] : span[1] + 80].lstrip(" \t")
    return before[-1:] in ("", "\n") and after[:1] in ("", "\n")


@dataclass(frozen=True)
class SharedSentences:
    """Sentences that every class has about equally often, such as a footer, and that so say nothing of the class."""

    of_fields: tuple[frozenset[str], ...] = ()
    markup: bool = False
    """Whether HTML markup says nothing either. The sentences are then those of the text that it shows."""

    @classmethod
    def find(cls, texts: Sequence[Fields], labels: Sequence[tuple[int, ...]]) -> "SharedSentences":
        # Among several fields, one sentence may be the premise of an example of each class.
        found = cls(tuple(_find_shared(values, labels, len(texts[0]) == 1) for values in zip(*texts, strict=True)))
        before, after = ({*zip(part, labels, strict=True)} for part in (texts, map(found.without, texts)))
        contradictions = [len(pairs) - len({text for text, _ in pairs}) for pairs in (before, after)]
        return found if contradictions[1] <= contradictions[0] else cls()

    def without(self, text: Fields) -> Fields:
        """Give a text as a model reads it. A field that has nothing but shared sentences keeps them."""
        text = without_markup(text) if self.markup else text
        return tuple(map(_without, text, self.of_fields)) if any(self.of_fields) else text


def _find_shared(texts: Sequence[str], labels: Sequence[tuple[int, ...]], may_be_rare: bool) -> frozenset[str]:
    spans = [{text[slice(*span)]: _is_line(text, span) for span in sentences(text)} for text in texts]
    counts = Counter(sentence for found in spans if len(found) > 1 for sentence in found)
    lines = {sentence for found in spans for sentence, is_alone in found.items() if is_alone}
    # With several labels, the examples that lack a label must be like those that have it, too.
    lacking = {label for given in labels for label in given} if any(len(given) != 1 for given in labels) else set()
    groups = [[*given, *(~label for label in lacking.difference(given))] for given in labels]
    sizes = Counter(group for given in groups for group in given)
    of_group = Counter(
        (sentence, group)
        for found, given in zip(spans, groups, strict=True)
        for sentence in found
        if counts[sentence] >= min(MIN_EXAMPLES, len(texts))
        for group in given
    )

    def is_shared(sentence: str) -> bool:
        rates = [of_group[sentence, group] / size for group, size in sizes.items()]
        looks_it = may_be_rare and (sentence in lines or len(sentence.split()) >= MIN_WORDS)
        return 2 * min(rates) >= max(rates) > 0 and (looks_it or min(rates) >= NEARLY_ALL)

    return frozenset(filter(is_shared, {sentence for sentence, _ in of_group}))


def _without(text: str, shared: frozenset[str]) -> str:
    spans = sentences(text)
    starts = [*(start for start, _ in spans[1:]), len(text)]
    kept = [
        text[start:after] for (start, end), after in zip(spans, starts, strict=False) if text[start:end] not in shared
    ]
    return "".join(kept).rstrip() or text
