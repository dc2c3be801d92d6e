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
    bias: Tensor | None = None
    """[past tokens] Added to the attention scores."""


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
        self._biases: list[tuple[int, slice, Tensor]] = []
        # Padding attends to itself, so that no softmax is empty.
        self.sees = torch.eye(width, dtype=torch.bool).repeat(len(lanes), 1, 1)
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
                self.sees[number, start : len(ids), start:end] = causal[start : len(ids), start:end]
                if labels and label_tokens:
                    self.sees[number, end : len(ids), end : len(ids)] = labels.ancestry
                if piece.bias is not None:
                    self._biases.append((number, slice(start, len(ids)), piece.bias))
                self.ends.append(number * width + end)
            all_ids.append(ids + ids[-1:] * (width - len(ids)))
            all_positions.append(positions + [0] * (width - len(ids)))
        self.input_ids, self.positions = torch.tensor(all_ids), torch.tensor(all_positions)

    def attention_mask(self) -> Any:
        # What a lane's tokens add to their scores for its past: [lanes, width, past]
        past = torch.where(self.past.positions >= 0, 0.0, -torch.inf)[:, None].repeat(1, self.input_ids.shape[1], 1)
        for lane, tokens, bias in self._biases:
            past[lane, tokens, : len(bias)] = bias
        bias = torch.cat([past, torch.where(self.sees, 0.0, -torch.inf)], -1)
        return model_mask(self._backbone, bias, torch.cat([self.past.positions, self.positions], 1))


def model_mask(backbone: Backbone, bias: Tensor, positions: Tensor) -> Any:
    """The model's attention mask, from score offsets [lanes, width, keys] and the keys' positions [lanes, keys].

    It is additive, because eager attention would add a boolean one. Where a sliding window cuts in on a model with
    several types of layer, there is one mask for each type.
    """

    def additive(offsets: Tensor) -> Tensor:
        return offsets.to(backbone.device, backbone.dtype).clamp_min(torch.finfo(backbone.dtype).min)[:, None]

    window = sliding_window(backbone.config)
    if window is None or positions.max() < window:
        return additive(bias)
    beyond = positions[:, None, :] <= positions[:, -bias.shape[1] :, None] - window
    sliding = additive(bias.masked_fill(beyond, -torch.inf))
    if getattr(backbone.config, "layer_types", None) is None:
        return sliding
    return {"full_attention": additive(bias), "sliding_attention": sliding}
