"""Linear layers in 8 bits on a CPU, through torch's oneDNN kernels. Each token is scaled alone."""

import warnings
from typing import Any

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

# A few huge coordinates would leave the others no digits, so inputs and weights are both rotated in blocks this wide.
BLOCK = 64
ZERO = 128


class Int8Linear(nn.Module):
    """A linear layer with int8 weights, which quantises each token's input as it runs."""

    def __init__(self, linear: nn.Linear, limit: int) -> None:
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.bias = linear.bias
        width = min(BLOCK, self.in_features & -self.in_features)
        self.rotation = nn.Buffer(torch.from_numpy(hadamard(width)).to(linear.weight.dtype), persistent=False)
        weight = (linear.weight.detach().float().view(-1, width) @ self.rotation.float()).view_as(linear.weight) / width
        self.scales = nn.Buffer(weight.abs().amax(1).clamp_min(1e-12) / limit)
        codes = (weight / self.scales[:, None]).round().to(torch.int8)
        self.sums = nn.Buffer(codes.sum(1))  # the packed weights are opaque, so these stand for them in a fingerprint
        self._packed = torch.ops.onednn.qlinear_prepack(codes, None)
        self._zeros = torch.zeros(self.out_features, dtype=torch.long)

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled() and inputs.requires_grad:
            raise ValueError("An LM in int8 cannot be trained through. Train in another dtype, then load in int8.")
        rotated = (inputs.reshape(-1, len(self.rotation)) @ self.rotation.to(inputs.dtype)).view(-1, self.in_features)
        steps = rotated.abs().amax(1, keepdim=True).clamp_min(1e-12) / 126  # which leaves room for its own rounding
        codes = rotated.float().div_(steps).add_(ZERO + 0.5).to(torch.uint8)
        weights = self._packed, self.scales, self._zeros, None
        outputs = torch.ops.onednn.qlinear_pointwise(codes, 1.0, ZERO, *weights, 1.0, 0, rotated.dtype, "none", [], "")
        outputs = outputs.mul_(steps).view(*inputs.shape[:-1], -1)
        return outputs if self.bias is None else outputs + self.bias

    def __getstate__(self) -> dict[str, Any]:
        raise ValueError("An LM in int8 cannot be copied or pickled. Use save_pretrained, and load it again.")


def can_run(device: torch.device) -> bool:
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
    # Without VNNI, pairs of products are summed in 16 bits, which larger weights would overflow.
    limit = 127 if features.get("avx512_vnni") or features.get("avx_vnni") else 63
    before = sum(weight.numel() for block in blocks for weight in block.parameters())
    left = 0
    for block in blocks:
        for name, module in list(block.named_modules()):
            # These read a layer's weight themselves.
            owner = type(block.get_submodule(name.rpartition(".")[0])).__name__
            if (
                "Mamba" not in owner
                and "Rwkv" not in owner
                and type(module) is nn.Linear
                and "lora_" not in name
                and not name.endswith((".gate", "router"))
            ):
                block.set_submodule(name, Int8Linear(module, limit))
        left += sum(weight.numel() for weight in block.parameters())
    if 2 * left > before:
        warnings.warn("Few of this model's weights are in plain linear layers, so int8 cannot help it.", stacklevel=4)
