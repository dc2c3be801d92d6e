"""A text of several lines or sentences is read by passage, and the passages that bear on the task decide."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from batchicl.prediction.boilerplate import in_headings, layout_features, word_odds
from batchicl.prediction.predictions import Scores
from batchicl.prediction.splitting import Split, Splitter
from batchicl.task.sentences import sentences
from batchicl.task.template import Fields
from batchicl.utils.feature_cache import FeatureCache
from batchicl.utils.ngrams import words_of

# Bounds the features that are held at a time.
MAX_PASSAGES = 512
# A passage is kept from this probability on, since losing a part of the message does more harm than keeping a footer.
KEPT = 0.3
# Nats for a passage that must be kept, and against one that is quoted.
CERTAIN, QUOTED = 20.0, 9.0
# Nats against a heading, and for the section that one introduces. Chosen on tuning tasks.
HEADING, INTRODUCED = 4.0, 1.0
# Of many examples, this many show what is usual.
REFERENCE_EXAMPLES = 500

Scorer = Callable[[Sequence[Fields]], Scores]


class Selection(NamedTuple):
    """What decides for each of some texts: one stretch of it, its sections, or if it is long, each of its passages."""

    parts: list[Fields]
    counts: list[int]
    log_weights: np.ndarray  # [parts]

    def combined(self, scores: Scores, multilabel: bool) -> Scores:
        """For each text, from the scores of its parts."""
        if len(self.counts) == len(self.parts):
            return scores
        pairs = zip(self._by_text(scores.logits), self._by_text(self._merits(scores.logits)), strict=True)
        # Each of several labels may stand in another passage.
        logits = [part.max(0) if multilabel else (part * softmax(merits, 0)).sum(0) for part, merits in pairs]
        details = (
            None if values is None else np.stack([part.max(0) for part in self._by_text(values)])
            for values in scores[1:]
        )
        return Scores(np.stack(logits), *details)

    def best(self, score: Scorer) -> list[Fields]:
        if len(self.counts) == len(self.parts):
            return self.parts
        merits = self._merits(score(self.parts).logits)
        rows = np.arange(len(self.parts))
        return [self.parts[part[merits[part].argmax()]] for part in self._by_text(rows)]

    def _merits(self, logits: np.ndarray) -> np.ndarray:
        """Filler fits no class, so its best logit is low."""
        return (logits.max(-1, keepdims=True).T + self.log_weights).T

    def _by_text(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.cumsum(self.counts[:-1], dtype=int))


class PassageSelector:
    """Tells the message from boilerplate by its words. A model that sees more overrides the first three methods."""

    def __init__(self, examples: Sequence[Fields], splitter: Splitter | None = None) -> None:
        self.splitter = splitter or Splitter.like(examples)
        self._examples = ["\n".join(text) for text in examples[:REFERENCE_EXAMPLES]]

    def doubted(self, splits: Sequence[Split], cache: FeatureCache) -> list[bool]:
        """Whether each text may hold more than a message. Only then are its passages read."""
        return [True] * len(splits)

    def potentials(self, splits: Sequence[Split], cache: FeatureCache) -> list[np.ndarray]:
        """For each text [passages that are read alone, 3], as `log_within` takes them."""
        odds = (word_odds(split) - QUOTED * layout_features(split)[:, 0] for split in splits)
        return [np.pad(within[:, None], [(0, 0), (0, 2)]) for within in odds]

    def typicality(self, passages: Sequence[Fields], cache: FeatureCache) -> np.ndarray:
        """[passages] In nats, for sections and those of long texts: high for one that resembles the examples."""
        return np.zeros(len(passages))

    def split(self, texts: Sequence[Fields]) -> Iterator[list[Split]]:
        """Split the texts into passages, and yield them in consecutive groups whose features fit in memory."""
        group: list[Split] = []
        passages = 0
        for split in map(self.splitter.split, texts):
            if group and passages + len(split.read_alone) > MAX_PASSAGES:
                yield group
                group = []
                passages = 0
            group.append(split)
            passages += len(split.read_alone)
        if group:
            yield group

    def best(self, texts: Sequence[Fields], score: Scorer, cache: FeatureCache) -> list[Fields]:
        """Return the part of each text that counts most for its answer."""
        return [part for splits in self.split(texts) for part in self.select(splits, cache).best(score)]

    @cached_property
    def word_counts(self) -> Counter[str]:
        """How many examples have each word."""
        return Counter(word for text in self._examples for word in set(words_of(text)))

    @cached_property
    def _sentences(self) -> frozenset[str]:
        return frozenset(text[start:end] for text in self._examples for start, end in sentences(text))

    def select(self, splits: list[Split], cache: FeatureCache) -> Selection:
        """Choose the parts that decide each text's answer. Whatever the model reads for that goes into the `cache`."""
        parts: list[list[Fields]] = [[split.text] for split in splits]
        log_weights = [np.zeros(1)] * len(splits)
        for row, potentials in self._potentials_in_doubt(splits, cache).items():
            split = splits[row]
            within = log_within(potentials)
            # The stretch is read as one text, which keeps any negation or contrast within it.
            stretch = _likely_stretch(within)
            parts[row] = [split.text if len(stretch) == len(split) else split[stretch]]
            if self.splitter.is_long(parts[row][0]):
                parts[row] = [split[at] for at in range(len(split))]
                log_weights[row] = within + self.typicality(parts[row], cache)
            elif sections := self._sections(split, potentials):
                parts[row] = [split[section] for section in sections]
                log_weights[row] = np.array([*sections.values()]) + self.typicality(parts[row], cache)
        return Selection([part for text in parts for part in text], list(map(len, parts)), np.concatenate(log_weights))

    def _sections(self, split: Split, potentials: np.ndarray) -> dict[range, float]:
        """Where a text has headings, the message may stand on either side. So each side counts, by its log-weight."""
        is_heading = in_headings(split) & [split[at][split.field] not in self._sentences for at in range(len(split))]
        if not is_heading.any():
            return {}
        is_quoted = np.zeros(len(split), bool)
        sections = {}
        is_quoted[split.read_alone] = layout_features(split)[:, 0]
        is_quoted[:-1] |= is_heading[:-1] & is_quoted[1:]  # the line that says who wrote it
        for rows in np.split(np.arange(len(split)), np.flatnonzero(np.diff(is_heading)) + 1):
            if not is_quoted[rows].all():
                stretch = _likely_stretch(log_within(potentials[rows]))
                lead = -HEADING if is_heading[rows[0]] else INTRODUCED * bool(rows[0])
                sections[range(rows[stretch[0]], rows[stretch[-1]] + 1)] = lead + potentials[rows, 0].max()
        return sections

    def _potentials_in_doubt(self, splits: list[Split], cache: FeatureCache) -> dict[int, np.ndarray]:
        """For the texts that are in doubt."""
        if all(len(split) == 1 for split in splits):
            return {}
        rows = [row for row, doubted in enumerate(self.doubted(splits, cache)) if doubted and len(splits[row]) > 1]
        found = {}
        for row, of_read in zip(
            rows, self.potentials([splits[row] for row in rows], cache) if rows else (), strict=True
        ):
            potentials = np.zeros((len(splits[row]), 3))
            potentials[splits[row].read_alone] = of_read
            potentials[self._is_certain(splits[row]), 0] = CERTAIN
            found[row] = potentials
        return found

    def _is_certain(self, split: Split) -> np.ndarray:
        """[passages] Those that must be kept: the examples' own sentences, any that was not read alone, and ordinary
        ones that are all in the examples' words. In a long text, where one sentence may be all that matters, so must
        any ordinary one."""
        certain = np.ones(len(split), bool)
        is_ordinary = (word_odds(split) > 0) & (layout_features(split)[:, 0] == 0)
        for at, ordinary in zip(split.read_alone, is_ordinary, strict=True):
            words = words_of(text := split[at][split.field])
            is_familiar = bool(words) and all(map(self.word_counts.get, words))
            certain[at] = text in self._sentences or (ordinary and (split.is_long or is_familiar))
        return certain


def _likely_stretch(within: np.ndarray) -> range:
    kept = np.flatnonzero(within >= min(math.log(KEPT), within.max()))
    return range(kept[0], kept[-1] + 1)


def log_within(potentials: np.ndarray) -> np.ndarray:
    """[passages] The log-probability that each is within the message.

    `potentials` [passages, 3] are the nats for a passage's being within the message, its first, and its last. The
    message is one stretch of consecutive passages, and this sums over all of those, as a conditional random field does.
    """
    within, first, last = potentials.T
    totals = within.cumsum()
    starts = np.logaddexp.accumulate(first - totals + within)
    ends = last + totals
    return starts + np.logaddexp.accumulate(ends[::-1])[::-1] - logsumexp(starts + ends)
