"""From the probes' scores to the probability of each span, through a small network and a conditional random field.

The field ranges over all ways to lay spans on a text's words without overlap. A way's log-weight is the sum of its
words' potentials for the tags that it gives them.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad
from torch.nn.utils.rnn import pad_sequence

from batchicl.aggregators.tagger.probes import SCORES, TAGS, WordScores
from batchicl.aggregators.tagger.windows import SHAPES

Found = TypeVar("Found", bound=tuple[Any, ...])

# A tag is ruled out by this potential. It is finite, so that gradients stay numbers.
IMPOSSIBLE = -1e4
# A span that is less likely than this is not considered at all, which bounds the work. It is not tuned.
MIN_PROBABILITY = 0.05

# The remaining constants shape the network. They are rough choices, which saved weights depend on.
# The network sees this many words on each side of a word.
NEIGHBOURS = 2
# Before training, a probe's score of a half is even odds, and each further unit is this many nats.
NATS = 6.0
# The trained layers' outputs are multiplied by this, which brings them to the size of those nats.
OUTPUT_GAIN = 3
# The network is told the number of spans in the examples, clipped to this range.
EXAMPLE_SPANS_RANGE = (20, 600)
# That number is measured against this one.
USUAL_EXAMPLE_SPANS = 100

WORD_INPUTS = SCORES + SHAPES
WORDS_SEEN = 2 * NEIGHBOURS + 1


class BoundaryNetwork(nn.Module):
    """The network turns scores and shapes into potentials. It sees no latents, so it serves any LM and any classes."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(SCORES, TAGS)
        self.hidden = nn.Linear(WORDS_SEEN * WORD_INPUTS + 1, width)
        self.output = nn.Linear(width, TAGS)
        for weight in (*self.linear.parameters(), *self.output.parameters()):
            nn.init.zeros_(weight)  # so that the untrained network passes the probes' scores on

    def forward(self, reading: WordScores, example_spans: int) -> Tensor:
        """Return the potentials [words, 3]: the nats for each word's starting a span, ending one, and being in one."""
        return self.potentials(inputs_of(reading, example_spans).to(self.linear.weight.device))

    def potentials(self, inputs: Tensor) -> Tensor:
        """Return the potentials [words, 3] from the result of `inputs_of`."""
        own_start = NEIGHBOURS * WORD_INPUTS
        own_scores = inputs[:, own_start : own_start + SCORES]
        untrained = NATS * (own_scores[:, :TAGS] - 0.5)
        of_word = OUTPUT_GAIN * self.linear(own_scores)
        of_neighbourhood = OUTPUT_GAIN * self.output(gelu(self.hidden(inputs)))
        return untrained + of_word + of_neighbourhood


def inputs_of(reading: WordScores, example_spans: int) -> Tensor:
    """Return the network's inputs [words, inputs].

    They are the scores and shapes of the five words around each word, and last how many spans the probes learned from.
    """
    padded = pad(torch.cat([reading.scores, reading.shapes], 1), (0, 0, NEIGHBOURS, NEIGHBOURS))
    neighbourhoods = padded.unfold(0, WORDS_SEEN, 1).transpose(1, 2).flatten(1)
    log_size = np.log(np.clip(example_spans, *EXAMPLE_SPANS_RANGE) / USUAL_EXAMPLE_SPANS) / 2
    return torch.cat([neighbourhoods, padded.new_full((len(reading.scores), 1), log_size)], 1)


def log_partitions(potentials: Tensor) -> Tensor:
    """Run the forward algorithm on `potentials` [texts, words, 3].

    The result [texts, words + 1] has, for each prefix of a text, the log total weight of all ways to lay spans in it.
    """
    closed = potentials.new_zeros(len(potentials))  # the ways in which no span is left open after this word
    still_open = potentials.new_full((len(potentials),), IMPOSSIBLE)  # the ways in which this word is within a span
    totals = [closed]
    for word in potentials.unbind(1):
        start, end, inside = word.unbind(1)
        still_open = torch.logaddexp(still_open, closed + start) + inside
        closed = torch.logaddexp(closed, still_open + end)
        totals.append(closed)
    return torch.stack(totals, 1)


def log_likelihoods(potentials: Sequence[Tensor], tags: Sequence[Tensor]) -> Tensor:
    """Return the log-probability [texts] of the spans that the `tags` mark. Each text has [words, 3] of both."""
    padded = _pad_potentials(potentials)
    padded_tags = pad_sequence(list(tags), batch_first=True).to(padded)
    return (padded * padded_tags).sum((1, 2)) - log_partitions(padded)[:, -1]


def likely_spans(potentials: Sequence[Tensor]) -> list[dict[tuple[int, int], float]]:
    """Return each text's likely spans with their probabilities. A span is (first word, last word + 1)."""
    forwards = [text.detach().cpu().double() for text in potentials]
    backwards = [text.flip(0)[:, [1, 0, 2]] for text in forwards]  # read backwards, starts and ends change places
    of_prefixes = log_partitions(_pad_potentials(forwards)).numpy()
    of_suffixes = log_partitions(_pad_potentials(backwards)).numpy()
    return [
        _likely_spans_of(text.numpy(), prefixes, suffixes)
        for text, prefixes, suffixes in zip(forwards, of_prefixes, of_suffixes, strict=True)
    ]


def best_apart(scores: Mapping[Found, float], threshold: float) -> list[Found]:
    """Return the spans that reach the threshold, in order. Of spans that overlap, only the best is kept."""
    taken: set[int] = set()
    kept = []
    for span in sorted(scores, key=scores.__getitem__, reverse=True):
        covered = range(span[0], span[1])
        if scores[span] >= threshold and taken.isdisjoint(covered):
            taken.update(covered)
            kept.append(span)
    return sorted(kept)


def _likely_spans_of(
    potentials: np.ndarray, prefixes: np.ndarray, suffixes: np.ndarray
) -> dict[tuple[int, int], float]:
    """Return one text's likely spans, given the log partitions of its prefixes and its suffixes by their length."""
    start, end, inside = potentials.T
    count = len(potentials)
    inside_totals = np.append(0, inside.cumsum())
    # A span's log-probability is `opening` at its first word plus `closing` at its last.
    opening = prefixes[:count] + start - inside_totals[:-1] - prefixes[count]
    closing = suffixes[:count][::-1] + end + inside_totals[1:]
    best_closing_from = np.maximum.accumulate(closing[::-1])[::-1]  # this bound lets the search stop early
    floor = np.log(MIN_PROBABILITY)

    found = {}
    for first in np.flatnonzero(opening + best_closing_from > floor).tolist():
        last = first
        while last < count and opening[first] + best_closing_from[last] > floor:
            probability = np.exp(opening[first] + closing[last])
            if probability > MIN_PROBABILITY:
                found[first, last + 1] = min(float(probability), 1.0)
            last += 1
    return found


def _pad_potentials(potentials: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(potentials), batch_first=True, padding_value=IMPOSSIBLE)
