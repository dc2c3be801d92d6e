"""Linear layers in 8 bits on a CPU, through torch's oneDNN kernels. Each token is scaled alone."""

import warnings
from typing import Any

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

# A few huge coordinates would leave the others no digits, so inputs and weights are both rotated in blocks this wide.
# The width is a rough choice among the powers of two, which a Hadamard matrix needs.
ROTATION_WIDTH = 64
# Inputs are coded as unsigned bytes, in which this code stands for zero.
ZERO_POINT = 128
# A token's largest input is this many steps from zero. One step less than 127 leaves room for the step's own rounding.
INPUT_LIMIT = 126
# Weights are coded up to the first limit on a CPU with VNNI. Without VNNI, pairs of products are summed in 16 bits,
# which weights beyond the second limit would overflow.
WEIGHT_LIMIT_WITH_VNNI = 127
WEIGHT_LIMIT_WITHOUT_VNNI = 63
# This floor keeps a row of zeros from being divided by zero.
_TINY = 1e-12


class Int8Linear(nn.Module):
    """This linear layer has int8 weights, and quantises each token's input as it runs."""

    def __init__(self, linear: nn.Linear, limit: int) -> None:
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.bias = linear.bias
        largest_power_of_two_factor = self.in_features & -self.in_features
        width = min(ROTATION_WIDTH, largest_power_of_two_factor)
        self.rotation = nn.Buffer(torch.from_numpy(hadamard(width)).to(linear.weight.dtype), persistent=False)
        weight_blocks = linear.weight.detach().float().view(-1, width)
        weight = (weight_blocks @ self.rotation.float()).view_as(linear.weight) / width
        self.scales = nn.Buffer(weight.abs().amax(1).clamp_min(_TINY) / limit)
        codes = (weight / self.scales[:, None]).round().to(torch.int8)
        self.sums = nn.Buffer(codes.sum(1))  # the packed weights are opaque, so these stand for them in a fingerprint
        self._packed = torch.ops.onednn.qlinear_prepack(codes, None)
        self._zeros = torch.zeros(self.out_features, dtype=torch.long)

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled() and inputs.requires_grad:
            raise ValueError("An LM in int8 cannot be trained through. Train in another dtype, then load in int8.")
        input_blocks = inputs.reshape(-1, len(self.rotation))
        rotated = (input_blocks @ self.rotation.to(inputs.dtype)).view(-1, self.in_features)
        steps = rotated.abs().amax(1, keepdim=True).clamp_min(_TINY) / INPUT_LIMIT
        codes = rotated.float().div_(steps).add_(ZERO_POINT + 0.5).to(torch.uint8)  # the half makes truncation round
        # The kernel takes one scale for all inputs, so it gets 1, and each token's step is applied afterwards.
        coded_inputs = codes, 1.0, ZERO_POINT
        weights_without_bias = self._packed, self.scales, self._zeros, None
        unscaled_output = 1.0, 0, rotated.dtype
        no_activation: tuple[Any, ...] = "none", [], ""
        outputs = torch.ops.onednn.qlinear_pointwise(
            *coded_inputs, *weights_without_bias, *unscaled_output, *no_activation
        )
        outputs = outputs.mul_(steps).view(*inputs.shape[:-1], -1)
        return outputs if self.bias is None else outputs + self.bias

    def __getstate__(self) -> dict[str, Any]:
        raise ValueError("An LM in int8 cannot be copied or pickled. Use save_pretrained, and load it again.")


def can_run(device: torch.device) -> bool:
    """Return whether the device is a CPU for which torch has int8 kernels."""
    has_kernels = torch.cpu.get_capabilities().get("avx2") and hasattr(torch.ops.onednn, "qlinear_prepack")
    return device.type == "cpu" and bool(has_kernels)


def check(device: torch.device) -> None:
    """Raise if the device cannot run int8, and warn if it gains little speed. Call this before loading the LM."""
    if not can_run(device):
        raise ValueError("dtype='int8' needs an x86 CPU with AVX2 as its device. Leave out the dtype.")
    features = torch.cpu.get_capabilities()
    if features.get("avx512_bf16") or features.get("amx_bf16"):
        warnings.warn("This CPU has bfloat16, so int8 mainly saves memory, and is little or no faster.", stacklevel=4)


def quantise(blocks: list[nn.Module]) -> None:
    """Convert the blocks' linear layers to int8 in place, except for LoRA layers and mixture-of-experts routers."""
    features = torch.cpu.get_capabilities()
    has_vnni = features.get("avx512_vnni") or features.get("avx_vnni")
    limit = WEIGHT_LIMIT_WITH_VNNI if has_vnni else WEIGHT_LIMIT_WITHOUT_VNNI
    weights_before = _count_float_weights(blocks)
    for block in blocks:
        for name, module in list(block.named_modules()):
            if type(module) is nn.Linear and not _must_stay_float(block, name):
                block.set_submodule(name, Int8Linear(module, limit))
    if _count_float_weights(blocks) > weights_before / 2:
        warnings.warn("Few of this model's weights are in plain linear layers, so int8 cannot help it.", stacklevel=4)


def _must_stay_float(block: nn.Module, name: str) -> bool:
    """Return whether the named layer is LoRA's, is a router, or has an owner that reads its weight directly."""
    owner = type(block.get_submodule(name.rpartition(".")[0])).__name__
    owner_reads_weight = "Mamba" in owner or "Rwkv" in owner
    return owner_reads_weight or "lora_" in name or name.endswith((".gate", "router"))


def _count_float_weights(blocks: list[nn.Module]) -> int:
    return sum(weight.numel() for block in blocks for weight in block.parameters())
