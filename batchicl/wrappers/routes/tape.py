"""Decoding on a CPU: each row's keys and values lie in one buffer, which a step extends rather than copies."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from batchicl.wrappers.routes.attending import Attending
from batchicl.wrappers.text.rows import TokenRow, Trail

SPARE_STEPS = 32


class Tape:
    def __init__(self, trails: Sequence[Trail]) -> None:
        """Takes over the trails' spans."""
        self.trails = list(trails)
        self.capacity = max(trail.length for trail in trails) + SPARE_STEPS
        self.layers: dict[int, list[Tensor]] = {}  # keys and values, each [lanes, heads, capacity, head width]
        for layer, pair in trails[0].spans[0].store.layers.items():
            self.layers[layer] = [own.new_zeros(len(trails), own.shape[1], self.capacity, own.shape[2]) for own in pair]
            for lane, trail in enumerate(trails):
                for span in trail.spans:
                    for buffer, own in zip(self.layers[layer], span.store.layers[layer], strict=True):
                        tokens = own[span.slots.start : span.slots.stop].transpose(0, 1)
                        buffer[lane, :, span.position : span.position + len(span.slots)] = tokens
        for trail in trails:
            trail.spans, trail.tape = [], self

    def lanes_of(self, trails: Sequence[Trail]) -> list[int]:
        """For each lane, which of these trails it has. The last lanes move into those of rows that have finished."""
        index_of = {trail: index for index, trail in enumerate(trails)}
        holes = [lane for lane, trail in enumerate(self.trails[: len(trails)]) if trail not in index_of]
        movers = [lane for lane in range(len(trails), len(self.trails)) if self.trails[lane] in index_of]
        for trail in set(self.trails) - set(trails):
            trail.tape = None
        for hole, mover in zip(holes, movers, strict=True):
            self.trails[hole] = self.trails[mover]
            for buffer in (buffer for pair in self.layers.values() for buffer in pair):
                buffer[hole] = buffer[mover]
        del self.trails[len(trails) :]
        if max(trail.length for trail in trails) == self.capacity:
            self.capacity += SPARE_STEPS
            for pair in self.layers.values():
                pair[:] = [pad(buffer[: len(trails)], (0, 0, 0, SPARE_STEPS)) for buffer in pair]
        return [index_of[trail] for trail in self.trails]


class Step(Attending):
    """The newest token of each row, in the order of the tape's lanes."""

    def __init__(self, tape: Tape, rows: Sequence[TokenRow], dtype: torch.dtype) -> None:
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
