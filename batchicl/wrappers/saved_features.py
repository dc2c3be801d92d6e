"""The rows of a feature cache as the tensors that a save holds, and back."""

from collections.abc import Mapping

import torch
from torch import Tensor

from batchicl.utils.feature_cache import Row


def as_tensors(rows: Mapping[str, Row]) -> dict[str, Tensor]:
    """Stack rows of the same shapes into groups of tensors, each with its rows' hexadecimal keys as bytes."""
    keys_by_shapes: dict[tuple[torch.Size, ...], list[str]] = {}
    for key in sorted(rows):
        shapes = tuple(part.shape for part in rows[key])
        keys_by_shapes.setdefault(shapes, []).append(key)
    tensors = {}
    for group, keys in enumerate(keys_by_shapes.values()):
        tensors[f"memo.{group}.keys"] = torch.tensor([list(bytes.fromhex(key)) for key in keys], dtype=torch.uint8)
        parts = zip(*(rows[key] for key in keys), strict=True)
        for number, part in enumerate(parts):
            tensors[f"memo.{group}.{number}"] = torch.stack(part)
    return tensors


def from_tensors(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Row]:
    """Return the rows that `as_tensors` stacked, on a device. Tensors with other names are ignored."""
    rows: dict[str, Row] = {}
    prefixes = [name.removesuffix("keys") for name in tensors if name.startswith("memo.") and name.endswith("keys")]
    for prefix in prefixes:
        keys = [bytes(key).hex() for key in tensors[f"{prefix}keys"].tolist()]
        part_count = sum(name.startswith(prefix) for name in tensors) - 1  # the keys are not a part
        parts = [tensors[f"{prefix}{number}"].to(device) for number in range(part_count)]
        rows.update(zip(keys, zip(*parts, strict=True), strict=True))
    return rows
