"""A text far longer than the examples is read in passages of their length, and those that bear on the task decide."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import wrap

import torch
from torch import Tensor

from batchicl.aggregators.reader.features import Features
from batchicl.aggregators.reader.panel import Panel
from batchicl.aggregators.reader.views.base import at_cue, averaged
from batchicl.protocol import Assessment
from batchicl.task.template import Fields

# A field is long beyond this many times the examples' median length, and this many characters.
LONG_FACTOR, LONG_CHARACTERS = 4, 400
MIN_PASSAGE_CHARACTERS = 40
# Chosen on sentences of three tasks, each hidden among sentences from news articles.
NEAREST_WEIGHT, CUE_WEIGHT, MEAN_WEIGHT = 10.0, 3.0, 6.0

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[.!?][\"'”)])\s+|(?<=[。！？])|\n\s*")  # noqa: RUF001


@dataclass(frozen=True)
class Splitter:
    usual: tuple[int, ...]
    """The examples' median length in each field. Without any, no text is split."""

    @classmethod
    def like(cls, examples: Sequence[Fields]) -> "Splitter":
        return cls(tuple(statistics.median_high(map(len, values)) for values in zip(*examples, strict=True)))

    def passages(self, text: Fields) -> list[Fields]:
        """Of the field that is most overlong. The other fields stand in every passage."""
        if not self.usual:
            return [text]
        limits = [max(LONG_FACTOR * usual, LONG_CHARACTERS) for usual in self.usual]
        at = max(range(len(text)), key=lambda field: len(text[field]) - limits[field])
        if len(text[at]) <= limits[at]:
            return [text]
        # No shorter than the fields that are repeated, which bounds the cost.
        length = max(self.usual[at], MIN_PASSAGE_CHARACTERS, sum(map(len, text)) - len(text[at]))
        parts: list[str] = []
        for sentence in _SENTENCE_END.split(text[at]):
            for part in wrap(sentence, 2 * length) if len(sentence) > max(limits[at], length) else [sentence]:
                if parts and len(parts[-1]) < length and len(parts[-1]) + len(part) <= length + len(parts[-1]) // 4:
                    parts[-1] += " " + part
                elif part:
                    parts.append(part)
        return [(*text[:at], part, *text[at + 1 :]) for part in parts] or [text]


def likeness(panel: Panel, examples: Features, passages: Features) -> Tensor:
    """[passages] In nats: high for one that resembles some example, and that is not far from them as a whole."""
    nearest = (panel.points(passages) @ panel.points(examples).T).amax(1)
    distances = panel.standardised(passages).square().mean(-1).add(1e-6)
    cue, mean = (distances[:, states].mean(1).log() for states in (at_cue(5, 6, 7, 8), averaged(2, 3, 4, 5, 6)))
    return NEAREST_WEIGHT * nearest - CUE_WEIGHT * cue - MEAN_WEIGHT * mean


def combined(passages: Assessment, likenesses: Tensor, counts: list[int], several_labels: bool) -> Assessment:
    """For each text, from its passages, with logits [passages, variants, classes]."""
    logits = passages.logits
    merits = logits.amax(-1, keepdim=True) + likenesses[:, None, None]  # filler fits no class, so it counts little
    parts = zip(logits.split(counts), merits.split(counts), strict=True)
    # Each of several labels may stand in another passage.
    joined = [own.amax(0) if several_labels else (own * merit.softmax(0)).sum(0) for own, merit in parts]
    scope, similarity = (torch.stack([own.amax(0) for own in part.split(counts)]) for part in passages[1:])
    return Assessment(torch.stack(joined), scope, similarity)
