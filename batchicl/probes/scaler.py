"""Standardises latents."""

from typing import NamedTuple

import torch
from torch import Tensor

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
