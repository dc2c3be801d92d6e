"""Passes for training an adapter. They keep no cache, since each step changes the weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchicl.protocol import Query
from batchicl.utils.tensors import to_device
from batchicl.wrappers.lm import TaskLM
from batchicl.wrappers.routes.hooks import HookedForward
from batchicl.wrappers.routes.packing import PackedBatch, PackedSequence, model_mask
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.routes.route import batches_by_budget
from batchicl.wrappers.text.tokenizer import Tokens


def cue_scores(lm: TaskLM, queries: Sequence[Query]) -> Tensor:
    """Compute what `lm.run` gives with `score="at_cue"` in the zero_shot context.

    The instruction and the queries share one pass where they can, since a separate pass for the instruction is slow.
    """
    backbone = lm.engine.backbone
    head = lm.prompter.head
    rows = lm.prompter.rows([((), query.fields) for query in queries], 1)
    if not head or lm.why_not("parallel") or any(row.head != head for row in rows):
        return TaskLM(lm.engine, lm.prompter).run(queries, context="zero_shot", score="at_cue").scores
    sequences = [PackedSequence([], head, 0), *(PackedSequence([], row.block + row.tokens, len(head)) for row in rows)]
    batch = PackedBatch(backbone, sequences, together=True)
    sees = batch.sees()
    sees[:, len(head) :, : len(head)] = True
    mask = model_mask(backbone, torch.where(sees, 0.0, -torch.inf), batch.positions)
    forward = HookedForward(backbone, Plan(labels=lm.cue_scores.trie), batch.input_ids, batch.ends[1:])
    output = forward.run(attention_mask=mask, position_ids=to_device(batch.positions, backbone.device))
    return lm.cue_scores.of_labels(output.scores)


def answer_losses(lm: TaskLM, queries: Sequence[Query], answers: Sequence[Tokens]) -> Tensor:
    """[all answers' tokens] The loss in nats of each token, given its query's examples, in no particular order."""
    backbone = lm.engine.backbone
    losses = []
    prompts = [row.prefix + row.tokens for row in lm.prompter.own_rows(queries)]
    tokens = [(prompt + answer)[: lm.prompter.window] for prompt, answer in zip(prompts, answers, strict=True)]
    for batch in batches_by_budget(range(len(tokens)), lambda row: len(tokens[row]), backbone.batch_tokens):
        width = len(tokens[batch[0]])
        input_ids = torch.tensor([tokens[row] + tokens[row][-1:] * (width - len(tokens[row])) for row in batch])
        mask = _causal_mask(lm, [len(tokens[row]) for row in batch])
        ends = [
            index * width + at for index, row in enumerate(batch) for at in range(len(prompts[row]), len(tokens[row]))
        ]
        forward = HookedForward(backbone, Plan(next_token=True), input_ids, ends)
        scores = forward.run(attention_mask=mask).scores
        losses.append(-scores.gather(1, to_device(input_ids.flatten()[ends, None], scores.device))[:, 0])
    return torch.cat(losses)


def _causal_mask(lm: TaskLM, lengths: list[int]) -> Any:
    """Build a 4D causal mask if the model takes one, as transformers waits for the device to inspect a 2D mask."""
    backbone = lm.engine.backbone
    places = torch.arange(max(lengths))
    if lm.why_not("parallel"):
        return to_device((places < torch.tensor(lengths)[:, None]).long(), backbone.device)
    later = torch.full((len(places), len(places)), -torch.inf, device=backbone.device).triu(1)
    return model_mask(backbone, later.expand(len(lengths), -1, -1), places.expand(len(lengths), -1))
