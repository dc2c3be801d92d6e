"""Conditional logistic regression: one coefficient for each input, shared by all classes, with an L2 pull to a start.

scikit-learn's takes neither such a start nor offsets, so SciPy minimises the loss.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.functional import one_hot


class Batch(NamedTuple):
    """Rows with equally many classes."""

    inputs: Tensor  # [rows, classes, inputs]
    targets: Tensor  # [rows]
    weights: Tensor  # [rows]
    offsets: Tensor
    """[rows, classes] Added to the logits."""

    @classmethod
    def binary(cls, inputs: Tensor, truth: Tensor, weights: Tensor) -> "Batch":
        """From inputs [rows, inputs], whose weighted sum is the log-odds of the truth."""
        both = torch.stack([torch.zeros_like(inputs), inputs], 1)
        return cls(both, truth.long(), weights, torch.zeros_like(both[..., 0]))


def fit_logistic(batches: Sequence[Batch], start: Tensor, l2: Tensor | float) -> Tensor:
    """[inputs] The coefficients of least weighted log loss, where moving one by d costs `l2 * d**2 / 2` nats.

    Gradients reach the batches through one last Newton step, which at the optimum is implicit differentiation.
    """
    exact = [Batch(x.cpu().double(), y.cpu(), w.cpu().double(), z.cpu().double()) for x, y, w, z in batches]
    start = start.cpu().double()
    l2 = torch.as_tensor(l2).double().expand_as(start)

    def derivatives(coef: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        loss, gradient, hessian = l2 @ (coef - start).square() / 2, l2 * (coef - start), l2.diag()
        for inputs, targets, weights, offsets in exact:
            log_probabilities, truth = (inputs @ coef + offsets).log_softmax(-1), one_hot(targets, inputs.shape[1])
            probabilities = log_probabilities.exp()
            centred = (inputs - probabilities[:, None] @ inputs).flatten(0, 1)
            loss = loss - weights @ (log_probabilities * truth).sum(1)
            gradient = gradient + (weights[:, None] * (probabilities - truth)).flatten() @ inputs.flatten(0, 1)
            hessian = hessian + centred.T * (weights[:, None] * probabilities).flatten() @ centred
        return loss, gradient, hessian

    @lru_cache(maxsize=1)
    @torch.no_grad()
    def at(coef: tuple[float, ...]) -> list[np.ndarray]:
        return [part.numpy() for part in derivatives(start.new_tensor(coef))]

    coef = start
    if np.isfinite(at(tuple(start.tolist()))[0]):  # or else NaN is passed on, as from training that has diverged
        found = minimize(
            lambda x: at(tuple(x))[:2], start, method="trust-exact", jac=True, hess=lambda x: at(tuple(x))[2]
        )
        coef = torch.from_numpy(found.x)
    _, gradient, hessian = derivatives(coef)
    return (coef - torch.linalg.solve(hessian.detach(), gradient)).float().to(batches[0].inputs.device)
