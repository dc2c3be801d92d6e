"""Keys for stored results."""

import hashlib
import json
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

# Enough that a chance match among a million rows is rare, and far too little to hold a text.
ROW_DIGITS = 12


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


def row_digest(fields: Iterable[str]) -> str:
    """The same for copies of a text that differ in case or spacing."""
    return digest_of(sorted(" ".join(field.casefold().split()) for field in fields))[:ROW_DIGITS]


def _as_data(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
