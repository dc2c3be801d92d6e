"""Episodes: a few examples and queries drawn from a bank, reduced to the views' scores."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from batchicl.aggregators.reader.combiner import size_bias
from batchicl.aggregators.reader.features import Features, LabelledFeatures
from batchicl.aggregators.reader.head import ProbeEnsemble
from batchicl.aggregators.reader.views import View
from batchicl.train.on_latents import synthetic
from batchicl.train.on_latents.banks import FeatureSet

MAX_SHOTS = 16
MAX_QUERIES = 48
# Shares of episodes with each complication that users' data has.
FEWER_CLASSES, UNEQUAL_CLASSES, WRONG_LABELS, MEANINGLESS_WORDING = 0.5, 0.2, 0.1, 0.1
MERGED_CLASSES, PLANTED_CODE, BLURRED = 0.1, 0.05, 0.2
MISLEADING_WORDING, NO_ENCODER = 0.12, 0.5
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


def sample_episode(views: Sequence[View], bank: FeatureSet, seed: str, complications: bool = True) -> Episode:
    chance = random.Random(seed)

    def happens(share: float) -> bool:
        return complications and chance.random() < share

    classes = bank.targets[~bank.shown].unique().tolist()  # a rare class may have had no rows left for queries
    if happens(FEWER_CLASSES):
        classes = chance.sample(classes, _log_uniform(chance, 2, min(len(classes), 8)))
    most = _log_uniform(chance, 1 if complications else 2, MAX_SHOTS)
    unequal = happens(UNEQUAL_CLASSES)
    shown_first = chance.random() < SHOWN_FIRST
    shown = bank.shown.tolist()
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
    features, wordings = (
        _keep_classes(part, classes)
        for part in (bank.features[torch.cat([example_rows, query_rows])], bank.wordings[classes])
    )
    noise = torch.Generator().manual_seed(chance.getrandbits(32))
    if chance.random() < NO_ENCODER:
        features, wordings = map(synthetic.without_encoder, (features, wordings))
    if code := happens(PLANTED_CODE):
        features = synthetic.plant_codes(features, torch.cat([targets, query_targets]), chance)
    if code or happens(BLURRED):
        features = synthetic.blur(features, chance, noise, whole_lm=code)
    if merged := len(classes) > 3 and happens(MERGED_CLASSES):
        count = chance.randint(2, min(4, len(classes) // 2))
        targets = targets % count
        query_targets = query_targets % count
        wordings = _keep_classes(wordings[:count], list(range(count)))
    if merged or happens(MEANINGLESS_WORDING):
        features, wordings = synthetic.meaningless(features, wordings, noise)
    elif len(classes) > 2 and happens(MISLEADING_WORDING):
        features, wordings = synthetic.misleading(features, wordings, chance)
    probes, scores = ProbeEnsemble.fit(
        views, LabelledFeatures(features[: len(targets)], targets, torch.ones(len(targets)), wordings)
    )
    return Episode(scores, targets, probes.score(features[len(targets) :]), query_targets)


def _keep_classes(features: Features, classes: list[int]) -> Features:
    features = Features(features.texts, *(tensor.float() for tensor in features.tensors))
    return replace(features, label_scores=features.label_scores[..., classes])


def _log_uniform(chance: random.Random, low: int, high: int) -> int:
    return int(math.exp(chance.uniform(math.log(low), math.log(high + 1))))


def with_other_reliability(episode: Episode, chance: random.Random) -> Episode:
    """One view, and those that agree with it, are made better or worse than they were."""
    noise = torch.Generator().manual_seed(chance.getrandbits(32))
    scores = torch.cat([episode.example_scores, episode.query_scores])
    spread = scores.square().mean((0, 1)).sqrt() + 1e-6  # [views]
    units = (scores / spread).flatten(0, 1)
    view = chance.choice((spread > 1e-3).nonzero()[:, 0].tolist() or [0])
    kinship = (units[:, view] @ units / len(units)).clamp(0, 1) ** chance.uniform(1, 6)
    if chance.random() < 0.5:
        truth = one_hot(torch.cat([episode.example_targets, episode.query_targets]), scores.shape[1])
        hint = chance.uniform(0.5, 2.5) * truth + 0.4 * torch.randn(truth.shape, generator=noise)
        scores = scores + (hint - hint.mean(1, keepdim=True))[..., None] * kinship * spread
        scores = scores * (spread / (scores.square().mean((0, 1)).sqrt() + 1e-6)).sqrt()
    else:
        angles = kinship * chance.uniform(0.5, 1) * torch.pi / 2
        scores = angles.cos() * scores + angles.sin() * scores[torch.randperm(len(scores), generator=noise)]
    examples, queries = scores.split([len(episode.example_scores), len(episode.query_scores)])
    return episode._replace(example_scores=examples, query_scores=queries)


class Varied:
    """Episodes for several epochs, of which a share is varied anew in each."""

    def __init__(self, episodes: Sequence[Episode], epochs: int, share: float, seed: int) -> None:
        self.episodes = episodes
        self.epochs = epochs
        self.share = share
        self.seed = seed

    def __len__(self) -> int:
        return self.epochs * len(self.episodes)

    def __getitem__(self, index: int) -> Episode:
        episode = self.episodes[index % len(self.episodes)]
        chance = random.Random(f"{self.seed} {index}")
        return with_other_reliability(episode, chance) if chance.random() < self.share else episode
