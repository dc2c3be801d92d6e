"""Induction-head scores (Olsson et al., 2022)."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from batchicl.wrappers.model.backbone import Backbone

SEQUENCES, PERIOD = 4, 48
_HOOKED = "_output_capturing_hooks_installed"


def induction_scores(backbone: Backbone, seed: int) -> Tensor:
    """[blocks, heads] On random tokens written twice, the attention paid to what followed a token the first time."""
    period = min(PERIOD, (backbone.window - 2) // 2)
    vocabulary = backbone.base.get_input_embeddings().weight.shape[0]
    # Special and unused tokens lie at the ends of a vocabulary.
    ids = torch.randint(
        vocabulary // 20, vocabulary // 2, (SEQUENCES, period), generator=torch.Generator().manual_seed(seed)
    ).repeat(1, 2)
    with backbone.borrowed(), _no_hooks_left(backbone.base):
        implementation = backbone.base.config._attn_implementation
        backbone.base.set_attn_implementation("eager")  # the only one that returns its weights
        try:
            output = backbone.forward(ids.to(backbone.device), None, output_attentions=True)
        finally:
            backbone.base.set_attn_implementation(implementation)
    maps = [each for each in getattr(output, "attentions", None) or () if each is not None and each.ndim == 4]
    if len(maps) != len(backbone.blocks):
        raise ValueError("This model does not give attention weights for every block, so it has no induction scores.")
    return torch.stack([each.diagonal(1 - period, 2, 3)[..., -period:].float().mean((0, 2)).cpu() for each in maps])


@contextmanager
def _no_hooks_left(model: nn.Module) -> Iterator[None]:
    """Remove the hooks that transformers adds to return attention weights, as they make the model unpicklable."""
    before = [(module, set(module._forward_hooks), vars(module).get(_HOOKED)) for module in model.modules()]
    try:
        yield
    finally:
        for module, hooks, hooked in before:
            for key in module._forward_hooks.keys() - hooks:
                del module._forward_hooks[key]
            if not hooked:
                vars(module).pop(_HOOKED, None)
