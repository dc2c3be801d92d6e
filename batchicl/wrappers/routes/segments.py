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
from batchicl.wrappers.routes.keyvalues import KEYS, VALUES, PrefixKVBuffer
from batchicl.wrappers.routes.packing import PackedBatch, PackedSequence
from batchicl.wrappers.text.labels import LabelTrie

# Shorter segments copy their past more often; longer ones score more pairs of tokens that cannot see each other.
# This length, like the two sizes below, is a rough choice.
SEGMENT_TOKENS = 96
# Folding lays the query heads that share keys end to end, as one head. It repeats the mask, which for a segment of more
# tokens than this would take too much memory.
MAX_FOLDED_TOKENS = 512
# Products over a multiple of this many keys are quicker.
KEYS_MULTIPLE = 32
# A prefix buffer has room for the longest folded segment and its padding.
PREFIX_BUFFER_ROOM = MAX_FOLDED_TOKENS + KEYS_MULTIPLE


class Segments(AttentionOverride):
    """This batch packs sequences into one batch row, and computes attention for each segment separately."""

    def __init__(
        self,
        backbone: Backbone,
        sequences: Sequence[PackedSequence],
        labels: LabelTrie | None,
        prefix_buffer: PrefixKVBuffer | None = None,
    ) -> None:
        self._prefix_buffer = prefix_buffer
        # Sharing a segment changes how a sequence's attention is rounded, and int8 would magnify that change.
        runs = _runs(sequences, len(labels.tokens) if labels else 0, 0 if backbone.is_int8 else SEGMENT_TOKENS)
        self._parts = [PackedBatch(backbone, run, labels, together=True) for run in runs]
        self._sizes = [part.input_ids.numel() for part in self._parts]
        starts = accumulate(self._sizes, initial=0)
        ends = [start + end for start, part in zip(starts, self._parts, strict=False) for end in part.ends]
        input_ids = torch.cat([part.input_ids for part in self._parts], 1)
        super().__init__(input_ids, torch.cat([part.positions for part in self._parts], 1), ends, backbone.dtype)
        self._masks: dict[tuple[PackedBatch, int], Tensor] = {}

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        split = (states.split(self._sizes, 2) for states in (query, keys, values))
        outputs = [
            self._attend_in(part, layer, q, k, v, scale) for part, q, k, v in zip(self._parts, *split, strict=True)
        ]
        return torch.cat(outputs, 1)

    def _attend_in(
        self, part: PackedBatch, layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float | None
    ) -> Tensor:
        """Compute attention for the tokens of one segment, with the shapes of `attend`."""
        heads, tokens = query.shape[1:3]
        is_short = tokens <= MAX_FOLDED_TOKENS
        fold = heads // keys.shape[1] if is_short else 1
        buffer = self._prefix_buffer if is_short else None
        mask = self._mask(part, fold, pad_keys=buffer is not None)
        folded = query.reshape(1, heads // fold, fold * tokens, -1)
        if buffer:
            keys = buffer.before(layer, KEYS, keys[0], mask.shape[-1])
            values = buffer.before(layer, VALUES, values[0], mask.shape[-1])
            attended = kernels.attention(folded[0], keys, values, mask[0, 0], scale)
        else:
            keys = part.past.before(layer, KEYS, keys)
            values = part.past.before(layer, VALUES, values)
            attended = scaled_dot_product_attention(folded, keys, values, mask, scale=scale, enable_gqa=True)
        return attended.reshape(1, heads, tokens, -1).transpose(1, 2)

    def _mask(self, part: PackedBatch, fold: int, pad_keys: bool) -> Tensor:
        """Return a segment's mask, repeated for each folded head. It is built once, and serves every layer."""
        if (part, fold) not in self._masks:
            mask = part.attention_mask()
            padding = -mask.shape[-1] % KEYS_MULTIPLE if pad_keys else 0
            self._masks[part, fold] = pad(mask, (0, padding), value=-torch.inf).repeat(1, 1, fold, 1)
        return self._masks[part, fold]


def _runs(sequences: Sequence[PackedSequence], label_tokens: int, limit: int) -> list[list[PackedSequence]]:
    """Group consecutive sequences that have the same past into segments of up to `limit` tokens, or of one."""
    runs: list[list[PackedSequence]] = []
    room = 0
    for sequence in sequences:
        size = len(sequence.tokens) + label_tokens
        if size > room or sequence.past != runs[-1][0].past:
            runs.append([])
            room = limit
        runs[-1].append(sequence)
        room -= size
    return runs
