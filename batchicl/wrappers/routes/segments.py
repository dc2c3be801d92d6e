"""A batch without padding, whose attention is computed one short segment at a time.

The model's matrix products run over all tokens in one lane. Its calls of `scaled_dot_product_attention` are answered
here, so no mask spans the batch, and grouped heads share their keys rather than getting a copy each.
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
SHELF_ROOM = MAX_FOLDED_TOKENS + KEYS_MULTIPLE


class Segments(AttentionOverride):
    def __init__(
        self,
        backbone: Backbone,
        pieces: Sequence[PackedSequence],
        labels: LabelTrie | None,
        shelf: PrefixKVBuffer | None = None,
    ) -> None:
        self._shelf = shelf
        runs = _runs(pieces, len(labels.tokens) if labels else 0)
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
        for part, own_query, own_keys, own_values in zip(self._parts, *split, strict=True):
            heads, tokens = own_query.shape[1:3]
            fold = heads // own_keys.shape[1] if tokens <= MAX_FOLDED_TOKENS else 1
            shelf = self._shelf if tokens <= MAX_FOLDED_TOKENS else None
            if (part, fold) not in self._masks:
                mask = part.attention_mask()
                padding = -mask.shape[-1] % KEYS_MULTIPLE if shelf else 0
                self._masks[part, fold] = pad(mask, (0, padding), value=-torch.inf).repeat(1, 1, fold, 1)
            mask, folded = self._masks[part, fold], own_query.reshape(1, heads // fold, fold * tokens, -1)
            if shelf:
                past = [
                    shelf.before(layer, at, own[0], mask.shape[-1]) for at, own in enumerate((own_keys, own_values))
                ]
                attended = kernels.attention(folded[0], past[0], past[1], mask[0, 0], scale)
            else:
                past = [part.past.before(layer, at, own) for at, own in enumerate((own_keys, own_values))]
                attended = scaled_dot_product_attention(folded, past[0], past[1], mask, scale=scale, enable_gqa=True)
            outputs.append(attended.reshape(1, heads, tokens, -1).transpose(1, 2))
        return torch.cat(outputs, 1)


def _runs(pieces: Sequence[PackedSequence], label_tokens: int) -> list[list[PackedSequence]]:
    """Consecutive pieces with the same past, up to a segment's length."""
    runs: list[list[PackedSequence]] = []
    room = 0
    for piece in pieces:
        size = len(piece.tokens) + label_tokens
        if size > room or piece.past != runs[-1][0].past:
            runs.append([])
            room = SEGMENT_TOKENS
        runs[-1].append(piece)
        room -= size
    return runs
