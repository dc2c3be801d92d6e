"""Finding the weights of the meta-gradients that move the labels' logits by wanted amounts.

Giving an example more weight need not favour its label. After a positive review, a small LM often expects a negative
one, and on other tasks the example's label has no effect at all. But each 1-shot run shows what its example does to
every label. At the last block, a mix of latents has nearly that mix of those effects, so the weights follow from a
small ridge regression for each query.
"""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

# This ridge penalty, in squared nats, bounds the weights where the examples all have nearly the same effect. On
# tuning tasks, 0.001 to 0.1 were within a point of each other.
PENALTY = 0.01


def support_for_labels(weights: Tensor, targets: Tensor, shares: Tensor, classes: int) -> Tensor:
    """Return the mean [queries, classes] of weights [queries, examples] within each class, or 0 for an absent class."""
    members = one_hot(targets, classes).to(weights)  # [examples, classes]
    return (weights * shares) @ members / (shares @ members).clamp_min(1e-9)


def steer(wanted: Tensor, scores: Tensor, shares: Tensor) -> Tensor:
    """Return how many more times than in the mean each example must count, as [queries, examples].

    Args:
        wanted: The wanted change [queries, classes] of the logits.
        scores: The labels' log-probabilities [queries, examples, classes] in each 1-shot run.
        shares: The examples' shares [queries, examples] of the mean.
    """
    # Only differences between examples, and between classes, have any effect.
    effects = scores - shares[:, None] @ scores
    effects = effects - effects.mean(-1, keepdim=True)
    wanted = wanted - wanted.mean(-1, keepdim=True)

    covariance = (effects * shares[..., None]).mT @ effects  # [queries, classes, classes]
    penalty = PENALTY * torch.eye(wanted.shape[-1], device=wanted.device)
    return (effects @ torch.linalg.solve(covariance + penalty, wanted[..., None]))[..., 0]
