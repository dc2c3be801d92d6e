"""The layout of rows in a batch, with explicit positions and an additive attention mask."""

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
    """A sequence is some tokens to run, starting at `position`, that attend to `past` and to each other."""

    past: Sequence[Stretch]
    tokens: Tokens
    position: int
    bias: Tensor | None = None
    """These offsets [past tokens], on the model's device, are added to the attention scores for the past.

    Either all of a batch's sequences have a bias, or none has.
    """


class PackedBatch:
    """A batch has one sequence in each batch row or, if `together`, sequences with the same past in a single row.

    The host keeps a few numbers for each token. Anything with a number for each pair of tokens is built on the device.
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
        label_count = len(labels.tokens) if labels else 0
        width = max(sum(len(sequence.tokens) + label_count for sequence in batch_row) for batch_row in batch_rows)
        self.past = Past([batch_row[0].past for batch_row in batch_rows], backbone.device)
        self.ends: list[int] = []
        """Each sequence's own tokens end at this index of `input_ids.flatten()`, where its label tokens start."""
        self._biases = [sequence.bias for sequence in sequences if sequence.bias is not None]
        numbers = array("q")  # torch reads an array many times faster than lists
        for row_number, batch_row in enumerate(batch_rows):
            for column in self._lay_out(batch_row, labels, row_number, width):
                numbers.fromlist(column)
        table = torch.from_numpy(np.frombuffer(numbers, np.int64)).view(len(batch_rows), 4, width).transpose(0, 1)
        self.input_ids, self.positions, self._reaches, self._owners = table.contiguous()  # each [batch, width]

    def _lay_out(
        self, batch_row: Sequence[PackedSequence], labels: LabelTrie | None, row_number: int, width: int
    ) -> tuple[list[int], ...]:
        """Return the ids, positions, reaches and owners of one batch row's tokens, and add its sequences to `ends`.

        A token is seen from its own place up to its reach, exclusive. Its owner is the number of its sequence.
        """
        label_tokens = labels.tokens if labels else ()
        depths = labels.depths if labels else []
        branch_ends = labels.branch_ends if labels else []
        ids: list[int] = []
        positions: list[int] = []
        reaches: list[int] = []
        owners: list[int] = []
        for sequence in batch_row:
            end = len(ids) + len(sequence.tokens)
            ids += sequence.tokens + label_tokens
            last_position = sequence.position + len(sequence.tokens) - 1
            positions += range(sequence.position, last_position + 1)
            positions += [last_position + depth for depth in depths]
            reaches += [len(ids)] * len(sequence.tokens)
            reaches += [end + branch_end for branch_end in branch_ends]
            owners += [len(self.ends)] * (len(ids) - len(owners))
            self.ends.append(row_number * width + end)
        padding = width - len(ids)
        reaches += range(len(ids) + 1, width + 1)  # padding attends to itself, so that no softmax is empty
        return ids + ids[-1:] * padding, positions + [0] * padding, reaches, owners + [0] * padding

    def sees(self) -> Tensor:
        """Return a boolean tensor [batch, width, width] that says whether a row's token attends to a column's."""
        reaches = to_device(self._reaches, self._backbone.device)
        places = torch.arange(reaches.shape[1], device=reaches.device)
        return (places[:, None] < reaches[:, None]).tril_()

    def attention_mask(self) -> Any:
        """Return the model's attention mask, over the past and then the batch's own tokens."""
        within_batch = torch.where(self.sees(), 0.0, -torch.inf)
        bias = torch.cat([self._past_bias(), within_batch], -1)
        return model_mask(self._backbone, bias, torch.cat([self.past.positions, self.positions], 1))

    def _past_bias(self) -> Tensor:
        """Return what each token adds to its attention scores for the past, as [batch, width, past]."""
        device = self._backbone.device
        batch_size, width = self.input_ids.shape
        if self._biases:
            by_token = torch.stack(self._biases).index_select(0, to_device(self._owners.flatten(), device))
            return by_token.unflatten(0, (batch_size, width))
        is_real = to_device(self.past.positions, device) >= 0  # padding has the position -1
        return torch.where(is_real, 0.0, -torch.inf)[:, None].expand(-1, width, -1)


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
    query_positions = positions[:, -bias.shape[1] :, None]
    beyond = positions[:, None, :] <= query_positions - window

    sliding = additive(bias.masked_fill(beyond, -torch.inf))
    if getattr(backbone.config, "layer_types", None) is None:
        return sliding
    return {"full_attention": additive(bias), "sliding_attention": sliding}
