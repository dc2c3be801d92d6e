"""Adding up the gradients of several passes, and handing them to Lightning as those of one loss."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchicl.utils import autocast


class Part(NamedTuple):
    """A part is one pass's share of a step's loss, with its gradients."""

    loss: Tensor
    gradients: Sequence[Tensor | None]
    """Each weight has a gradient, or None if the pass did not use the weight."""


@autocast.suspend()
def differentiate(loss: Tensor, weights: Sequence[Tensor], scale: Tensor | None) -> Part:
    """Run the backward pass, which frees the activations. No weight's `grad` changes, and no other rank is waited for.

    In float16, `scale` is the factor that keeps small gradients from vanishing. The result is without it.
    """
    gradients = torch.autograd.grad(loss, weights, scale, allow_unused=True)
    if scale is None:
        return Part(loss.detach(), gradients)
    return Part(loss.detach(), [None if gradient is None else gradient / scale for gradient in gradients])


def as_one_loss(parts: Iterable[Part], weights: Sequence[Tensor]) -> Tensor:
    """Return the sum of the parts' losses, as a tensor whose backward pass gives the sums of their gradients.

    Lightning then makes one backward pass for each step, however each rank has split it. So it scales, accumulates,
    synchronises and clips the gradients as it would those of an unsplit step.
    """
    losses = []
    sums: dict[Tensor, Tensor] = {}
    for part in parts:
        losses.append(part.loss)
        for weight, gradient in zip(weights, part.gradients, strict=True):
            if gradient is not None:
                sums[weight] = sums[weight] + gradient if weight in sums else gradient
    return _KnownGradients.apply(torch.stack(losses).sum(), list(sums.values()), *sums)


class _KnownGradients(torch.autograd.Function):
    """This function joins a loss to weights whose gradients have been computed already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * factor.to(gradient.device) for gradient in ctx.saved_tensors)
