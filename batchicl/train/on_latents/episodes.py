"""Episodes: a few examples and queries drawn from a bank, reduced to the views' scores."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchicl.aggregators.reader.aggregator import size_bias
from batchicl.aggregators.reader.features import Features
from batchicl.aggregators.reader.panel import Panel
from batchicl.aggregators.reader.views.base import View
from batchicl.train.on_latents.banks import Bank

MAX_SHOTS = 16
MAX_QUERIES = 48
# Shares of episodes with each complication that users' data has.
FEWER_CLASSES, UNEQUAL_CLASSES, WRONG_LABELS, MEANINGLESS_WORDING = 0.5, 0.2, 0.1, 0.12
# Share of episodes whose examples are first of all those that the LM was shown, as at inference.
SHOWN_FIRST = 0.4


class Episode(NamedTuple):
    example_scores: Tensor  # [examples, classes, views], in balanced order
    example_targets: Tensor
    query_scores: Tensor  # [queries, classes, views]
    query_targets: Tensor

    @property
    def size_bias(self) -> Tensor:
        return size_bias(self.example_targets, torch.ones_like(self.example_targets, dtype=torch.float32))


def sample_episode(views: Sequence[View], bank: Bank, seed: str, complications: bool = True) -> Episode:
    chance = random.Random(seed)

    def happens(share: float) -> bool:
        return complications and chance.random() < share

    classes = bank.targets[~bank.shown].unique().tolist()  # a rare class may have had no rows left for queries
    if happens(FEWER_CLASSES):
        classes = chance.sample(classes, _log_uniform(chance, 2, min(len(classes), 8)))
    most = _log_uniform(chance, 1 if complications else 2, MAX_SHOTS)
    unequal, shown_first, shown = happens(UNEQUAL_CLASSES), chance.random() < SHOWN_FIRST, bank.shown.tolist()
    examples, queries = [], []  # of (turn, row, class)
    for target, label in enumerate(classes):
        rows = (bank.targets == label).nonzero()[:, 0].tolist()
        chance.shuffle(rows)
        if shown_first:
            rows.sort(key=lambda row: not shown[row])
        rows.append(rows.pop(max(index for index, row in enumerate(rows) if not shown[row])))  # sure to be a query
        count = max(1, min(_log_uniform(chance, 1, most) if unequal else most, len(rows) - 2))
        examples += [(turn, row, target) for turn, row in enumerate(rows[:count])]
        # A shown row's label is in every example's context, so it cannot be a query.
        queries += [(turn, row, target) for turn, row in enumerate(row for row in rows[count:] if not shown[row])]
    _, example_rows, targets = torch.tensor(sorted(examples)).T
    _, query_rows, query_targets = torch.tensor(sorted(queries)[:MAX_QUERIES]).T

    if happens(WRONG_LABELS):
        for index in chance.sample(range(len(classes), len(targets)), (len(targets) - len(classes)) // 5):
            targets[index] = chance.randrange(len(classes))  # each class keeps its first example
    chosen = bank.features[torch.cat([example_rows, query_rows])]
    states, label_scores, wordings = (
        chosen.states.float(),
        chosen.label_scores[..., classes],
        bank.wordings[classes].float(),
    )
    if happens(MEANINGLESS_WORDING):  # as with labels 0, 1, 2
        noise = torch.Generator().manual_seed(chance.getrandbits(32))
        label_scores = 0.2 * torch.randn(len(states), 1, len(classes), generator=noise).expand(-1, 2, -1)
        wordings = wordings[..., torch.randperm(wordings.shape[-1], generator=noise)]
    features = Features(states, label_scores)
    labels = Features(wordings, label_scores.new_zeros(len(classes), 2, len(classes)))
    panel, scores = Panel.fit(views, features[: len(targets)], targets, torch.ones(len(targets)), labels)
    return Episode(scores, targets, panel.score(features[len(targets) :]), query_targets)


def _log_uniform(chance: random.Random, low: int, high: int) -> int:
    return int(math.exp(chance.uniform(math.log(low), math.log(high + 1))))
