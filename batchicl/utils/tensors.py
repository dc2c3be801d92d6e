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
    """Copy a tensor from the host to a device. Unlike a plain copy to CUDA, this does not wait for queued work."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def fingerprint(module: nn.Module, *settings: Any) -> str:
    """Return a digest of all weights and of JSON `settings`, so that a retrained model under an old name is noticed."""
    checksums = []
    for value in module.state_dict().values():
        weights = value if isinstance(value, tuple) else (value,)  # A quantised layer has a tuple.
        checksums += [_checksum(weight) for weight in weights if isinstance(weight, Tensor) and not weight.is_meta]
    return digest_of(checksums, settings)


def _checksum(weight: Tensor) -> int:
    """Return the CRC-32 of a tensor's bytes, which is several times quicker than a hash."""
    plain = weight.dequantize() if weight.is_quantized else weight
    content = plain.cpu().contiguous().flatten().view(torch.uint8).numpy()
    return zlib.crc32(content.data)


def tensor_bytes(tensors: dict[str, Tensor]) -> bytes:
    """Return the content of a safetensors file with these tensors.

    The library's own writer ignores the umask, and hides a full disk in an error of its own.
    """
    # The tensors are copied, because safetensors refuses tensors that share memory.
    copies = {key: value.detach().cpu().clone(memory_format=torch.contiguous_format) for key, value in tensors.items()}
    return save(copies, {"format": "pt"})


def cached_tensors(path: Path | None, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    """Load the tensors in a file. If the file is missing or damaged, compute the tensors and write them to it."""
    if path is None:
        return compute()
    with suppress(FileNotFoundError, SafetensorError):
        return load_file(path)
    tensors = compute()
    write_whole(path, tensor_bytes(tensors))
    return tensors
