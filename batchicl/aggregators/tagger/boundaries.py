"""From the probes' scores to the probability of each span, through a conditional random field over the words."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from batchicl.aggregators.tagger.probes import SCORES, WordScores
from batchicl.aggregators.tagger.windows import SHAPES

Found = TypeVar("Found", bound=tuple[Any, ...])

IMPOSSIBLE = -1e4
# Untrained, a score of a half is even odds, and one more is this many nats.
NATS = 6.0
MIN_PROBABILITY = 0.05


class BoundaryNetwork(nn.Module):
    """It sees scores and shapes, and no latents, so its weights serve any LM and any classes."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(SCORES, 3)
        self.hidden = nn.Linear(5 * (SCORES + SHAPES) + 1, width)
        self.output = nn.Linear(width, 3)
        for weight in (*self.linear.parameters(), *self.output.parameters()):
            nn.init.zeros_(weight)

    def forward(self, reading: WordScores, example_spans: int) -> Tensor:
        """[words, 3] The nats for each word's starting a span, ending one, and being within one."""
        return self.potentials(inputs_of(reading, example_spans).to(self.linear.weight.device))

    def potentials(self, inputs: Tensor) -> Tensor:
        scores = inputs[:, 2 * (SCORES + SHAPES) :][:, :SCORES]
        return (
            NATS * (scores[:, :3] - 0.5)
            + 3 * self.linear(scores)
            + 3 * self.output(nn.functional.gelu(self.hidden(inputs)))
        )


def inputs_of(reading: WordScores, example_spans: int) -> Tensor:
    """[words, inputs] The scores and shapes of five words around each, and how many spans the probes have seen."""
    padded = nn.functional.pad(torch.cat([reading.scores, reading.shapes], 1), (0, 0, 2, 2))
    size = padded.new_full((len(reading.scores), 1), np.log(np.clip(example_spans, 20, 600) / 100) / 2)
    return torch.cat([padded.unfold(0, 5, 1).transpose(1, 2).flatten(1), size], 1)


def log_partitions(potentials: Tensor) -> Tensor:
    """[texts, words + 1] For each prefix of `potentials` [texts, words, 3], over all ways to lay spans within it."""
    closed = potentials.new_zeros(len(potentials))
    within = potentials.new_full((len(potentials),), IMPOSSIBLE)
    totals = [closed]
    for start, end, inside in (word.unbind(1) for word in potentials.unbind(1)):
        within = torch.logaddexp(within, closed + start) + inside
        totals.append(closed := torch.logaddexp(closed, within + end))
    return torch.stack(totals, 1)


def log_likelihoods(potentials: Sequence[Tensor], tags: Sequence[Tensor]) -> Tensor:
    """[texts] Of the spans that the `tags` mark, each [words, 3] as the potentials are."""
    padded = _pad_potentials(potentials)
    return (padded * pad_sequence(list(tags), batch_first=True).to(padded)).sum((1, 2)) - log_partitions(padded)[:, -1]


def likely_spans(potentials: Sequence[Tensor]) -> list[dict[tuple[int, int], float]]:
    """For each text, the probability of every span that has much, by its first word and the one after its last."""
    exact = [part.detach().cpu().double() for part in potentials]
    before, after = (
        log_partitions(_pad_potentials(part)).numpy()
        for part in (exact, [text.flip(0)[:, [1, 0, 2]] for text in exact])
    )
    results = []
    for text, prefix, suffix in zip(exact, before, after, strict=True):
        start, end, inside = text.numpy().T
        totals = np.append(0, inside.cumsum())
        count = len(text)
        opening = prefix[:count] + start - totals[:-1] - prefix[count]
        closing = suffix[:count][::-1] + end + totals[1:]
        best_left = np.maximum.accumulate(closing[::-1])[::-1]
        found = {}
        for first in np.flatnonzero(opening + best_left > np.log(MIN_PROBABILITY)).tolist():
            last = first
            while last < count and opening[first] + best_left[last] > np.log(MIN_PROBABILITY):
                if (probability := np.exp(opening[first] + closing[last])) > MIN_PROBABILITY:
                    found[first, last + 1] = min(float(probability), 1.0)
                last += 1
        results.append(found)
    return results


def _pad_potentials(potentials: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(potentials), batch_first=True, padding_value=IMPOSSIBLE)


def best_apart(scores: Mapping[Found, float], threshold: float) -> list[Found]:
    """The spans that reach the threshold. Of those that overlap, the best."""
    taken = set[int]()
    kept = []
    for span in sorted(scores, key=scores.__getitem__, reverse=True):
        if scores[span] >= threshold and taken.isdisjoint(covered := range(*span[:2])):
            taken.update(covered)
            kept.append(span)
    return sorted(kept)
