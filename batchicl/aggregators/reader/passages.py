"""A text of several lines or sentences is read whole and by passage, and the passages that bear on the task decide."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from batchicl.aggregators.reader.features import Features, Featuriser
from batchicl.aggregators.reader.panel import ProbeEnsemble
from batchicl.aggregators.reader.relevance import BOILERPLATE, Relevance, log_within, network
from batchicl.aggregators.reader.views.base import at_cue, averaged
from batchicl.prediction.splitting import Split, Splitter
from batchicl.protocol import LM, Assessment, Query
from batchicl.task.template import Fields

# Bounds the features that are held at a time.
MAX_PASSAGES = 512
# The log-odds from which a whole text is in doubt, so that its passages are read too. Lower would slow clean texts.
DOUBT = 0.5
# A passage is kept from this probability on, since losing a part of the message does more harm than keeping a footer.
KEPT = 0.3
# Nats for a passage that must be kept.
CERTAIN = 20.0
# In a long text. Chosen on sentences of three tasks, each hidden among sentences from news articles.
NEAREST_WEIGHT, CUE_WEIGHT, MEAN_WEIGHT = 10.0, 3.0, 6.0

Run = Callable[[Sequence[Fields]], Features]


class Reading(NamedTuple):
    """What decides for each of some texts: one stretch of it, or if that is long, each of its passages."""

    features: Features
    counts: list[int]
    likeness: Tensor
    """[rows of the features] In nats."""

    def combined(self, rows: Assessment, multilabel: bool) -> Assessment:
        """For each text, from logits [rows, variants, classes]."""
        if len(self.counts) == len(self.features):
            return rows
        merits = rows.logits.amax(-1, keepdim=True) + self.likeness[:, None, None]  # filler fits no class
        parts = zip(rows.logits.split(self.counts), merits.split(self.counts), strict=True)
        # Each of several labels may stand in another passage.
        joined = [logits.amax(0) if multilabel else (logits * merit.softmax(0)).sum(0) for logits, merit in parts]
        scope, similarity = (torch.stack([part.amax(0) for part in each.split(self.counts)]) for each in rows[1:])
        return Assessment(torch.stack(joined), scope, similarity)


@dataclass(frozen=True)
class PassageReader:
    featuriser: Featuriser
    splitter: Splitter
    probes: ProbeEnsemble
    logits: Callable[[Features], Tensor]
    examples: Features
    _made: list[Relevance] = field(default_factory=list)

    def relevance(self, lm: LM) -> Relevance:
        """It costs passes, so it is made only once a text has several passages."""
        if not self._made:
            texts = self.examples.texts
            with torch.no_grad():
                phrases = self.featuriser.of_queries(lm, [Query((text,) * len(texts[0])) for text in BOILERPLATE])
                self._made.append(Relevance.fit(self.probes, self.logits, self.examples, phrases))
        return self._made[0]

    def read(self, lm: LM, texts: Sequence[Fields], saved: bool = True) -> Iterator[Reading]:
        """For consecutive groups of the texts. `saved` is as in `LM.recalled`."""
        group: list[Split] = []
        size = 0
        for split in map(self.splitter.split, texts):
            if group and size + len(split.read_alone) > MAX_PASSAGES:
                yield self._read(lm, group, saved)
                group, size = [], 0
            group.append(split)
            size += len(split.read_alone)
        yield self._read(lm, group, saved)

    def best(self, lm: LM, texts: Sequence[Fields], saved: bool = True) -> Features:
        """A row for each text: of the part that counts most."""
        parts = []
        for features, counts, likeness in self.read(lm, texts, saved):
            merits = (self.logits(features).amax(1) + likeness).cpu().split(counts)
            starts = accumulate(counts, initial=0)
            parts.append(features[[start + int(part.argmax()) for start, part in zip(starts, merits, strict=False)]])
        return Features.join(parts)

    def _read(self, lm: LM, splits: list[Split], saved: bool) -> Reading:
        if all(len(split) == 1 for split in splits):
            features = self.featuriser.of_queries(lm, [Query(split.text) for split in splits], saved=saved)
            return Reading(features, [1] * len(splits), features.states.new_zeros(len(splits)))
        run, relevance = _Runs(self.featuriser, lm, saved), self.relevance(lm)
        run.read([split.text for split in splits if not split.is_long])
        doubted = {row: splits[row] for row in _doubted(splits, relevance, run)}
        within = dict(zip(doubted, _log_within([*doubted.values()], relevance, run), strict=True))
        texts: list[list[Fields]] = []
        merits: list[float] = []
        for row, split in enumerate(splits):
            stretch = _stretch(within[row]) if row in within else range(len(split))
            text = split.text if len(stretch) == len(split) else split[stretch]
            if len(split) == 1 or not self.splitter.is_long(text):
                texts.append([text])
                merits.append(0.0)
            else:
                texts.append([split[at] for at in range(len(split))])
                merits += within[row].tolist()
        features = run([text for part in texts for text in part])
        likeness = _likeness(relevance, features) + features.states.new_tensor(merits)
        return Reading(features, list(map(len, texts)), likeness)


class _Runs:
    """The LM reads each distinct text once, so a footer that many texts share costs one pass."""

    def __init__(self, featuriser: Featuriser, lm: LM, saved: bool) -> None:
        self._featuriser, self._lm, self._saved = featuriser, lm, saved
        self._rows: dict[Fields, Sequence[Tensor]] = {}

    def read(self, texts: Sequence[Fields]) -> None:
        if new := [text for text in dict.fromkeys(texts) if text not in self._rows]:
            features = self._featuriser.of_queries(self._lm, list(map(Query, new)), saved=self._saved)
            self._rows.update(zip(new, zip(*features.tensors, strict=True), strict=True))

    def __call__(self, texts: Sequence[Fields]) -> Features:
        self.read(texts)
        return Features(texts, *map(torch.stack, zip(*(self._rows[text] for text in texts), strict=True)))


def _stretch(within: Tensor) -> range:
    """The passages that make the message. They are read together, which keeps any negation or contrast among them."""
    kept = (within >= min(math.log(KEPT), float(within.max()))).nonzero()[:, 0].tolist()
    return range(kept[0], kept[-1] + 1)


def _doubted(splits: list[Split], relevance: Relevance, run: Run) -> list[int]:
    rows = [row for row, split in enumerate(splits) if len(split) > 1]
    if not (wholes := [splits[row] for row in rows if not splits[row].is_long]):
        return rows
    features = run([split.text for split in wholes])
    with torch.no_grad():
        doubts = iter(network("whole", relevance.of_wholes(wholes, features))[:, 0].tolist())
    return [row for row in rows if splits[row].is_long or next(doubts) > DOUBT]


def _log_within(splits: list[Split], relevance: Relevance, run: Run) -> Iterator[Tensor]:
    if not splits:
        return
    features = run([split[at] for split in splits for at in split.read_alone])
    with torch.no_grad():
        found = [network("passage", inputs) for inputs in relevance.of_passages(splits, features)]
    for split, of_read in zip(splits, found, strict=True):
        scores = torch.zeros(len(split), 3)
        scores[split.read_alone] = of_read
        scores[relevance.is_certain(split), 0] = CERTAIN
        yield log_within(scores)


def _likeness(relevance: Relevance, passages: Features) -> Tensor:
    """[passages] In nats: high for one that resembles some example, and that is not far from them as a whole."""
    nearest = (relevance.probes.points(passages) @ relevance.examples.T).amax(1)
    distances = relevance.probes.standardised(passages).square().mean(-1).add(1e-6)
    cue, mean = (distances[:, states].mean(1).log() for states in (at_cue(5, 6, 7, 8), averaged(2, 3, 4, 5, 6)))
    return NEAREST_WEIGHT * nearest - CUE_WEIGHT * cue - MEAN_WEIGHT * mean
