"""Episodes in which some views are made better or worse, so that the reader learns to judge each view's reliability."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from batchicl.train.on_latents.episodes import Episode

# The constants are rough choices, not tuned. Two numbers are a range to draw from.
# A view whose scores have a smaller root mean square than this is silent, as when it does not apply to the task.
SILENT = 1e-3
# This keeps a silent view's scores from being divided by zero.
EPSILON = 1e-6
# Other views' correlations with the chosen view are raised to such a power. A higher power changes those views less.
CORRELATION_POWER = (1, 6)
# This share of the varied episodes gets better views, and the rest get worse views.
BETTER_SHARE = 0.5
# A better view gets a hint at the true class, with this strength and this noise, in units of the view's own scale.
HINT_STRENGTH = (0.5, 2.5)
HINT_NOISE = 0.4
# A worse view is turned towards another row's scores by this share of a right angle.
DAMAGE = (0.5, 1)


class VariedEpisodes:
    """A sequence of the same episodes for several epochs, of which a share is varied anew in each epoch."""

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
        if chance.random() < self.share:
            return with_other_reliability(episode, chance)
        return episode


def with_other_reliability(episode: Episode, chance: random.Random) -> Episode:
    """Return the episode with one view, and the views that agree with it, made better or worse than they were."""
    noise = torch.Generator().manual_seed(chance.getrandbits(32))
    scores = torch.cat([episode.example_scores, episode.query_scores])  # [rows, classes, views]
    scales = _scales(scores)
    active_views = (scales > SILENT).nonzero()[:, 0].tolist()
    view = chance.choice(active_views or [0])
    standardised = (scores / scales).flatten(0, 1)
    correlations = standardised[:, view] @ standardised / len(standardised)
    involvement = correlations.clamp(0, 1) ** chance.uniform(*CORRELATION_POWER)  # [views]

    if chance.random() < BETTER_SHARE:
        truth = one_hot(torch.cat([episode.example_targets, episode.query_targets]), scores.shape[1])
        hint = chance.uniform(*HINT_STRENGTH) * truth + HINT_NOISE * torch.randn(truth.shape, generator=noise)
        centred_hint = hint - hint.mean(1, keepdim=True)
        scores = scores + centred_hint[..., None] * involvement * scales
        # The hint has enlarged the scores. This takes them halfway back to their old scale, on a log scale.
        scores = scores * (scales / _scales(scores)).sqrt()
    else:
        angles = involvement * chance.uniform(*DAMAGE) * torch.pi / 2
        other_rows = scores[torch.randperm(len(scores), generator=noise)]
        scores = angles.cos() * scores + angles.sin() * other_rows

    example_scores, query_scores = scores.split([len(episode.example_scores), len(episode.query_scores)])
    return episode._replace(example_scores=example_scores, query_scores=query_scores)


def _scales(scores: Tensor) -> Tensor:
    """Return the root mean square [views] of each view's scores."""
    return scores.square().mean((0, 1)).sqrt() + EPSILON
