"""The choice of the passages that decide a text's answer, so that greetings, footers and quotes do not.

The message is taken to be one stretch of consecutive passages. Each passage has three potentials, in nats: for being
within the message, for being its first passage, and for being its last. `log_within` turns them into probabilities.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from batchicl.prediction.boilerplate import QUOTED_COLUMN, in_headings, layout_features, word_odds
from batchicl.prediction.predictions import Scores
from batchicl.prediction.splitting import Split, Splitter
from batchicl.task.sentences import sentences
from batchicl.task.template import Fields
from batchicl.utils.feature_cache import FeatureCache
from batchicl.utils.ngrams import words_of

# At most this many passages have their features in memory at a time. It is a rough choice, not tuned.
MAX_PASSAGES = 512
# A passage is kept from this probability on. It is a rough choice, under a half since losing a part of the message
# does more harm than keeping a footer.
MIN_KEPT_PROBABILITY = 0.3
# A passage that must be kept gets this potential, in nats. It only has to outweigh any other evidence.
CERTAIN_POTENTIAL = 20.0
# A quoted passage loses this many nats. It is a rough choice, but the reader's shipped networks have it in an input.
QUOTED = 9.0
# A section that is itself a heading loses this many nats. It was chosen on tuning tasks.
HEADING_PENALTY = 4.0
# A section that a heading introduces gains this many nats. It was chosen on tuning tasks.
INTRODUCED_BONUS = 1.0
# At most this many examples show what a usual text is like, which bounds the cost. It is a rough choice, not tuned.
REFERENCE_EXAMPLES = 500

Scorer = Callable[[Sequence[Fields]], Scores]


class Selection(NamedTuple):
    """A selection holds the parts that decide the answers of some texts.

    A text usually has one part, its message. A text with headings has its sections, and a long text all its passages.
    """

    parts: list[Fields]
    """The parts of all the texts stand one after another."""
    counts: list[int]
    """Each text has this many parts."""
    log_weights: np.ndarray
    """Each part has this log-weight among those of its text, before it is scored."""

    def combined(self, scores: Scores, multilabel: bool) -> Scores:
        """Return each text's scores, given the scores of all the parts."""
        if len(self.counts) == len(self.parts):
            return scores
        logits_by_text = self._by_text(scores.logits)
        if multilabel:  # each of several labels may stand in another passage
            logits = [of_parts.max(0) for of_parts in logits_by_text]
        else:
            merits_by_text = self._by_text(self._merits(scores.logits))
            logits = [
                (of_parts * softmax(merits, 0)).sum(0)
                for of_parts, merits in zip(logits_by_text, merits_by_text, strict=True)
            ]
        return Scores(
            logits=np.stack(logits),
            scope=self._max_by_text(scores.scope),
            similarity=self._max_by_text(scores.similarity),
            points=self._max_by_text(scores.points),
        )

    def best(self, score: Scorer) -> list[Fields]:
        """Return the part of each text that counts most. The parts are scored only if some text has several."""
        if len(self.counts) == len(self.parts):
            return self.parts
        merits = self._merits(score(self.parts).logits)
        rows_by_text = self._by_text(np.arange(len(self.parts)))
        return [self.parts[rows[merits[rows].argmax()]] for rows in rows_by_text]

    def _merits(self, logits: np.ndarray) -> np.ndarray:
        """Return each part's log-weight plus its best logit, which is low for filler since that fits no class."""
        best_logits = logits.max(-1, keepdims=True)
        return (best_logits.T + self.log_weights).T  # the parts are the first axis, however many follow

    def _by_text(self, values: np.ndarray) -> list[np.ndarray]:
        """Split an array with a row for each part into an array for each text."""
        return np.split(values, np.cumsum(self.counts[:-1], dtype=int))

    def _max_by_text(self, values: np.ndarray | None) -> np.ndarray | None:
        if values is None:
            return None
        return np.stack([of_parts.max(0) for of_parts in self._by_text(values)])


class PassageSelector:
    """A passage selector tells the message from boilerplate. This one goes by the words and the layout alone.

    A model that sees more overrides `doubted`, `potentials` and `typicality`.
    """

    def __init__(self, examples: Sequence[Fields], splitter: Splitter | None = None) -> None:
        self.splitter = splitter or Splitter.like(examples)
        self._examples = ["\n".join(text) for text in examples[:REFERENCE_EXAMPLES]]

    def doubted(self, splits: Sequence[Split], cache: FeatureCache) -> list[bool]:
        """Return whether each text may hold more than a message. Only then are its passages read."""
        return [True] * len(splits)

    def potentials(self, splits: Sequence[Split], cache: FeatureCache) -> list[np.ndarray]:
        """Return each text's potentials [passages that are read alone, 3], in the form that `log_within` takes."""
        potentials = []
        for split in splits:
            within = word_odds(split) - QUOTED * layout_features(split)[:, QUOTED_COLUMN]
            # The words say nothing of which passage is the first or the last, so those two columns are 0.
            potentials.append(np.pad(within[:, None], [(0, 0), (0, 2)]))
        return potentials

    def typicality(self, passages: Sequence[Fields], cache: FeatureCache) -> np.ndarray:
        """Return how much each section, or each passage of a long text, resembles the examples, in nats."""
        return np.zeros(len(passages))

    def split(self, texts: Sequence[Fields]) -> Iterator[list[Split]]:
        """Split the texts into passages, and yield them in consecutive groups whose features fit in memory."""
        group: list[Split] = []
        passages_in_group = 0
        for split in map(self.splitter.split, texts):
            passages = len(split.read_alone)
            if group and passages_in_group + passages > MAX_PASSAGES:
                yield group
                group = []
                passages_in_group = 0
            group.append(split)
            passages_in_group += passages
        if group:
            yield group

    def select(self, splits: list[Split], cache: FeatureCache) -> Selection:
        """Choose the parts that decide each text's answer. Whatever the model reads for that goes into the `cache`."""
        parts_by_text: list[list[Fields]] = [[split.text] for split in splits]
        log_weights = [np.zeros(1)] * len(splits)
        for row, potentials in self._potentials_in_doubt(splits, cache).items():
            parts_by_text[row], log_weights[row] = self._select_parts(splits[row], potentials, cache)
        parts = [part for of_text in parts_by_text for part in of_text]
        return Selection(parts, list(map(len, parts_by_text)), np.concatenate(log_weights))

    def best(self, texts: Sequence[Fields], score: Scorer, cache: FeatureCache) -> list[Fields]:
        """Return the part of each text that counts most for its answer."""
        return [part for splits in self.split(texts) for part in self.select(splits, cache).best(score)]

    @cached_property
    def word_counts(self) -> Counter[str]:
        """This counter tells how many examples have each word."""
        return Counter(word for text in self._examples for word in set(words_of(text)))

    @cached_property
    def _sentences(self) -> frozenset[str]:
        return frozenset(text[start:end] for text in self._examples for start, end in sentences(text))

    def _potentials_in_doubt(self, splits: list[Split], cache: FeatureCache) -> dict[int, np.ndarray]:
        """Return the potentials [passages, 3] of each text that may hold more than a message, by the text's row."""
        if all(len(split) == 1 for split in splits):
            return {}
        rows = [row for row, doubted in enumerate(self.doubted(splits, cache)) if doubted and len(splits[row]) > 1]
        if not rows:
            return {}
        by_row = {}
        for row, of_read_passages in zip(rows, self.potentials([splits[row] for row in rows], cache), strict=True):
            split = splits[row]
            potentials = np.zeros((len(split), 3))
            potentials[split.read_alone] = of_read_passages
            potentials[self._must_be_kept(split), 0] = CERTAIN_POTENTIAL
            by_row[row] = potentials
        return by_row

    def _must_be_kept(self, split: Split) -> np.ndarray:
        """Return whether each passage belongs to the message whatever the model makes of it.

        That holds for a sentence of the examples, and for a passage that was not read alone. It also holds for an
        ordinary passage, neither boilerplate nor quoted, whose words are all in the examples. In a long text, where
        one sentence may be all that matters, it holds for every ordinary passage.
        """
        is_kept = np.ones(len(split), bool)
        are_ordinary = (word_odds(split) > 0) & (layout_features(split)[:, QUOTED_COLUMN] == 0)
        for at, is_ordinary in zip(split.read_alone, are_ordinary, strict=True):
            passage = split[at][split.field]
            words = words_of(passage)
            is_familiar = bool(words) and all(map(self.word_counts.get, words))
            is_kept[at] = passage in self._sentences or (is_ordinary and (split.is_long or is_familiar))
        return is_kept

    def _select_parts(
        self, split: Split, potentials: np.ndarray, cache: FeatureCache
    ) -> tuple[list[Fields], np.ndarray]:
        """Return the parts that decide one text's answer, and their log-weights."""
        within = log_within(potentials)
        stretch = _likely_stretch(within)
        message = split.text if len(stretch) == len(split) else split[stretch]
        if self.splitter.is_long(message):
            passages = [split[at] for at in range(len(split))]
            return passages, within + self.typicality(passages, cache)

        log_weight_of = self._sections(split, potentials)
        if log_weight_of:
            sections = [split[section] for section in log_weight_of]
            return sections, np.array([*log_weight_of.values()]) + self.typicality(sections, cache)

        # The stretch is read as one text, which keeps any negation or contrast within it.
        return [message], np.zeros(1)

    def _sections(self, split: Split, potentials: np.ndarray) -> dict[range, float]:
        """Return the likely stretch of each section that is not quoted, with its log-weight.

        The message may stand on either side of a heading, or in it, so each is a section. A text without headings has
        no sections.
        """
        is_new = [split[at][split.field] not in self._sentences for at in range(len(split))]
        is_heading = in_headings(split) & is_new
        if not is_heading.any():
            return {}
        is_quoted = np.zeros(len(split), bool)
        is_quoted[split.read_alone] = layout_features(split)[:, QUOTED_COLUMN]
        is_quoted[:-1] |= is_heading[:-1] & is_quoted[1:]  # a heading above a quote says who wrote it

        sections = {}
        boundaries = np.flatnonzero(np.diff(is_heading)) + 1
        for rows in np.split(np.arange(len(split)), boundaries):
            if is_quoted[rows].all():
                continue
            if is_heading[rows[0]]:
                lead = -HEADING_PENALTY
            elif rows[0] > 0:
                lead = INTRODUCED_BONUS
            else:
                lead = 0.0
            stretch = _likely_stretch(log_within(potentials[rows]))
            sections[range(rows[stretch[0]], rows[stretch[-1]] + 1)] = lead + potentials[rows, 0].max()
        return sections


def _likely_stretch(within: np.ndarray) -> range:
    """Return the range from the first likely passage to the last. The likeliest passage is always in it."""
    kept = np.flatnonzero(within >= min(math.log(MIN_KEPT_PROBABILITY), within.max()))
    return range(kept[0], kept[-1] + 1)


def log_within(potentials: np.ndarray) -> np.ndarray:
    """Return the log-probability that each passage is within the message.

    `potentials` [passages, 3] are the nats for a passage's being within the message, its first, and its last. The
    message is one stretch of consecutive passages, and this sums over all stretches, like a conditional random field.
    """
    within, first, last = potentials.T
    totals = within.cumsum()
    starts = np.logaddexp.accumulate(first - totals + within)
    ends = last + totals
    return starts + np.logaddexp.accumulate(ends[::-1])[::-1] - logsumexp(starts + ends)
