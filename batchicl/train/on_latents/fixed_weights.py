"""The yardstick for a trained reader: the best single weighting of the views."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from batchicl.probes.logistic import Batch, fit_logistic
from batchicl.train.on_latents.episodes import Episode


def best_fixed_weights(episodes: Sequence[Episode], start: Tensor, free: Tensor) -> Tensor:
    """[views] The weights of least mean log loss. The problem is convex, so this is the optimum.

    Only the `free` ones, which is boolean [views], move from the `start`.
    """
    held = start * ~free
    by_classes = defaultdict(list)
    for episode in episodes:
        scores, count = episode.query_scores, len(episode.query_targets)
        shares = torch.full((count,), 1 / count / len(episodes))
        offsets = scores @ held - episode.size_bias
        by_classes[scores.shape[1]].append(Batch(scores[..., free], episode.query_targets, shares, offsets))
    batches = [Batch(*map(torch.cat, zip(*group, strict=True))) for group in by_classes.values()]
    # The slight penalty settles the weight of a view that is silent in every episode.
    return held.masked_scatter(free, fit_logistic(batches, torch.zeros(int(free.sum())), l2=1e-6))
