"""Passes for training an adapter. They keep no cache, since each step changes the weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchicl.protocol import Query
from batchicl.utils.devices import placed
from batchicl.wrappers.lm import TaskLM
from batchicl.wrappers.routes.hooks import HookedForward
from batchicl.wrappers.routes.packing import PackedBatch, PackedSequence, model_mask
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.routes.route import batches_by_budget
from batchicl.wrappers.text.tokenizer import Tokens


def cue_scores(lm: TaskLM, queries: Sequence[Query]) -> Tensor:
    """What `lm.run` gives with `score="at_cue"` in the zero_shot context.

    The instruction and all the queries share one pass where they can: a pass for it alone took a third of a step.
    """
    backbone, head = lm.engine.backbone, lm.prompter.head
    rows = lm.prompter.rows([((), query.fields) for query in queries], 1)
    if not head or lm.why_not("parallel") or any(row.head != head for row in rows):
        return TaskLM(lm.engine, lm.prompter).run(queries, context="zero_shot", score="at_cue").scores
    pieces = [PackedSequence([], head, 0), *(PackedSequence([], row.block + row.tokens, len(head)) for row in rows)]
    lane = PackedBatch(backbone, pieces, together=True)
    sees = lane.sees()
    sees[:, len(head) :, : len(head)] = True
    mask = model_mask(backbone, torch.where(sees, 0.0, -torch.inf), lane.positions)
    tapped = HookedForward(backbone, Plan(labels=lm.cue_scores.trie), lane.input_ids, lane.ends[1:])
    output = tapped.run(attention_mask=mask, position_ids=placed(lane.positions, backbone.device))
    return lm.cue_scores.of_labels(output.scores)


def answer_losses(lm: TaskLM, queries: Sequence[Query], answers: Sequence[Tokens]) -> Tensor:
    """[all answers' tokens] In nats, behind each query's own examples, in no particular order."""
    backbone, losses = lm.engine.backbone, []
    prompts = [row.prefix + row.tokens for row in lm.prompter.own_rows(queries)]
    wholes = [(prompt + answer)[: lm.prompter.window] for prompt, answer in zip(prompts, answers, strict=True)]
    for batch in batches_by_budget(range(len(wholes)), lambda row: len(wholes[row]), backbone.batch_tokens):
        width = len(wholes[batch[0]])
        input_ids = torch.tensor([wholes[row] + wholes[row][-1:] * (width - len(wholes[row])) for row in batch])
        mask = _causal_mask(lm, [len(wholes[row]) for row in batch])
        ends = [
            lane * width + at for lane, row in enumerate(batch) for at in range(len(prompts[row]), len(wholes[row]))
        ]
        tapped = HookedForward(backbone, Plan(next_token=True), input_ids, ends)
        scores = tapped.run(attention_mask=mask).scores
        losses.append(-scores.gather(1, placed(input_ids.flatten()[ends, None], scores.device))[:, 0])
    return torch.cat(losses)


def _causal_mask(lm: TaskLM, lengths: list[int]) -> Any:
    """Ready-made where the model takes that, since transformers waits for the device to inspect a mask of padding."""
    backbone, places = lm.engine.backbone, torch.arange(max(lengths))
    if lm.why_not("parallel"):
        return placed((places < torch.tensor(lengths)[:, None]).long(), backbone.device)
    later = torch.full((len(places), len(places)), -torch.inf, device=backbone.device).triu(1)
    return model_mask(backbone, later.expand(len(lengths), -1, -1), places.expand(len(lengths), -1))
