"""Decoding on a CPU: each row's keys and values lie in one buffer, which a step extends rather than copies."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from batchicl.wrappers.routes.attention import AttentionOverride
from batchicl.wrappers.text.rows import DecodeState, TokenRow

SPARE_STEPS = 32


class StaticKVCache:
    def __init__(self, decode_states: Sequence[DecodeState]) -> None:
        """Takes over the trails' spans."""
        self.decode_states = list(decode_states)
        self.capacity = max(decode_state.length for decode_state in decode_states) + SPARE_STEPS
        self.layers: dict[int, list[Tensor]] = {}  # keys and values, each [lanes, heads, capacity, head width]
        for layer, pair in decode_states[0].spans[0].store.layers.items():
            self.layers[layer] = [
                own.new_zeros(len(decode_states), own.shape[1], self.capacity, own.shape[2]) for own in pair
            ]
            for lane, decode_state in enumerate(decode_states):
                for span in decode_state.spans:
                    for buffer, own in zip(self.layers[layer], span.store.layers[layer], strict=True):
                        tokens = own[span.slots.start : span.slots.stop].transpose(0, 1)
                        buffer[lane, :, span.position : span.position + len(span.slots)] = tokens
        for decode_state in decode_states:
            decode_state.spans, decode_state.tape = [], self

    def lanes_of(self, decode_states: Sequence[DecodeState]) -> list[int]:
        """For each lane, which of these trails it has. The last lanes move into those of rows that have finished."""
        index_of = {decode_state: index for index, decode_state in enumerate(decode_states)}
        holes = [
            lane
            for lane, decode_state in enumerate(self.decode_states[: len(decode_states)])
            if decode_state not in index_of
        ]
        movers = [
            lane for lane in range(len(decode_states), len(self.decode_states)) if self.decode_states[lane] in index_of
        ]
        for decode_state in set(self.decode_states) - set(decode_states):
            decode_state.tape = None
        for hole, mover in zip(holes, movers, strict=True):
            self.decode_states[hole] = self.decode_states[mover]
            for buffer in (buffer for pair in self.layers.values() for buffer in pair):
                buffer[hole] = buffer[mover]
        del self.decode_states[len(decode_states) :]
        if max(decode_state.length for decode_state in decode_states) == self.capacity:
            self.capacity += SPARE_STEPS
            for pair in self.layers.values():
                pair[:] = [pad(buffer[: len(decode_states)], (0, 0, 0, SPARE_STEPS)) for buffer in pair]
        return [index_of[decode_state] for decode_state in self.decode_states]


class Step(AttentionOverride):
    """The newest token of each row, in the order of the tape's lanes."""

    def __init__(self, tape: StaticKVCache, rows: Sequence[TokenRow], dtype: torch.dtype) -> None:
        input_ids, positions = torch.tensor([(row.tokens[-1], len(row) - 1) for row in rows]).T[:, None].contiguous()
        super().__init__(input_ids, positions, list(range(1, len(rows) + 1)), dtype)
        self._tape, self._lanes = tape, torch.arange(len(rows))
        unseen = torch.arange(max(map(len, rows))) > positions[0, :, None]
        self._mask = torch.zeros(unseen.shape, dtype=dtype).masked_fill(unseen, -torch.inf)[:, None, None]

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        rows, past = len(self._lanes), []
        for buffer, own in zip(self._tape.layers[layer], (keys, values), strict=True):
            buffer[self._lanes, :, self.positions[0]] = own[0].transpose(0, 1)
            past.append(buffer[:rows, :, : self._mask.shape[-1]])
        folded = query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1))  # [rows, key heads, their queries, width]
        return scaled_dot_product_attention(folded, past[0], past[1], self._mask, scale=scale).flatten(1, 2)[None]
