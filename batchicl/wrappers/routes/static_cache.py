"""Decoding on a CPU: each row's keys and values lie in one buffer, which a step extends rather than copies."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from batchicl.wrappers.routes.attention import AttentionOverride
from batchicl.wrappers.text.rows import DecodeState, TokenRow

SPARE_STEPS = 32


class StaticKVCache:
    """Preallocated keys and values for decoding, with one batch row for each decode state."""

    def __init__(self, states: Sequence[DecodeState]) -> None:
        """Move the states' keys and values out of their spans and into this cache."""
        self.states = list(states)
        self.capacity = max(state.length for state in states) + SPARE_STEPS
        self.layers: dict[int, list[Tensor]] = {}  # keys and values, each [batch, heads, capacity, head width]
        for layer, pair in states[0].spans[0].store.layers.items():
            self.layers[layer] = [
                cached.new_zeros(len(states), cached.shape[1], self.capacity, cached.shape[2]) for cached in pair
            ]
            for row, state in enumerate(states):
                for span in state.spans:
                    for buffer, cached in zip(self.layers[layer], span.store.layers[layer], strict=True):
                        tokens = cached[span.slots.start : span.slots.stop].transpose(0, 1)
                        buffer[row, :, span.position : span.position + len(span.slots)] = tokens
        for state in states:
            state.spans = []
            state.static_cache = self

    def arrange(self, states: Sequence[DecodeState]) -> list[int]:
        """Move the last batch rows into those that have finished, and return each one's index in `states`."""
        index_of = {state: index for index, state in enumerate(states)}
        holes = [row for row, state in enumerate(self.states[: len(states)]) if state not in index_of]
        movers = [row for row in range(len(states), len(self.states)) if self.states[row] in index_of]
        for state in set(self.states) - set(states):
            state.static_cache = None
        for hole, mover in zip(holes, movers, strict=True):
            self.states[hole] = self.states[mover]
            for buffer in (buffer for pair in self.layers.values() for buffer in pair):
                buffer[hole] = buffer[mover]
        del self.states[len(states) :]
        if max(state.length for state in states) == self.capacity:
            self.capacity += SPARE_STEPS
            for pair in self.layers.values():
                pair[:] = [pad(buffer[: len(states)], (0, 0, 0, SPARE_STEPS)) for buffer in pair]
        return [index_of[state] for state in self.states]


class Step(AttentionOverride):
    """One decoding step, which runs the newest token of each row in the order of the cache's batch rows."""

    def __init__(self, cache: StaticKVCache, rows: Sequence[TokenRow], dtype: torch.dtype) -> None:
        input_ids, positions = torch.tensor([(row.tokens[-1], len(row) - 1) for row in rows]).T[:, None].contiguous()
        super().__init__(input_ids, positions, list(range(1, len(rows) + 1)), dtype)
        self._cache = cache
        self._batch_rows = torch.arange(len(rows))
        unseen = torch.arange(max(map(len, rows))) > positions[0, :, None]
        self._mask = torch.zeros(unseen.shape, dtype=dtype).masked_fill(unseen, -torch.inf)[:, None, None]

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        rows = len(self._batch_rows)
        past = []
        for buffer, new in zip(self._cache.layers[layer], (keys, values), strict=True):
            buffer[self._batch_rows, :, self.positions[0]] = new[0].transpose(0, 1)
            past.append(buffer[:rows, :, : self._mask.shape[-1]])
        folded = query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1))  # [rows, key heads, their queries, width]
        return scaled_dot_product_attention(folded, past[0], past[1], self._mask, scale=scale).flatten(1, 2)[None]
