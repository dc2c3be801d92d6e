"""Induction-head scores (Olsson et al., 2022)."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from batchicl.wrappers.model.backbone import Backbone

# The scores are means over this many sequences, each of which repeats after `PERIOD` tokens. Both are rough choices
# that keep the one pass short.
SEQUENCES = 4
PERIOD = 48
# Special and unused tokens lie at the ends of a vocabulary, so tokens are drawn from between these shares of it.
# They are rough choices, not tuned.
LOWEST_TOKEN_SHARE = 1 / 20
HIGHEST_TOKEN_SHARE = 1 / 2
# transformers sets this attribute on the modules that it has hooked.
_HOOKED = "_output_capturing_hooks_installed"


def induction_scores(backbone: Backbone, seed: int) -> Tensor:
    """Return each head's induction score, as a tensor [blocks, heads].

    The LM reads random tokens written twice. The score is the attention that a token pays, the second time, to the
    token that followed it the first time.
    """
    period = min(PERIOD, (backbone.window - 2) // 2)
    vocabulary = backbone.base.get_input_embeddings().weight.shape[0]
    lowest = int(vocabulary * LOWEST_TOKEN_SHARE)
    highest = int(vocabulary * HIGHEST_TOKEN_SHARE)
    tokens = torch.randint(lowest, highest, (SEQUENCES, period), generator=torch.Generator().manual_seed(seed))
    scores = []
    for attention in _attention_maps(backbone, tokens.repeat(1, 2)):
        to_follower = attention.diagonal(1 - period, 2, 3)[..., -period:]  # [sequences, heads, repeated tokens]
        scores.append(to_follower.float().mean((0, 2)).cpu())
    return torch.stack(scores)


def _attention_maps(backbone: Backbone, input_ids: Tensor) -> list[Tensor]:
    """Return each block's attention weights [sequences, heads, tokens, tokens]."""
    with backbone.borrowed(), _no_hooks_left(backbone.base):
        implementation = backbone.base.config._attn_implementation
        backbone.base.set_attn_implementation("eager")  # no other implementation returns its weights
        try:
            output = backbone.forward(input_ids.to(backbone.device), None, output_attentions=True)
        finally:
            backbone.base.set_attn_implementation(implementation)
    attentions = getattr(output, "attentions", None) or ()
    maps = [attention for attention in attentions if attention is not None and attention.ndim == 4]
    if len(maps) != len(backbone.blocks):
        raise ValueError("This model does not give attention weights for every block, so it has no induction scores.")
    return maps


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
