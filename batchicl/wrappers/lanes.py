"""Lays rows out in a batch with explicit positions and an additive attention mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from batchicl.wrappers.backbone import Backbone
from batchicl.wrappers.keyvalues import Past, Span
from batchicl.wrappers.labels import LabelTrie
from batchicl.wrappers.rules import sliding_window
from batchicl.wrappers.tokenizer import Tokens


@dataclass
class Piece:
    """Tokens to run, starting at `position`, that attend to `past` and to each other."""

    past: Sequence[Span]
    tokens: Tokens
    position: int


class Lanes:
    """A batch: one lane for each piece, or, when `together`, pieces with the same past side by side in one lane."""

    def __init__(
        self, backbone: Backbone, pieces: Sequence[Piece], labels: LabelTrie | None = None, together: bool = False
    ) -> None:
        self._backbone = backbone
        lanes = [pieces] if together else [[piece] for piece in pieces]
        label_tokens, label_depths = (labels.tokens, labels.depths) if labels else ((), [])
        width = max(sum(len(piece.tokens) + len(label_tokens) for piece in lane) for lane in lanes)
        self.past = Past([lane[0].past for lane in lanes], backbone.device)
        self.ends: list[int] = []
        # Padding attends to itself, so that no softmax is empty.
        self._sees = torch.eye(width, dtype=torch.bool).repeat(len(lanes), 1, 1)
        causal = torch.ones(width, width, dtype=torch.bool).tril()
        all_ids, all_positions = [], []
        for number, lane in enumerate(lanes):
            ids: list[int] = []
            positions: list[int] = []
            for piece in lane:
                start, end = len(ids), len(ids) + len(piece.tokens)
                ids += piece.tokens + label_tokens
                last = piece.position + len(piece.tokens) - 1
                positions += [*range(piece.position, last + 1), *(last + depth for depth in label_depths)]
                self._sees[number, start : len(ids), start:end] = causal[start : len(ids), start:end]
                if labels and label_tokens:
                    self._sees[number, end : len(ids), end : len(ids)] = labels.ancestry
                self.ends.append(number * width + end)
            all_ids.append(ids + ids[-1:] * (width - len(ids)))
            all_positions.append(positions + [0] * (width - len(ids)))
        self.input_ids, self.positions = torch.tensor(all_ids), torch.tensor(all_positions)

    def attention_mask(self) -> Any:
        """[lanes, 1, width, past + width], or one for each type of layer where a sliding window cuts in."""
        width = self.input_ids.shape[1]
        sees = torch.cat([(self.past.positions >= 0)[:, None].expand(-1, width, -1), self._sees], -1)
        window = sliding_window(self._backbone.config)
        if window is None or self.positions.max() < window:
            return self._additive(sees)
        key_positions = torch.cat([self.past.positions, self.positions], 1)
        sliding = self._additive(sees & (key_positions[:, None, :] > self.positions[:, :, None] - window))
        if getattr(self._backbone.config, "layer_types", None) is None:
            return sliding
        return {"full_attention": self._additive(sees), "sliding_attention": sliding}

    def _additive(self, sees: Tensor) -> Tensor:
        # Eager attention adds its mask, so a boolean one would be wrong there.
        dtype, device = self._backbone.dtype, self._backbone.device
        mask = torch.zeros(sees.shape, dtype=dtype, device=device)
        return mask.masked_fill_(~sees.to(device), torch.finfo(dtype).min)[:, None]
