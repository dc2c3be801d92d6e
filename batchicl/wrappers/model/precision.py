"""Float32 logits from a model that runs in half precision, for the tokens that matter.

GPT-2's logits lie near -100, where bfloat16 counts in steps of 0.5: coarser than the gap between most labels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from batchicl.utils.autocast import asked_dtype
from batchicl.utils.tensors import to_device

# The logits of this many of the likeliest tokens are recomputed, since they decide greedy decoding and most of the
# softmax's sum. It is a rough choice, not tuned.
LIKELIEST_TOKENS = 16


def can_refine(head: nn.Module) -> bool:
    """Return whether the head runs in half precision, and is neither quantised, adapted nor offloaded."""
    if type(head) is not nn.Linear or head.weight.is_meta:
        return False
    running_dtype = asked_dtype(head.weight.device) or head.weight.dtype
    return running_dtype.itemsize == 2


def refined_logits(label_tokens: Sequence[int], head: nn.Linear, args: tuple[Tensor, ...], logits: Tensor) -> Tensor:
    """Recompute in float32 the logits of the label tokens and of each position's likeliest, as a forward hook."""
    hidden = args[0].to(head.weight.device, torch.float32)  # [1, positions, hidden]
    logits = logits.float()
    likeliest = logits.topk(min(LIKELIEST_TOKENS, logits.shape[-1])).indices  # [1, positions, tokens]
    labels = to_device(torch.tensor(label_tokens, dtype=torch.long), logits.device)
    for tokens, formula in ((likeliest, "bph,bpth->bpt"), (labels, "bph,th->bpt")):
        exact = torch.einsum(formula, hidden, head.weight[tokens].float())
        if head.bias is not None:
            exact = exact + head.bias[tokens]
        logits.scatter_(-1, tokens.expand_as(exact), exact.to(logits))
    return logits
