"""The yardstick for a trained reader: the best single weighting of the views."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from batchicl.train.on_latents.episodes import Episode


def best_fixed_weights(episodes: Sequence[Episode]) -> Tensor:
    """[views] The weights of least mean log loss. The problem is convex, so this is the optimum."""
    by_classes = defaultdict(list)
    for episode in episodes:
        count = len(episode.query_targets)
        shares = torch.full((count,), 1 / count / len(episodes))
        biases = episode.size_bias.expand(count, -1)
        by_classes[episode.query_scores.shape[1]].append((episode.query_scores, biases, episode.query_targets, shares))
    batches = [[torch.cat(parts) for parts in zip(*group, strict=True)] for group in by_classes.values()]
    weights = torch.zeros(episodes[0].query_scores.shape[-1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = torch.stack(
            [cross_entropy(x @ weights - bias, y, reduction="none") @ shares for x, bias, y, shares in batches]
        ).sum()
        total.backward()
        return total

    optimizer.step(loss)
    return weights.detach()
