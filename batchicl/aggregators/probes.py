"""Linear probes on latents: a scaler, ridge regression and conditional logistic regression.

Ridge has leave-one-out predictions in closed form. The logistic one has a coefficient for each input, shared by all
classes, and an L2 pull to a start. scikit-learn's takes neither such a start nor offsets.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.functional import one_hot

# Thousands of latents fill hundreds of MB, and getting that much fresh memory takes longer than the arithmetic.
ROWS_AT_ONCE = 128


class Scaler(NamedTuple):
    """Each coordinate's variance is shrunk towards their mean, so a few huge coordinates neither rule nor vanish."""

    centre: Tensor  # [..., hidden]
    scale: Tensor  # [..., hidden]

    @classmethod
    def fit(cls, latents: Tensor, weights: Tensor, floor: float = 1e-8, pooled: bool = False) -> "Scaler":
        """From latents [rows, ..., hidden] and weights [rows] that sum to 1.

        `floor` keeps identical rows from turning rounding noise into features. If `pooled`, the second axis shares
        one scale.
        """
        centre = torch.einsum("n,n...->...", weights, latents)
        parts = zip(weights.split(ROWS_AT_ONCE), latents.split(ROWS_AT_ONCE), strict=True)
        by_part = [torch.einsum("n,n...->...", own, (rows - centre).square()) for own, rows in parts]
        variance = torch.stack(by_part).sum(0)
        variance = variance.sum(0) if pooled else variance
        return cls(centre, (variance + variance.mean(-1, keepdim=True) + floor).rsqrt())

    def __call__(self, latents: Tensor) -> Tensor:
        return (latents - self.centre).mul_(self.scale)


def fit_dual(kernel: Tensor, targets: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """Dual coefficients, and each row's prediction from all the others; both [rows, classes]."""
    system, y, diagonal = map(_exact, (kernel, targets, penalties))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(system + diagonal.diag()))
    dual_coef = inverse @ y
    loo_scores = y - dual_coef / inverse.diagonal()[:, None]
    return dual_coef.float().to(kernel.device), loo_scores.float().to(kernel.device)


def fit_folds(kernel: Tensor, targets: Tensor, penalty: float, folds: Tensor, count: int) -> Tensor:
    """[count + 1, rows, outputs] Dual coefficients without each of the rows' `folds`, and last with all rows."""
    system = _exact(kernel).clone()
    system.diagonal().add_(penalty)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(system))
    dual_coef = inverse @ _exact(targets)
    results = []
    for fold in range(count):
        held = (folds == fold).nonzero()[:, 0].to(inverse.device)
        columns = inverse[:, held]
        results.append(
            dual_coef - columns @ torch.cholesky_solve(dual_coef[held], torch.linalg.cholesky(columns[held]))
        )
    return torch.stack([*results, dual_coef]).float().to(kernel.device)


def fit_primal(points: Tensor, targets: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """`fit_dual` for the kernel `points @ points.T`, in time linear in the rows. Coefficients are [width, classes]."""
    x, y, diagonal = map(_exact, (points, targets, penalties))
    weighted = x.T / diagonal
    solved = torch.cholesky_solve(weighted, torch.linalg.cholesky(weighted @ x + torch.ones_like(x[0]).diag()))
    coef = solved @ y
    leverage = (x * solved.T).sum(1, keepdim=True)
    loo_scores = (x @ coef - leverage * y) / (1 - leverage)
    return coef.float().to(points.device), loo_scores.float().to(points.device)


def _exact(tensor: Tensor) -> Tensor:
    """For Cholesky in float64, because `inv` fails in some MKL builds. MPS has no float64."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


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
        loss = l2 @ (coef - start).square() / 2
        gradient = l2 * (coef - start)
        hessian = l2.diag()
        for inputs, targets, weights, offsets in exact:
            log_probabilities = (inputs @ coef + offsets).log_softmax(-1)
            truth = one_hot(targets, inputs.shape[1])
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
