"""The rows of a file in which new topics are looked for, with when they came and what checks said of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from batchicl.task.copies import find_templates, pattern_of
from batchicl.task.template import Fields

# Periods count from 1. The texts that the model was fitted on come before them all.
FITTED_ON = 0
FIRST_PERIOD = 1
UNDATED = -1
# Fewer near copies are mere paraphrases, and too few to pass for a topic.
TEMPLATE_TEXTS = 5


class SampledRow(NamedTuple):
    """One row of the sample in which topics are looked for."""

    number: int
    """Its index in the file, or -1 for a text that the model was fitted on."""
    text: Fields
    period: int = FIRST_PERIOD
    has_class: bool | None = None
    """Whether a check gave it one of the model's classes. None if it was not checked."""


@dataclass(frozen=True)
class TopicSample:
    """Sampled rows by their distinct texts. Those that differ only in case, markup or numbers are one text."""

    texts: list[Fields]
    rows: np.ndarray
    """The index in the file of each text's latest row [texts]."""
    copies: np.ndarray
    """Each text's number of rows in each period [texts, periods]. The last column is for undated rows."""
    checks_with_class: np.ndarray  # [texts]
    checks_without_class: np.ndarray  # [texts]

    @classmethod
    def of(cls, rows: Iterable[SampledRow]) -> "TopicSample":
        """Gather rows by their distinct texts. The result does not depend on the order of the rows."""
        rows = sorted(rows, key=lambda row: (row.period, row.text))
        patterns = [pattern_of(row.text) for row in rows]
        latest = dict(sorted(dict(zip(patterns, rows, strict=True)).items()))
        place_of = {pattern: place for place, pattern in enumerate(latest)}
        places = np.array([place_of[pattern] for pattern in patterns], int)
        periods = np.array([row.period for row in rows], int)
        copies = np.zeros((len(latest), periods.max(initial=FIRST_PERIOD) + 2))
        np.add.at(copies, (places, periods), 1)
        with_class, without_class = (
            np.bincount(places, [row.has_class is verdict for row in rows], len(latest)) for verdict in (True, False)
        )
        numbers = np.array([row.number for row in latest.values()], int)
        return cls([row.text for row in latest.values()], numbers, copies, with_class, without_class)

    def take(self, places: Sequence[int]) -> "TopicSample":
        """Return the sample of only the texts at these places."""
        places = list(places)
        arrays = self.rows, self.copies, self.checks_with_class, self.checks_without_class
        return TopicSample([self.texts[place] for place in places], *(array[places] for array in arrays))

    def without_near_copies(self) -> tuple["TopicSample", list[int], np.ndarray]:
        """Let one text stand for each set of near copies, as a template with different names makes them.

        They would pass for a tight topic of many texts, though they say no more than one does. Return the smaller
        sample, the places of its texts in this one, and [texts] the place in it that stands for each text of this one.
        """
        groups = find_templates(self.texts, TEMPLATE_TEXTS)
        groups += [[place] for place in sorted(set(range(len(self.texts))).difference(*groups))]
        kept = [max(group, key=lambda place: (self.rows[place] >= 0, self.copies[place].sum())) for group in groups]
        stand_ins = np.zeros(len(self.texts), int)
        for number, group in enumerate(groups):
            stand_ins[group] = number
        counts = self.copies, self.checks_with_class, self.checks_without_class
        sums = (np.array([array[group].sum(0) for group in groups]) for array in counts)
        return TopicSample([self.texts[place] for place in kept], self.rows[kept], *sums), kept, stand_ins


def choose_rows(keys: np.ndarray, periods: np.ndarray, size: int) -> np.ndarray:
    """Choose the indices of up to `size` rows, from their `text_number` and their periods, whatever their order.

    Each period gets as many as the others, if it has them. Rows are taken at even steps from the sorted keys, so a
    text that fills a tenth of its period also fills a tenth of that period's sample.
    """
    ranked = [np.flatnonzero(periods == period) for period in np.unique(periods)]
    chosen: list[np.ndarray] = []
    for at, rows in enumerate(sorted(ranked, key=len)):
        quota = min(len(rows), (size - sum(map(len, chosen))) // (len(ranked) - at))
        steps = np.linspace(0, len(rows), quota, endpoint=False).astype(int)
        chosen.append(rows[np.argsort(keys[rows], kind="stable")[steps]])
    return np.sort(np.concatenate([np.zeros(0, int), *chosen]))
