"""The evidence that a branch of like texts is a topic that no class fits, in nats. Above 0, it is reported.

A branch can show that in two ways. It may stand apart from the file and from the examples, as texts on another subject
do. Or the model may merely know it less well than the other texts, while something else singles it out: earlier periods
lack it, or it has many copies. Checks add to both, or count against them.

All constants were chosen on tuning tasks, by `benchmarks/topics.py`, so that about 3 files in 100 raise a false alarm.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchicl.app.summaries.topics.branches import Branches
from batchicl.app.summaries.topics.topic_sample import FIRST_PERIOD, TopicSample

# A topic needs this many distinct texts, or if it is a flood of copies, this many rows.
FEWEST_TEXTS = 8
# Beyond these, a branch's share and its separation add no evidence. A narrow class can be as separate as any topic.
AMPLE_SHARE = 0.1
AMPLE_SEPARATION = 2.5
# With no encoder, a branch of at least this share may also stand apart by its scope alone. Only that finds topics among
# a student's loose points.
SMALL_SHARE = 0.03
# Its mean scope must then be this far under the median, and each further unit gives so many nats.
SCOPE_GAP = 0.58
PER_SCOPE = 10.0
# A branch whose answers are this sure on average never stands apart in that way.
SURE = 0.9
# These are the coefficients of a logistic regression on `Readings.signals`. Its intercept comes last, and is lowered by
# about as much as a task's usual rows score higher when that task is left out of the regression.
APART_WITH_ENCODER = (5.5, -5.6, -13.1, 3.6, 7.3, -24.4, 16.8)
APART_WITHOUT_ENCODER = (6.0, -10.0, -13.7, 3.5, 7.9, 0.0, 10.5)
# What the earlier periods have at least this often, against the later ones, must stand apart by so many nats more.
LASTING_RATIO = 0.5
AGAINST_LASTING = 3.0
# The second way starts from these log-odds, and gains so much for each unit of unfamiliarity, up to a limit.
START = -4.3
PER_UNFAMILIARITY = 8.0
MOST_UNFAMILIARITY = 0.43
# With a cap, growth alone cannot make a topic of texts that the model knows better than the rest.
MOST_FOR_GROWTH = 4.6
# With no encoder, unfamiliarity rests on two measures and is noisier, so growth must show this much more.
GROWTH_WITHOUT_ENCODER = 0.8
# Growth is tested from at most this many evenly spaced periods.
MOST_CUTS = 12
# A flood is a few texts that are copied this often, and that fill this share of some period.
FLOOD_COPIES = 3
FLOOD_SHARE = 0.04
# A flood adds this many nats.
FOR_FLOOD = 0.95
# A check finds no class this often in a new topic, and at least this often elsewhere.
NO_CLASS_IN_TOPIC = 0.75
NO_CLASS_ELSEWHERE = 0.1
# Growth is named as a reason above this many nats, and unfamiliarity above these log-odds. Neither affects the alarm.
NOTABLE_GROWTH = MOST_FOR_GROWTH / 3
NOTABLE_UNFAMILIARITY = START + PER_UNFAMILIARITY / 10


class Readings(NamedTuple):
    """What the model makes of each text in a sample."""

    probabilities: np.ndarray  # [texts, classes]
    scope: np.ndarray  # [texts]
    content: np.ndarray
    """Points [texts, width] that stand for the text itself, more than for its answer."""
    nearest_example: np.ndarray | None
    """Each text's highest cosine with an example [texts], by the sentence encoder."""

    def signals(self, branches: Branches) -> np.ndarray:
        """Return six measures of each branch [branches, 6].

        They are its size, its scope against the other texts', its confidence, its closure, its separation, and how near
        its texts are to the examples.
        """
        nearest = np.zeros(len(self.scope)) if self.nearest_example is None else self.nearest_example
        signals = [
            np.log(np.minimum(branches.sizes / len(self.scope), AMPLE_SHARE)),
            branches.lead(self.scope),
            branches.mean(self.probabilities.max(1)),
            branches.closure(),
            np.log(np.minimum(branches.separation(self.content), AMPLE_SEPARATION)),
            branches.mean(nearest),
        ]
        return np.column_stack(signals)

    def apartness(self, branches: Branches) -> np.ndarray:
        """Return the log-odds [branches] that a branch's texts are on another subject."""
        signals = np.column_stack([self.signals(branches), np.ones(len(branches.sizes))])
        if self.nearest_example is not None:
            return signals @ APART_WITH_ENCODER
        return np.maximum(signals @ APART_WITHOUT_ENCODER, self._lack_of_scope(branches))

    def _lack_of_scope(self, branches: Branches) -> np.ndarray:
        """Return those log-odds by the scope alone. If the whole file is unlike the examples, no part stands out."""
        gap = np.median(self.scope) - branches.mean(self.scope)
        is_large = branches.sizes >= SMALL_SHARE * len(self.scope)
        is_unsure = branches.mean(self.probabilities.max(1)) < SURE
        return np.where(is_large & is_unsure, PER_SCOPE * (gap - SCOPE_GAP), -np.inf)

    def unfamiliarity(self, branches: Branches) -> np.ndarray:
        """Return how far a branch's texts rank below the others [branches], from -0.5 to 0.5.

        The ranks are averaged over all that the model tells of a text.
        """
        measures = [self.scope, self.probabilities.max(1), self.nearest_example]
        return -np.mean([branches.lead(measure) for measure in measures if measure is not None], 0)


@dataclass(frozen=True)
class Evidence:
    """The parts of the evidence that a branch is a new topic. Each field is [branches]."""

    apart: np.ndarray
    unfamiliar: np.ndarray
    """The second way's log-odds, before anything singles the branch out."""
    growth: np.ndarray
    since: np.ndarray
    """The period from which it has grown."""
    flood: np.ndarray
    checks: np.ndarray

    @classmethod
    def weigh(cls, branches: Branches, sample: TopicSample, readings: Readings) -> "Evidence":
        """Measure every part of the evidence for each branch."""
        has_enough = branches.sizes >= FEWEST_TEXTS
        apart = np.where(has_enough, readings.apartness(branches), -np.inf)
        apart -= AGAINST_LASTING * _is_lasting(branches, sample)
        unfamiliar = START + PER_UNFAMILIARITY * np.minimum(readings.unfamiliarity(branches), MOST_UNFAMILIARITY)
        growth, since = _weigh_growth(branches, sample, readings.probabilities)
        if readings.nearest_example is None:
            growth = (growth - GROWTH_WITHOUT_ENCODER).clip(0)
        flood = FOR_FLOOD * (_is_flood(branches, sample) & ~has_enough)
        return cls(apart, unfamiliar, growth * has_enough, since, flood, _weigh_checks(branches, sample))

    @property
    def total(self) -> np.ndarray:
        """The evidence of the stronger way, with that of the checks. Above 0, a branch is a topic."""
        singled_out = self.unfamiliar + np.minimum(self.growth, MOST_FOR_GROWTH) + self.flood
        return np.maximum(self.apart, singled_out) + self.checks

    @property
    def strength(self) -> np.ndarray:
        """The `total` with no cap on growth, so that a whole topic ranks above its core."""
        return np.maximum(self.apart, self.unfamiliar + self.growth + self.flood) + self.checks

    def first_period(self, branch: int) -> int | None:
        """Give the period from which a branch's rows are of the topic, if only its growth shows that there is one."""
        without_growth = max(self.apart[branch], self.unfamiliar[branch] + self.flood[branch]) + self.checks[branch]
        return int(self.since[branch]) if without_growth <= 0 < self.growth[branch] else None

    def reasons(self, branch: int) -> list[str]:
        """Return short sentences on why a branch is thought new."""
        found = {
            "It lies far from the examples and from the other rows.": self.apart[branch] > 0,
            "The earlier rows have few like it.": self.growth[branch] > NOTABLE_GROWTH,
            "The model is less sure of it than of the other rows.": self.unfamiliar[branch] > NOTABLE_UNFAMILIARITY,
            "A few texts are repeated many times.": self.flood[branch] > 0,
            "Checks found no class for rows of it.": self.checks[branch] > 0,
        }
        return [reason for reason, holds in found.items() if holds]


def _weigh_growth(branches: Branches, sample: TopicSample, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compare the rows before some period with the rest. Give each branch's best evidence, and that period."""
    dated = sample.copies[:, :-1]
    cuts = np.flatnonzero(dated.any(0))[1:]
    if not len(cuts):
        return np.zeros(len(branches.sizes)), np.full(len(branches.sizes), FIRST_PERIOD)
    cuts = cuts[np.linspace(0, len(cuts) - 1, min(len(cuts), MOST_CUTS)).round().astype(int)]
    ratios = np.array([branches.growth(dated[:, :cut].sum(1), dated[:, cut:].sum(1), probabilities) for cut in cuts])
    # Neighbouring cuts share most of their rows, so they count as fewer tries than their number.
    return (ratios.max(0) - np.log(len(cuts)) / 2).clip(0), cuts[ratios.argmax(0)]


def _is_lasting(branches: Branches, sample: TopicSample) -> np.ndarray:
    """Mark the branches that were there all along. They are more often a narrow part of a class than a topic."""
    dated = sample.copies[:, :-1]
    present = np.flatnonzero(dated.any(0))
    if len(present) < 2:
        return np.zeros(len(branches.sizes), bool)
    halves = np.split(dated, [present[len(present) // 2]], 1)
    earlier, later = (branches.sum(half.sum(1)) / half.sum() for half in halves)
    return earlier >= LASTING_RATIO * later


def _is_flood(branches: Branches, sample: TopicSample) -> np.ndarray:
    copies = sample.copies[:, FIRST_PERIOD:]
    rows = branches.sum(copies)  # [branches, periods]
    fills_a_period = ((rows >= FEWEST_TEXTS) & (rows >= FLOOD_SHARE * copies.sum(0))).any(1)
    return fills_a_period & (branches.sum(copies.sum(1) < FLOOD_COPIES) == 0)


def _weigh_checks(branches: Branches, sample: TopicSample) -> np.ndarray:
    without, with_class = (checks > 0 for checks in (sample.checks_without_class, sample.checks_with_class))
    own_without, own_with = branches.sum(without), branches.sum(with_class)
    elsewhere = (without.sum() - own_without) / (without.sum() + with_class.sum() - own_without - own_with).clip(1)
    elsewhere = elsewhere.clip(NO_CLASS_ELSEWHERE, NO_CLASS_IN_TOPIC)
    # Any stray row with no class lies in some branch, so the first such check counts for nothing.
    in_favour = (own_without - 1).clip(0) * np.log(NO_CLASS_IN_TOPIC / elsewhere)
    return in_favour + own_with * np.log((1 - NO_CLASS_IN_TOPIC) / (1 - elsewhere))
