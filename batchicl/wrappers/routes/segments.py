"""A batch without padding, whose attention is computed one short segment at a time.

The model's matrix products run over all tokens in one batch row. Its calls of `scaled_dot_product_attention` are
overridden, so no mask spans the batch, and grouped heads share their keys rather than getting a copy each.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes import kernels
from batchicl.wrappers.routes.attention import AttentionOverride
from batchicl.wrappers.routes.keyvalues import PrefixKVBuffer
from batchicl.wrappers.routes.packing import PackedBatch, PackedSequence
from batchicl.wrappers.text.labels import LabelTrie

# Shorter segments copy their past more often; longer ones score more pairs of tokens that cannot see each other.
SEGMENT_TOKENS = 96
# Folding heads repeats the mask, which for one very long text would take too much memory.
MAX_FOLDED_TOKENS = 512
# Products over a multiple of this many keys are quicker.
KEYS_MULTIPLE = 32
PREFIX_BUFFER_ROOM = MAX_FOLDED_TOKENS + KEYS_MULTIPLE


class Segments(AttentionOverride):
    """Sequences packed into one batch row, with attention computed for each segment separately."""

    def __init__(
        self,
        backbone: Backbone,
        sequences: Sequence[PackedSequence],
        labels: LabelTrie | None,
        prefix_buffer: PrefixKVBuffer | None = None,
    ) -> None:
        self._prefix_buffer = prefix_buffer
        runs = _runs(sequences, len(labels.tokens) if labels else 0)
        self._parts = [PackedBatch(backbone, run, labels, together=True) for run in runs]
        self._sizes = [part.input_ids.numel() for part in self._parts]
        starts = accumulate(self._sizes, initial=0)
        ends = [start + end for start, part in zip(starts, self._parts, strict=False) for end in part.ends]
        input_ids = torch.cat([part.input_ids for part in self._parts], 1)
        super().__init__(input_ids, torch.cat([part.positions for part in self._parts], 1), ends, backbone.dtype)
        self._masks: dict[tuple[PackedBatch, int], Tensor] = {}

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        outputs = []
        split = (states.split(self._sizes, 2) for states in (query, keys, values))
        for part, part_query, *keys_values in zip(self._parts, *split, strict=True):
            heads, tokens = part_query.shape[1:3]
            fold = heads // keys_values[0].shape[1] if tokens <= MAX_FOLDED_TOKENS else 1
            buffer = self._prefix_buffer if tokens <= MAX_FOLDED_TOKENS else None
            if (part, fold) not in self._masks:
                mask = part.attention_mask()
                padding = -mask.shape[-1] % KEYS_MULTIPLE if buffer else 0
                self._masks[part, fold] = pad(mask, (0, padding), value=-torch.inf).repeat(1, 1, fold, 1)
            mask = self._masks[part, fold]
            folded = part_query.reshape(1, heads // fold, fold * tokens, -1)
            if buffer:
                past = [buffer.before(layer, at, states[0], mask.shape[-1]) for at, states in enumerate(keys_values)]
                attended = kernels.attention(folded[0], past[0], past[1], mask[0, 0], scale)
            else:
                past = [part.past.before(layer, at, states) for at, states in enumerate(keys_values)]
                attended = scaled_dot_product_attention(folded, past[0], past[1], mask, scale=scale, enable_gqa=True)
            outputs.append(attended.reshape(1, heads, tokens, -1).transpose(1, 2))
        return torch.cat(outputs, 1)


def _runs(sequences: Sequence[PackedSequence], label_tokens: int) -> list[list[PackedSequence]]:
    """Group consecutive sequences that have the same past into segments of up to `SEGMENT_TOKENS` tokens."""
    runs: list[list[PackedSequence]] = []
    room = 0
    for sequence in sequences:
        size = len(sequence.tokens) + label_tokens
        if size > room or sequence.past != runs[-1][0].past:
            runs.append([])
            room = SEGMENT_TOKENS
        runs[-1].append(sequence)
        room -= size
    return runs
