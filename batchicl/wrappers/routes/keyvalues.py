"""Keys and values that many rows share, and a transformers cache that serves them without keeping copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from batchicl.utils.devices import placed


@dataclass(eq=False)
class Store:
    """The keys and values of some tokens: for each layer that ran, two tensors [slots, heads, head width]."""

    layers: dict[int, tuple[Tensor, Tensor]]
    size: int


@dataclass(frozen=True)
class Span:
    """Consecutive tokens in a store."""

    store: Store
    slots: range
    position: int
    """The position id of the first."""

    def detached_from_batch(self) -> "Span":
        """A copy in a store of its own, which frees the rest of the batch."""
        part = slice(self.slots.start, self.slots.stop)
        layers = {layer: (k[part].clone(), v[part].clone()) for layer, (k, v) in self.store.layers.items()}
        return Span(Store(layers, len(self.slots)), range(len(self.slots)), self.position)


class Past:
    """The spans that each lane of a batch attends to, padded to one length."""

    def __init__(self, lanes: Sequence[Sequence[Span]], device: torch.device) -> None:
        self._lanes = lanes
        self._offsets: dict[Store, int] = {}
        total = 0
        self.length = max(sum(len(span.slots) for span in lane) for lane in lanes)
        slots, positions = [], []
        for lane in lanes:
            lane_slots: list[int] = []
            lane_positions: list[int] = []
            for span in lane:
                if span.store not in self._offsets:
                    self._offsets[span.store] = total
                    total += span.store.size
                offset = self._offsets[span.store]
                lane_slots += range(offset + span.slots.start, offset + span.slots.stop)
                lane_positions += range(span.position, span.position + len(span.slots))
            slots.append(lane_slots + [0] * (self.length - len(lane_slots)))
            positions.append(lane_positions + [-1] * (self.length - len(lane_slots)))
        self._slots = placed(torch.tensor(slots, dtype=torch.long), device)
        self.positions = torch.tensor(positions, dtype=torch.long)  # [lanes, length], with -1 for padding

    def before(self, layer: int, part: int, own: Tensor) -> Tensor:
        """Keys (part 0) or values (part 1) [lanes, heads, past + own tokens, head width]."""
        if not self.length:
            return own
        if len(self._lanes) == 1:
            past = [span.store.layers[layer][part][span.slots.start : span.slots.stop] for span in self._lanes[0]]
            return torch.cat([*past, own[0].transpose(0, 1)]).transpose(0, 1)[None]
        pool = torch.cat([store.layers[layer][part] for store in self._offsets])
        gathered = pool.index_select(0, self._slots.flatten().to(pool.device)).unflatten(0, self._slots.shape)
        return torch.cat([gathered.transpose(1, 2), own], 2)


class PastSource(Protocol):
    length: int

    def before(self, layer: int, part: int, own: Tensor) -> Tensor: ...


class _SharingLayer(DynamicLayer):
    """Gathers the past when its layer runs, so that only one layer's copy exists at a time."""

    def __init__(self, past: PastSource, index: int, kept: Store | None) -> None:
        super().__init__()
        self._past, self._index, self._kept = past, index, kept

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self._kept is not None:
            keys, values = (states.transpose(1, 2).flatten(0, 1) for states in (key_states, value_states))
            self._kept.layers[self._index] = keys, values
        return self._past.before(self._index, 0, key_states), self._past.before(self._index, 1, value_states)

    def get_seq_length(self) -> int:
        return self._past.length


def sharing_cache(config: Any, past: PastSource, kept: Store | None) -> DynamicCache:
    """A cache for one pass. The batch's own keys and values go to `kept`, slot for flattened token."""
    cache = DynamicCache(config=config)
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, DynamicLayer):
            cache.layers[index] = _SharingLayer(past, index, kept)
    return cache


class PrefixKVBuffer:
    """A long past, laid out once, with room behind it for a segment's own keys and values.

    That room is written by every pass, so only one that holds the model's lock may use it.
    """

    def __init__(self, spans: Sequence[Span], room: int) -> None:
        self.spans, self.room, self.length = list(spans), room, sum(len(span.slots) for span in spans)
        self._layers: dict[tuple[int, int], Tensor] = {}  # by layer and part: [heads, length + room, head width]

    def before(self, layer: int, part: int, own: Tensor, total: int) -> Tensor:
        """[heads, total, head width] The past, then `own` [heads, tokens, head width], then zeros."""
        if (layer, part) not in self._layers:
            past = [span.store.layers[layer][part][span.slots.start : span.slots.stop] for span in self.spans]
            with torch.inference_mode(False):  # or a later pass outside of that mode could not write to it
                self._layers[layer, part] = own.new_empty(len(own), self.length + self.room, own.shape[-1])
            self._layers[layer, part][:, : self.length] = torch.cat(past).transpose(0, 1)
        buffer, end = self._layers[layer, part], self.length + own.shape[1]
        buffer[:, self.length : end], buffer[:, end:total] = own, 0
        return buffer[:, :total]
