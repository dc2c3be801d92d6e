"""The quickest way to do a pass's heavy arithmetic on this CPU.

The choice goes by the CPU's kind and not by a timing, which could differ between runs and so change the rounding.
"""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

# With fewer rows than this, a product waits for memory whichever library does it.
MIN_ROWS = 16
# oneDNN keeps the code that it makes for each shape, so a server would grow if it met many. Rows are therefore padded
# to a multiple of this number, unless they are so few that padding would add much. All three sizes are rough choices.
ROWS_MULTIPLE = 16
MAX_UNPADDED_ROWS = 32


@cache
def mkl_is_slow() -> bool:
    """Return whether this is an AMD CPU with AVX-512, which MKL leaves unused."""
    features = torch.cpu.get_capabilities()
    available = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return available and bool(features.get("avx512_f")) and "AMD" in str(features.get("cpu_name"))


@cache
def has_bfloat16() -> bool:
    """Return whether the CPU has AVX-512 bfloat16 but no AMX, which torch's attention would already use."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16")) and not features.get("amx_bf16")


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear`, through oneDNN where MKL would be slower."""
    is_plain = type(weight) is nn.Parameter and weight.dtype == input.dtype == torch.float32 and weight.is_cpu
    if not (is_plain and mkl_is_slow() and input.numel() >= MIN_ROWS * input.shape[-1] and _may_use_onednn()):
        return nn.functional.linear(input, weight, bias)
    rows = input.reshape(-1, input.shape[-1])
    padding = -len(rows) % ROWS_MULTIPLE if len(rows) > MAX_UNPADDED_ROWS else 0
    padded = nn.functional.pad(rows, (0, 0, 0, padding)) if padding else rows
    output = torch.ops.mkldnn._linear_pointwise(padded, weight, bias, "none", [], "")
    return output[: len(rows)].view(*input.shape[:-1], -1)


def attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Attend to many keys. Inputs are [heads, tokens, head width], and the mask is [query tokens, key tokens].

    torch's fused kernel converts bfloat16 to float32. Plain products are nearly twice as quick, and with all heads in
    one call they keep several cores busy.
    """
    if query.dtype != torch.bfloat16 or not (has_bfloat16() and _may_use_onednn()):
        return scaled_dot_product_attention(query[None], keys[None], values[None], mask[None, None], scale=scale)[0]
    alpha = query.shape[-1] ** -0.5 if scale is None else scale
    return torch.baddbmm(mask, query, keys.mT, alpha=alpha).softmax(-1) @ values


def _may_use_onednn() -> bool:
    return bool(torch.backends.mkldnn.enabled) and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
