"""A memory of what a model made of some texts, so that it need not read any of them twice."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Row = tuple[Any, ...]
"""A row is what is known of one key, such as the tensors that hold one text's features."""


class FeatureCache:
    """A cache holds rows of features, keyed by their content. Its maker passes it to the code that is to use it."""

    def __init__(self, earlier: Mapping[str, Row] | None = None, owner: object = None) -> None:
        self.rows: dict[str, Row] = {}
        """These rows were asked for. No others are kept, so nothing stays of an example that was removed."""
        self.earlier = earlier or {}
        """These rows are known already, such as from an earlier fit. The cache never changes them."""
        self._owner = owner

    def fork(self) -> "FeatureCache":
        """Return a new cache that knows this one's rows, and keeps any further ones to itself."""
        return FeatureCache(self.rows, self._owner)

    def bind(self, owner: object) -> None:
        """Say which model is about to use the cache. Rows hold for one model only, so for another it starts empty."""
        if owner != self._owner:
            self.rows = {}
            self.earlier = {}
            self._owner = owner

    def clear(self) -> None:
        """Forget the rows that were computed, which frees their memory."""
        self.rows = {}

    def look_up(self, keys: Sequence[str], compute: Callable[[list[int]], Sequence[Row]]) -> list[Row]:
        """Return the row for each key. `compute` gets the positions of the unknown keys, and returns their rows."""
        rows = self.rows
        rows |= {key: self.earlier[key] for key in keys if key in self.earlier}
        missing = {key: position for position, key in enumerate(keys) if key not in rows}
        if missing:
            rows |= dict(zip(missing, compute(list(missing.values())), strict=True))
        return [rows[key] for key in keys]
