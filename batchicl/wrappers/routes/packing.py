"""Lays rows out in a batch with explicit positions and an additive attention mask."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchicl.utils.tensors import to_device
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes.keyvalues import Past, Stretch
from batchicl.wrappers.routes.rules import sliding_window
from batchicl.wrappers.text.labels import LabelTrie
from batchicl.wrappers.text.tokenizer import Tokens


@dataclass
class PackedSequence:
    """Tokens to run, starting at `position`, that attend to `past` and to each other."""

    past: Sequence[Stretch]
    tokens: Tokens
    position: int
    bias: Tensor | None = None
    """[past tokens] Added to the attention scores, on the model's device. A batch's sequences all have one, or none."""


class PackedBatch:
    """A batch with one sequence per batch row or, if `together`, sequences with the same past packed into one.

    The host keeps a few numbers for each token. Whatever has one for each pair of tokens is built on the device.
    """

    def __init__(
        self,
        backbone: Backbone,
        sequences: Sequence[PackedSequence],
        labels: LabelTrie | None = None,
        together: bool = False,
    ) -> None:
        self._backbone = backbone
        batch_rows = [sequences] if together else [[sequence] for sequence in sequences]
        label_tokens, depths, branch_ends = (
            (labels.tokens, labels.depths, labels.branch_ends) if labels else ((), [], [])
        )
        width = max(sum(len(sequence.tokens) + len(label_tokens) for sequence in batch_row) for batch_row in batch_rows)
        self.past = Past([batch_row[0].past for batch_row in batch_rows], backbone.device)
        self.ends: list[int] = []
        self._biases = [sequence.bias for sequence in sequences if sequence.bias is not None]
        columns = array("q")  # which torch reads many times faster than lists
        for number, batch_row in enumerate(batch_rows):
            ids: list[int] = []
            positions: list[int] = []
            reaches: list[int] = []  # a token is seen from its own place up to this one, exclusive
            owners: list[int] = []  # the number of its sequence
            for sequence in batch_row:
                end = len(ids) + len(sequence.tokens)
                ids += sequence.tokens + label_tokens
                last = sequence.position + len(sequence.tokens) - 1
                positions += [*range(sequence.position, last + 1), *(last + depth for depth in depths)]
                reaches += [len(ids)] * len(sequence.tokens) + [end + branch_end for branch_end in branch_ends]
                owners += [len(self.ends)] * (len(ids) - len(owners))
                self.ends.append(number * width + end)
            padding = width - len(ids)
            reaches += range(len(ids) + 1, width + 1)  # padding attends to itself, so that no softmax is empty
            columns.fromlist(ids + ids[-1:] * padding + positions + [0] * padding + reaches + owners + [0] * padding)
        table = torch.from_numpy(np.frombuffer(columns, np.int64)).view(len(batch_rows), 4, width).transpose(0, 1)
        self.input_ids, self.positions, self._reaches, self._owners = table.contiguous()  # each [batch, width]

    def sees(self) -> Tensor:
        """[batch, width, width] Whether the row's token attends to the column's."""
        reaches = to_device(self._reaches, self._backbone.device)
        places = torch.arange(reaches.shape[1], device=reaches.device)
        return (places[:, None] < reaches[:, None]).tril_()

    def attention_mask(self) -> Any:
        device = self._backbone.device
        (batch_size, width) = self.input_ids.shape
        # What a batch row's tokens add to their scores for its past: [batch, width, past]
        if self._biases:
            past = torch.stack(self._biases).index_select(0, to_device(self._owners.flatten(), device))
            past = past.unflatten(0, (batch_size, width))
        else:
            past = torch.where(to_device(self.past.positions, device) >= 0, 0.0, -torch.inf)[:, None].expand(
                -1, width, -1
            )
        bias = torch.cat([past, torch.where(self.sees(), 0.0, -torch.inf)], -1)
        return model_mask(self._backbone, bias, torch.cat([self.past.positions, self.positions], 1))


def model_mask(backbone: Backbone, bias: Tensor, positions: Tensor) -> Any:
    """Build the model's attention mask from score offsets [batch, width, keys] and key positions [batch, keys].

    It is additive, because eager attention would add a boolean one. Where a sliding window cuts in on a model with
    several types of layer, there is one mask for each type. The offsets are on the device, and the positions on the
    host, where testing them does not wait for the device.
    """

    def additive(offsets: Tensor) -> Tensor:
        return offsets.to(backbone.dtype).clamp_min(torch.finfo(backbone.dtype).min)[:, None]

    window = sliding_window(backbone.config)
    if window is None or positions.max() < window:
        return additive(bias)
    positions = to_device(positions, bias.device)
    beyond = positions[:, None, :] <= positions[:, -bias.shape[1] :, None] - window
    sliding = additive(bias.masked_fill(beyond, -torch.inf))
    if getattr(backbone.config, "layer_types", None) is None:
        return sliding
    return {"full_attention": additive(bias), "sliding_attention": sliding}
