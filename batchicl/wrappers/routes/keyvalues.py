"""Keys and values that many rows share, and a transformers cache that serves them without keeping copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from batchicl.utils.tensors import to_device

# A layer's cache has two parts. Their numbers appear in the names of saved tensors.
KEYS = 0
VALUES = 1


@dataclass(eq=False)
class Store:
    """A store holds some tokens' keys and values: for each layer that ran, two tensors [slots, heads, head width]."""

    layers: dict[int, tuple[Tensor, Tensor]]
    size: int


@dataclass(frozen=True)
class Stretch:
    """A stretch is a span of consecutive tokens in a store."""

    store: Store
    slots: range
    position: int
    """The first token has this position id."""

    def states(self, layer: int, part: int) -> Tensor:
        """Return a view [tokens, heads, head width] of the span's keys or values at a layer."""
        return self.store.layers[layer][part][self.slots.start : self.slots.stop]

    def detached_from_batch(self) -> "Stretch":
        """Copy the span into a new store, so that the rest of the batch can be freed."""
        part = slice(self.slots.start, self.slots.stop)
        layers = {layer: (k[part].clone(), v[part].clone()) for layer, (k, v) in self.store.layers.items()}
        return Stretch(Store(layers, len(self.slots)), range(len(self.slots)), self.position)


class Past:
    """A past holds the cached spans that each batch row attends to, padded to one length."""

    def __init__(self, batch_rows: Sequence[Sequence[Stretch]], device: torch.device) -> None:
        self._batch_rows = batch_rows
        self._offsets: dict[Store, int] = {}  # where each store starts once all are joined
        total = 0
        self.length = max(sum(len(span.slots) for span in spans) for spans in batch_rows)
        slots, positions = [], []
        for spans in batch_rows:
            row_slots: list[int] = []
            row_positions: list[int] = []
            for span in spans:
                if span.store not in self._offsets:
                    self._offsets[span.store] = total
                    total += span.store.size
                offset = self._offsets[span.store]
                row_slots += range(offset + span.slots.start, offset + span.slots.stop)
                row_positions += range(span.position, span.position + len(span.slots))
            slots.append(row_slots + [0] * (self.length - len(row_slots)))
            positions.append(row_positions + [-1] * (self.length - len(row_slots)))
        self._slots = to_device(torch.tensor(slots, dtype=torch.long), device)
        self.positions = torch.tensor(positions, dtype=torch.long)  # [batch, length], with -1 for padding

    def before(self, layer: int, part: int, states: Tensor) -> Tensor:
        """Return the past keys or values followed by `states`, as [batch, heads, past + new tokens, head width]."""
        if not self.length:
            return states
        if len(self._batch_rows) == 1:
            past = [span.states(layer, part) for span in self._batch_rows[0]]
            return torch.cat([*past, states[0].transpose(0, 1)]).transpose(0, 1)[None]
        pool = torch.cat([store.layers[layer][part] for store in self._offsets])
        gathered = pool.index_select(0, self._slots.flatten().to(pool.device)).unflatten(0, self._slots.shape)
        return torch.cat([gathered.transpose(1, 2), states], 2)


class PastSource(Protocol):
    """A source of the past puts cached keys or values before a layer's new ones."""

    length: int

    def before(self, layer: int, part: int, states: Tensor) -> Tensor: ...


class _SharingLayer(DynamicLayer):
    """This cache layer gathers the past when it runs, so that only one layer's copy exists at a time."""

    def __init__(self, past: PastSource, index: int, kept: Store | None) -> None:
        super().__init__()
        self._past = past
        self._index = index
        self._kept = kept

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self._kept is not None:
            keys, values = (states.transpose(1, 2).flatten(0, 1) for states in (key_states, value_states))
            self._kept.layers[self._index] = keys, values
        return self._past.before(self._index, KEYS, key_states), self._past.before(self._index, VALUES, value_states)

    def get_seq_length(self) -> int:
        return self._past.length


def sharing_cache(config: Any, past: PastSource, kept: Store | None) -> DynamicCache:
    """Build a cache for one pass. The batch's new keys and values go to `kept`, one slot per flattened token."""
    cache = DynamicCache(config=config)
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, DynamicLayer):
            cache.layers[index] = _SharingLayer(past, index, kept)
    return cache


class PrefixKVBuffer:
    """This buffer holds a long prefix's keys and values, with room after them for those of a segment.

    Every pass writes to that room, so only a pass that holds the model's lock may use the buffer.
    """

    def __init__(self, spans: Sequence[Stretch], room: int) -> None:
        self.spans = list(spans)
        self.room = room
        self.length = sum(len(span.slots) for span in spans)
        self._layers: dict[tuple[int, int], Tensor] = {}  # by layer and part: [heads, length + room, head width]

    def before(self, layer: int, part: int, states: Tensor, total: int) -> Tensor:
        """Return the prefix, then `states` [heads, tokens, head width], then zeros, as [heads, total, head width]."""
        if (layer, part) not in self._layers:
            past = [span.states(layer, part) for span in self.spans]
            with torch.inference_mode(False):  # or a later pass outside of that mode could not write to it
                self._layers[layer, part] = states.new_empty(len(states), self.length + self.room, states.shape[-1])
            self._layers[layer, part][:, : self.length] = torch.cat(past).transpose(0, 1)
        buffer = self._layers[layer, part]
        end = self.length + states.shape[1]
        buffer[:, self.length : end] = states
        buffer[:, end:total] = 0
        return buffer[:, :total]
