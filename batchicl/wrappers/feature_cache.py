"""Features that the LM gave, so that a later fit, a load or the same text again costs no pass."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

Entry = tuple[Tensor, ...]


class FeatureCache:
    """Rows of tensors, keyed by content. `TaskLM.caching` puts one to use."""

    def __init__(self, earlier: Mapping[str, Entry] | None = None, owner: object = None) -> None:
        self.rows: dict[str, Entry] = {}
        """Only those that were asked for, so nothing stays of an example that was removed."""
        self.saved: set[str] = set()
        """The keys of those that a save may hold."""
        self.earlier = earlier or {}
        self._owner = owner

    def copy(self) -> "FeatureCache":
        return FeatureCache(self.rows, self._owner)

    def bind(self, owner: object) -> None:
        """Rows hold for one LM with one set of weights. For any other, it starts empty."""
        if owner != self._owner:
            self.rows = {}
            self.saved = set()
            self.earlier = {}
            self._owner = owner

    def cached(
        self, keys: Sequence[str], compute: Callable[[list[int]], Sequence[Tensor]], saved: bool
    ) -> list[Tensor]:
        self.saved.update(keys if saved else ())
        self.rows |= {key: self.earlier[key] for key in keys if key in self.earlier}
        if missing := {key: at for at, key in enumerate(keys) if key not in self.rows}:
            self.rows |= dict(zip(missing, zip(*compute(list(missing.values())), strict=True), strict=True))
        return [torch.stack(part) for part in zip(*(self.rows[key] for key in keys), strict=True)]


def as_tensors(rows: Mapping[str, Entry]) -> dict[str, Tensor]:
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


def from_tensors(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Entry]:
    rows: dict[str, Entry] = {}
    for group in (name.removesuffix("keys") for name in tensors if name.startswith("memo.") and name.endswith("keys")):
        count = sum(name.startswith(group) for name in tensors) - 1
        parts = zip(*(tensors[f"{group}{number}"].to(device) for number in range(count)), strict=True)
        rows |= dict(zip((bytes(key).hex() for key in tensors[f"{group}keys"].tolist()), parts, strict=True))
    return rows
