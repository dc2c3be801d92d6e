"""Keys and values that many rows share, and a transformers cache that serves them without keeping copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from batchicl.utils.tensors import to_device


@dataclass(eq=False)
class Store:
    """The keys and values of some tokens: for each layer that ran, two tensors [slots, heads, head width]."""

    layers: dict[int, tuple[Tensor, Tensor]]
    size: int


@dataclass(frozen=True)
class Stretch:
    """Consecutive tokens in a store."""

    store: Store
    slots: range
    position: int
    """The position id of the first token."""

    def detached_from_batch(self) -> "Stretch":
        """Copy the span into a new store, so that the rest of the batch can be freed."""
        part = slice(self.slots.start, self.slots.stop)
        layers = {layer: (k[part].clone(), v[part].clone()) for layer, (k, v) in self.store.layers.items()}
        return Stretch(Store(layers, len(self.slots)), range(len(self.slots)), self.position)


class Past:
    """The cached spans that each batch row attends to, padded to one length."""

    def __init__(self, batch_rows: Sequence[Sequence[Stretch]], device: torch.device) -> None:
        self._batch_rows = batch_rows
        self._offsets: dict[Store, int] = {}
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
        """[batch, heads, past + new tokens, head width] The past keys (part 0) or values (part 1), then `states`."""
        if not self.length:
            return states
        if len(self._batch_rows) == 1:
            past = [span.store.layers[layer][part][span.slots.start : span.slots.stop] for span in self._batch_rows[0]]
            return torch.cat([*past, states[0].transpose(0, 1)]).transpose(0, 1)[None]
        pool = torch.cat([store.layers[layer][part] for store in self._offsets])
        gathered = pool.index_select(0, self._slots.flatten().to(pool.device)).unflatten(0, self._slots.shape)
        return torch.cat([gathered.transpose(1, 2), states], 2)


class PastSource(Protocol):
    """Whatever puts cached keys or values before a layer's new ones."""

    length: int

    def before(self, layer: int, part: int, states: Tensor) -> Tensor: ...


class _SharingLayer(DynamicLayer):
    """A cache layer that gathers the past when it runs, so that only one layer's copy exists at a time."""

    def __init__(self, past: PastSource, index: int, kept: Store | None) -> None:
        super().__init__()
        self._past = past
        self._index = index
        self._kept = kept

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self._kept is not None:
            keys, values = (states.transpose(1, 2).flatten(0, 1) for states in (key_states, value_states))
            self._kept.layers[self._index] = keys, values
        return self._past.before(self._index, 0, key_states), self._past.before(self._index, 1, value_states)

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
    """A long prefix's keys and values in one buffer, with room after them for those of a segment.

    That room is written by every pass, so only one that holds the model's lock may use it.
    """

    def __init__(self, spans: Sequence[Stretch], room: int) -> None:
        self.spans = list(spans)
        self.room = room
        self.length = sum(len(span.slots) for span in spans)
        self._layers: dict[tuple[int, int], Tensor] = {}  # by layer and part: [heads, length + room, head width]

    def before(self, layer: int, part: int, states: Tensor, total: int) -> Tensor:
        """[heads, total, head width] The prefix, then `states` [heads, tokens, head width], then zeros."""
        if (layer, part) not in self._layers:
            past = [span.store.layers[layer][part][span.slots.start : span.slots.stop] for span in self.spans]
            with torch.inference_mode(False):  # or a later pass outside of that mode could not write to it
                self._layers[layer, part] = states.new_empty(len(states), self.length + self.room, states.shape[-1])
            self._layers[layer, part][:, : self.length] = torch.cat(past).transpose(0, 1)
        buffer = self._layers[layer, part]
        end = self.length + states.shape[1]
        buffer[:, self.length : end] = states
        buffer[:, end:total] = 0
        return buffer[:, :total]
