"""What one fit got from the LM, so that the next, or a load, need not ask again."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

Row = tuple[Tensor, ...]


class FeatureCache:
    def __init__(self, earlier: Mapping[str, Row]) -> None:
        self.rows: dict[str, Row] = {}
        """Only those that this fit asked for, so nothing stays of an example that was removed."""
        self.saved: set[str] = set()
        """The keys of those that a save may hold."""
        self._earlier = earlier
        self.is_open = True

    def recalled(
        self, keys: Sequence[str], compute: Callable[[list[int]], Sequence[Tensor]], saved: bool
    ) -> list[Tensor]:
        self.saved.update(keys if saved else ())
        self.rows |= {key: self._earlier[key] for key in keys if key in self._earlier}
        if missing := [at for at, key in enumerate(keys) if key not in self.rows]:
            self.rows |= {keys[at]: row for at, row in zip(missing, zip(*compute(missing), strict=True), strict=True)}
        return [torch.stack(part) for part in zip(*(self.rows[key] for key in keys), strict=True)]

    def close(self) -> None:
        self._earlier, self.is_open = {}, False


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
