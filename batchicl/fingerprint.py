"""Keys for stored results."""

import hashlib
import json
import zlib
from typing import Any

import torch
from torch import nn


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


def digest_of(*data: Any) -> str:
    """Of JSON data."""
    return hashlib.sha256(json.dumps(data, default=_as_data).encode()).hexdigest()[:24]


def _as_data(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
