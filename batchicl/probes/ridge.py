"""Ridge regression with a penalty for each row, and leave-one-out predictions in closed form."""

import torch
from torch import Tensor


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
    dual_coef, results = inverse @ _exact(targets), []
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
    coef, leverage = solved @ y, (x * solved.T).sum(1, keepdim=True)
    loo_scores = (x @ coef - leverage * y) / (1 - leverage)
    return coef.float().to(points.device), loo_scores.float().to(points.device)


def _exact(tensor: Tensor) -> Tensor:
    """For Cholesky in float64, because `inv` fails in some MKL builds. MPS has no float64."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()
