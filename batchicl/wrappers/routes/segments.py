"""A batch without padding, whose attention is computed one short segment at a time.

The model's matrix products run over all tokens in one lane. Its calls of `scaled_dot_product_attention` are answered
here, so no mask spans the batch, and grouped heads share their keys rather than getting a copy each.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes.lanes import Lanes, Piece
from batchicl.wrappers.text.labels import LabelTrie

# Shorter segments copy their past more often; longer ones score more pairs of tokens that cannot see each other.
SEGMENT_TOKENS = 96
# Folding heads repeats the mask, which for one very long text would take too much memory.
MAX_FOLDED_TOKENS = 512


class Segments(TorchFunctionMode):
    """Stands in for `Lanes`, and for their `Past`, while it is entered. A mode acts on its own thread alone."""

    length = 0  # of the past that the model gets to see

    def __init__(self, backbone: Backbone, pieces: Sequence[Piece], labels: LabelTrie | None) -> None:
        super().__init__()
        runs = _runs(pieces, len(labels.tokens) if labels else 0)
        self._parts = [Lanes(backbone, run, labels, together=True) for run in runs]
        self._sizes = [part.input_ids.numel() for part in self._parts]
        starts = accumulate(self._sizes, initial=0)
        self.ends = [start + end for start, part in zip(starts, self._parts, strict=False) for end in part.ends]
        self.input_ids = torch.cat([part.input_ids for part in self._parts], 1)
        self.positions = torch.cat([part.positions for part in self._parts], 1)
        self._unread_mask = torch.zeros((), dtype=backbone.dtype).expand(1, 1, sum(self._sizes), sum(self._sizes))
        self._masks: dict[tuple[Lanes, int], Tensor] = {}
        self._waiting: list[tuple[int, Tensor]] = []  # the running layer's keys, then its values

    @property
    def past(self) -> "Segments":
        return self

    def attention_mask(self) -> Tensor:
        return self._unread_mask

    def before(self, layer: int, part: int, own: Tensor) -> Tensor:
        if len(self._waiting) != part:
            raise RuntimeError("The model does not attend through scaled_dot_product_attention.")
        self._waiting.append((layer, own))
        return own

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._attend if func is scaled_dot_product_attention else func)(*args, **(kwargs or {}))

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, *, scale: float | None = None, **_: Any
    ) -> Tensor:
        """[1, heads, tokens, head width]"""
        (layer, keys), (_layer, values) = self._waiting
        self._waiting = []
        if attn_mask.data_ptr() != self._unread_mask.data_ptr() or not (
            _repeats(key, keys) and _repeats(value, values)
        ):
            raise RuntimeError("The model changes its mask, keys or values between the cache and attention.")
        outputs = []
        split = (states.split(self._sizes, 2) for states in (query, keys, values))
        for part, own_query, own_keys, own_values in zip(self._parts, *split, strict=True):
            heads, tokens = own_query.shape[1:3]
            fold = heads // own_keys.shape[1] if tokens <= MAX_FOLDED_TOKENS else 1
            if (part, fold) not in self._masks:
                self._masks[part, fold] = part.attention_mask().repeat(1, 1, fold, 1)
            attended = scaled_dot_product_attention(
                own_query.reshape(1, heads // fold, fold * tokens, -1),
                part.past.before(layer, 0, own_keys),
                part.past.before(layer, 1, own_values),
                self._masks[part, fold],
                scale=scale,
                enable_gqa=True,
            )
            outputs.append(attended.reshape(1, heads, tokens, -1).transpose(1, 2))
        return torch.cat(outputs, 1).transpose(1, 2)  # laid out as the model will want it next


def _runs(pieces: Sequence[Piece], label_tokens: int) -> list[list[Piece]]:
    """Consecutive pieces with the same past, up to a segment's length."""
    runs: list[list[Piece]] = []
    room = 0
    for piece in pieces:
        size = len(piece.tokens) + label_tokens
        if size > room or piece.past != runs[-1][0].past:
            runs.append([])
            room = SEGMENT_TOKENS
        runs[-1].append(piece)
        room -= size
    return runs


def _repeats(given: Tensor, cached: Tensor) -> bool:
    """Whether the last token's heads are the cached ones, each perhaps several times."""
    repeated = cached[0, :, -1].repeat_interleave(given.shape[1] // cached.shape[1], 0)
    return torch.allclose(given[0, :, -1], repeated, rtol=0, atol=0, equal_nan=True)
