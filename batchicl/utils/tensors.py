"""Tensors on their way to a device, a file or a hash."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from batchicl.utils.files import write_whole
from batchicl.utils.hashing import digest_of


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """For a tensor on the host. A plain copy to CUDA would first wait for all queued work."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def fingerprint(module: nn.Module, *settings: Any) -> str:
    """A hash of every weight and of JSON data, so that a retrained model under an old name is noticed."""
    sums = []
    for value in module.state_dict().values():
        for weight in value if isinstance(value, tuple) else [value]:  # a quantised layer has a tuple
            if isinstance(weight, torch.Tensor) and not weight.is_meta:
                plain = weight.dequantize() if weight.is_quantized else weight
                content = plain.cpu().contiguous().flatten().view(torch.uint8).numpy()
                sums.append(zlib.crc32(content.data))  # several times quicker than hashing it
    return digest_of(sums, settings)


def tensor_bytes(tensors: dict[str, Tensor]) -> bytes:
    """As a safetensors file. Its own writer ignores the umask, and hides a full disk in an error of its own."""
    # Copies, because safetensors refuses tensors that share memory.
    copies = {key: value.detach().cpu().clone(memory_format=torch.contiguous_format) for key, value in tensors.items()}
    return save(copies, {"format": "pt"})


def cached_tensors(path: Path | None, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """The tensors in this file. If it is missing or damaged, they are computed and written to it."""
    if path is None:
        return compute()
    with suppress(FileNotFoundError, SafetensorError):
        return load_file(path)
    write_whole(path, tensor_bytes(tensors := compute()))
    return tensors
