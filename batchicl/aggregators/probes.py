"""The solvers that the reader and the tagger share: a scaler, ridge regression and conditional logistic regression.

The ridge solvers also give leave-one-out predictions, in closed form. The logistic regression has one coefficient for
each input, shared by all classes, and an L2 pull towards a given start. scikit-learn's takes neither such a start nor
offsets.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.functional import one_hot

# The scaler takes variances over this many rows at a time. Thousands of latents fill hundreds of MB, and getting that
# much fresh memory takes longer than the arithmetic. The number is not tuned.
ROWS_AT_ONCE = 128


class Scaler(NamedTuple):
    """A scaler centres latents and evens out their coordinates.

    Each coordinate's variance is shrunk towards the mean variance, so a few huge coordinates neither rule nor vanish.
    """

    centre: Tensor  # [..., hidden]
    scale: Tensor  # [..., hidden]

    @classmethod
    def fit(cls, latents: Tensor, weights: Tensor, floor: float = 1e-8, pooled: bool = False) -> "Scaler":
        """Fit a scaler to latents [rows, ..., hidden], with weights [rows] that sum to 1.

        `floor` is added to each variance, which keeps identical rows from turning rounding noise into features. If
        `pooled`, all entries of the second axis share one scale.
        """
        centre = torch.einsum("n,n...->...", weights, latents)
        chunks = zip(weights.split(ROWS_AT_ONCE), latents.split(ROWS_AT_ONCE), strict=True)
        by_chunk = [torch.einsum("n,n...->...", own, (rows - centre).square()) for own, rows in chunks]
        variance = torch.stack(by_chunk).sum(0)
        if pooled:
            variance = variance.sum(0)
        shrunk = variance + variance.mean(-1, keepdim=True) + floor
        return cls(centre, shrunk.rsqrt())

    def __call__(self, latents: Tensor) -> Tensor:
        return (latents - self.centre).mul_(self.scale)


def fit_dual(kernel: Tensor, targets: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """Solve kernel ridge regression, with one of the `penalties` for each row.

    Return the dual coefficients, and each row's prediction from all the other rows. Both are [rows, classes].
    """
    system = _in_float64(kernel) + _in_float64(penalties).diag()
    y = _in_float64(targets)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(system))
    dual_coef = inverse @ y
    loo_scores = y - dual_coef / inverse.diagonal()[:, None]
    return dual_coef.float().to(kernel.device), loo_scores.float().to(kernel.device)


def fit_primal(points: Tensor, targets: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """Solve the problem of `fit_dual` for the kernel `points @ points.T`, in time that is linear in the rows.

    Return the coefficients [width, classes], and each row's prediction [rows, classes] from all the other rows.
    """
    x = _in_float64(points)
    y = _in_float64(targets)
    weighted = x.T / _in_float64(penalties)
    identity = torch.ones_like(x[0]).diag()
    solved = torch.cholesky_solve(weighted, torch.linalg.cholesky(weighted @ x + identity))
    coef = solved @ y
    leverage = (x * solved.T).sum(1, keepdim=True)
    loo_scores = (x @ coef - leverage * y) / (1 - leverage)
    return coef.float().to(points.device), loo_scores.float().to(points.device)


def fit_folds(kernel: Tensor, targets: Tensor, penalty: float, folds: Tensor, count: int) -> Tensor:
    """Solve kernel ridge regression without each of `count` folds in turn, and last with all rows, from one inverse.

    `folds` [rows] gives each row's fold. The result holds dual coefficients [count + 1, rows, outputs].
    """
    system = _in_float64(kernel).clone()
    system.diagonal().add_(penalty)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(system))
    dual_coef = inverse @ _in_float64(targets)
    without_fold = []
    for fold in range(count):
        held = (folds == fold).nonzero()[:, 0].to(inverse.device)
        columns = inverse[:, held]
        held_residuals = torch.cholesky_solve(dual_coef[held], torch.linalg.cholesky(columns[held]))
        without_fold.append(dual_coef - columns @ held_residuals)
    return torch.stack([*without_fold, dual_coef]).float().to(kernel.device)


def _in_float64(tensor: Tensor) -> Tensor:
    """Convert a tensor for a Cholesky solve, on the CPU if its device is MPS, which has no float64.

    The solvers use Cholesky because `inv` fails in some MKL builds.
    """
    if tensor.device.type == "mps":
        tensor = tensor.cpu()
    return tensor.double()


class Batch(NamedTuple):
    """A batch holds rows for `fit_logistic` that all have the same number of classes."""

    inputs: Tensor  # [rows, classes, inputs]
    targets: Tensor  # [rows]
    weights: Tensor  # [rows]
    offsets: Tensor
    """The offsets [rows, classes] are added to the logits."""

    @classmethod
    def binary(cls, inputs: Tensor, truth: Tensor, weights: Tensor) -> "Batch":
        """Make a batch of two classes, in which a weighted sum of `inputs` [rows, inputs] is the truth's log-odds."""
        both = torch.stack([torch.zeros_like(inputs), inputs], 1)
        return cls(both, truth.long(), weights, torch.zeros_like(both[..., 0]))


def fit_logistic(batches: Sequence[Batch], start: Tensor, l2: Tensor | float) -> Tensor:
    """Return the coefficients [inputs] of least weighted log loss. Moving one by d from `start` costs `l2 * d**2 / 2`.

    Gradients reach the batches through one last Newton step, which at the optimum is implicit differentiation.
    """
    device = batches[0].inputs.device
    on_cpu = [
        Batch(inputs.cpu().double(), targets.cpu(), weights.cpu().double(), offsets.cpu().double())
        for inputs, targets, weights, offsets in batches
    ]
    start = start.cpu().double()
    penalties = torch.as_tensor(l2).double().expand_as(start)

    @lru_cache(maxsize=1)  # SciPy asks for the loss and for the Hessian at one point in separate calls
    @torch.no_grad()
    def derivatives_at(coef: tuple[float, ...]) -> list[np.ndarray]:
        return [part.numpy() for part in _logistic_derivatives(on_cpu, start.new_tensor(coef), start, penalties)]

    coef = start
    first_loss = derivatives_at(tuple(start.tolist()))[0]
    if np.isfinite(first_loss):  # otherwise NaN is passed on, as from training that has diverged
        found = minimize(
            lambda x: derivatives_at(tuple(x))[:2],
            start,
            method="trust-exact",
            jac=True,
            hess=lambda x: derivatives_at(tuple(x))[2],
        )
        coef = torch.from_numpy(found.x)
    _, gradient, hessian = _logistic_derivatives(on_cpu, coef, start, penalties)
    newton_step = torch.linalg.solve(hessian.detach(), gradient)
    return (coef - newton_step).float().to(device)


def _logistic_derivatives(
    batches: Sequence[Batch], coef: Tensor, start: Tensor, penalties: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the penalised log loss at `coef`, with its gradient and its Hessian."""
    loss = penalties @ (coef - start).square() / 2
    gradient = penalties * (coef - start)
    hessian = penalties.diag()
    for inputs, targets, weights, offsets in batches:
        log_probabilities = (inputs @ coef + offsets).log_softmax(-1)
        truth = one_hot(targets, inputs.shape[1])
        probabilities = log_probabilities.exp()
        centred = (inputs - probabilities[:, None] @ inputs).flatten(0, 1)
        loss = loss - weights @ (log_probabilities * truth).sum(1)
        gradient = gradient + (weights[:, None] * (probabilities - truth)).flatten() @ inputs.flatten(0, 1)
        hessian = hessian + centred.T * (weights[:, None] * probabilities).flatten() @ centred
    return loss, gradient, hessian
