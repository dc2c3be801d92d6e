"""With many examples, their own leave-one-out scores show which views suit the task."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

# It was measured to help from about here on; with fewer examples, the trained transformer is left to decide alone.
MIN_EXAMPLES = 50
MAX_EXAMPLES = 1_000
# Nats, summed over the examples, that a change of 1 in one weight must gain. 10 to 100 did about equally well.
PENALTY = 30.0
NEWTON_STEPS, LONGEST_STEP = 16, 0.15


def view_corrections(logits: Tensor, scores: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """[views] What to add to the views' weights for the least penalised log loss.

    `logits` [examples, classes] are the transformer's for the examples' `scores` [examples, classes, views].
    """
    corrections = scores.new_zeros(scores.shape[-1])
    prior = 2 * PENALTY * torch.eye(len(corrections), device=scores.device)
    truth = one_hot(targets, logits.shape[1])
    for _ in range(NEWTON_STEPS):
        probabilities = (logits + scores @ corrections).softmax(-1)
        gradient = torch.einsum("n,nc,ncv->v", weights, probabilities - truth, scores) + prior @ corrections
        centred = scores - probabilities[:, None] @ scores
        curvature = (centred * (weights[:, None] * probabilities)[..., None]).flatten(0, 1).T @ centred.flatten(0, 1)
        step = torch.linalg.solve((curvature + prior).cpu(), gradient.cpu()).to(scores.device)
        corrections = corrections - step / (step.norm() / LONGEST_STEP).clamp_min(1)
    return corrections
