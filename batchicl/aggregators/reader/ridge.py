"""Kernel ridge regression, with leave-one-out predictions in closed form."""

import torch
from torch import Tensor


def fit(kernel: Tensor, targets: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """Dual coefficients, and each row's prediction from all the others; both [rows, classes]."""
    # Cholesky in float64, because `inv` fails in some MKL builds. MPS has no float64.
    place = torch.device("cpu") if kernel.device.type == "mps" else kernel.device
    system, wanted, diagonal = (tensor.to(place).double() for tensor in (kernel, targets, penalties))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(system + diagonal.diag()))
    coefficients = inverse @ wanted
    left_out = wanted - coefficients / inverse.diagonal()[:, None]
    return coefficients.float().to(kernel.device), left_out.float().to(kernel.device)
