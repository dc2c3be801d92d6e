"""Passes for training an adapter. They keep no cache, since each step changes the weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from batchicl.protocol import Query
from batchicl.utils.tensors import to_device
from batchicl.wrappers.lm import TaskLM
from batchicl.wrappers.model.backbone import Backbone, without_cudnn_attention
from batchicl.wrappers.routes.hooks import HookedForward
from batchicl.wrappers.routes.packing import PackedBatch, PackedSequence, model_mask
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.routes.route import PlainRoute, batches_by_budget, padded
from batchicl.wrappers.text.rows import TokenRow
from batchicl.wrappers.text.tokenizer import Tokens


@contextmanager
def checkpointed(backbone: Backbone) -> Iterator[None]:
    """Make each block save only its input within this context, and run again in the backward pass."""
    # Only `forward` is wrapped, so the hooks that read and write latents do not run again.
    own_forwards = [vars(block).get("forward") for block in backbone.blocks]  # accelerate sets such methods
    with backbone.borrowed():  # A block must be without dropout when it runs again, too.
        for block in backbone.blocks:
            block.forward = partial(checkpoint, without_cudnn_attention()(block.forward), use_reentrant=False)
        try:
            yield
        finally:
            for block, forward in zip(backbone.blocks, own_forwards, strict=True):
                del block.forward
                if forward:
                    block.forward = forward


def shares_instruction(lm: TaskLM, row: TokenRow) -> bool:
    """Return whether `cue_scores` can run this row behind one copy of the instruction, together with others."""
    return bool(row.head) and row.head == lm.prompter.head and not lm.why_not("parallel")


def cue_scores(lm: TaskLM, queries: Sequence[Query]) -> Tensor:
    """Compute what `lm.run` gives with `score="at_cue"` in the zero_shot context.

    The instruction and the queries share one pass where they can, since a separate pass for the instruction is slow.
    """
    backbone = lm.engine.backbone
    head = lm.prompter.head
    rows = lm.prompter.rows([((), query.fields) for query in queries], 1)
    if not all(shares_instruction(lm, row) for row in rows):
        uncached = TaskLM(lm.engine, lm.prompter)
        uncached.route = PlainRoute(backbone)  # A checkpointed block could not fill a cache twice.
        return uncached.run(queries, context="zero_shot", score="at_cue").scores
    query_sequences = [PackedSequence([], row.block + row.tokens, len(head)) for row in rows]
    batch = PackedBatch(backbone, [PackedSequence([], head, 0), *query_sequences], together=True)
    sees = batch.sees()
    sees[:, len(head) :, : len(head)] = True  # every query sees the instruction
    mask = model_mask(backbone, torch.where(sees, 0.0, -torch.inf), batch.positions)
    forward = HookedForward(backbone, Plan(labels=lm.cue_scores.trie), batch.input_ids, batch.ends[1:])
    output = forward.run(attention_mask=mask, position_ids=to_device(batch.positions, backbone.device))
    return lm.cue_scores.of_labels(output.scores)


def answer_losses(lm: TaskLM, queries: Sequence[Query], answers: Sequence[Tokens]) -> Tensor:
    """Return the loss in nats of every answer's tokens, given its query's examples, flat and in no particular order."""
    backbone = lm.engine.backbone
    prompts = [row.prefix + row.tokens for row in lm.prompter.own_rows(queries)]
    wholes = [(prompt + answer)[: lm.prompter.window] for prompt, answer in zip(prompts, answers, strict=True)]
    losses = []
    for batch in batches_by_budget(range(len(wholes)), lambda row: len(wholes[row]), backbone.batch_tokens):
        width = len(wholes[batch[0]])  # the longest row comes first
        input_ids = torch.tensor([padded(wholes[row], width) for row in batch])
        mask = _causal_mask(lm, [len(wholes[row]) for row in batch])
        # Each answer token counts as the end of a row, so that the pass predicts it from the token before.
        answer_places: list[int] = []
        for index, row in enumerate(batch):
            answer_places += range(index * width + len(prompts[row]), index * width + len(wholes[row]))
        forward = HookedForward(backbone, Plan(next_token=True), input_ids, answer_places)
        log_probabilities = forward.run(attention_mask=mask).scores
        answer_tokens = to_device(input_ids.flatten()[answer_places, None], log_probabilities.device)
        losses.append(-log_probabilities.gather(1, answer_tokens)[:, 0])
    return torch.cat(losses)


def _causal_mask(lm: TaskLM, lengths: list[int]) -> Any:
    """Build a 4D causal mask if the model takes one, as transformers waits for the device to inspect a 2D mask."""
    backbone = lm.engine.backbone
    places = torch.arange(max(lengths))
    if lm.why_not("parallel"):
        return to_device((places < torch.tensor(lengths)[:, None]).long(), backbone.device)
    later = torch.full((len(places), len(places)), -torch.inf, device=backbone.device).triu(1)
    return model_mask(backbone, later.expand(len(lengths), -1, -1), places.expand(len(lengths), -1))
