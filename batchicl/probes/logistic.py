"""Logistic regression that starts from known weights, and leaves them only as far as the evidence asks."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

NEWTON_STEPS = 12


@torch.no_grad()
def fit_logistic(inputs: Tensor, truth: Tensor, counts: Tensor, start: Tensor, l2: Tensor) -> Tensor:
    """[inputs] for `inputs` [rows, inputs]. A weight that moves by d costs `firmness * d**2 / 2` nats."""
    rows, truth, counts, start, l2 = (part.cpu().double() for part in (inputs, truth, counts, start, l2))

    def loss(weights: Tensor) -> float:
        misfit = binary_cross_entropy_with_logits(rows @ weights, truth, counts, reduction="sum")
        return float(misfit + l2 @ (weights - start).square() / 2)

    weights = start
    for _ in range(NEWTON_STEPS):
        probabilities = (rows @ weights).sigmoid()
        gradient = rows.T @ (counts * (probabilities - truth)) + l2 * (weights - start)
        curvature = rows.T * (counts * probabilities * (1 - probabilities)) @ rows + l2.diag()
        step = torch.linalg.solve(curvature, gradient)
        weights = min((weights - length * step for length in (1, 0.25, 0.05)), key=loss)
    return weights.float().to(inputs.device)
