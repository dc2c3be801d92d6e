"""The rows of a feature cache as the tensors that a save holds, and back."""

from collections.abc import Mapping

import torch
from torch import Tensor

from batchicl.utils.feature_cache import Row


def as_tensors(rows: Mapping[str, Row]) -> dict[str, Tensor]:
    """Rows of the same shapes are stacked, beside their keys, which are hexadecimal."""
    groups: dict[tuple[torch.Size, ...], list[str]] = {}
    for key in sorted(rows):
        groups.setdefault(tuple(part.shape for part in rows[key]), []).append(key)
    tensors = {}
    for group, keys in enumerate(groups.values()):
        tensors[f"memo.{group}.keys"] = torch.tensor([list(bytes.fromhex(key)) for key in keys], dtype=torch.uint8)
        parts = zip(*(rows[key] for key in keys), strict=True)
        tensors |= {f"memo.{group}.{number}": torch.stack(part) for number, part in enumerate(parts)}
    return tensors


def from_tensors(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Row]:
    rows: dict[str, Row] = {}
    for group in (name.removesuffix("keys") for name in tensors if name.startswith("memo.") and name.endswith("keys")):
        count = sum(name.startswith(group) for name in tensors) - 1
        parts = zip(*(tensors[f"{group}{number}"].to(device) for number in range(count)), strict=True)
        rows |= dict(zip((bytes(key).hex() for key in tensors[f"{group}keys"].tolist()), parts, strict=True))
    return rows
