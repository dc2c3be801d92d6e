"""The parallel context: one pass of the query, attending to examples that all start at the same position."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes.hooks import HookedForward
from batchicl.wrappers.routes.packed import PackedRoute
from batchicl.wrappers.routes.packing import PackedBatch, PackedSequence, model_mask
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.routes.route import Batches, Route
from batchicl.wrappers.text.rows import TokenRow
from batchicl.wrappers.text.tokenizer import Tokens, common_prefix

# Many examples at the same positions would draw attention away from the instruction and the query, so together
# they get no more of it than this many would.
ATTENTION_OF_EXAMPLES = 8


def run_parallel(
    backbone: Backbone,
    route: Route,
    head: Tokens,
    examples: Sequence[TokenRow],
    exclude: Tensor | None,
    zero_shot_rows: Sequence[TokenRow],
    plan: Plan,
) -> Batches:
    excluded = torch.zeros(len(zero_shot_rows), len(examples), dtype=torch.bool) if exclude is None else exclude.cpu()
    visible = (~excluded).sum(1, keepdim=True)
    by_example = torch.where(excluded, -torch.inf, -(visible / ATTENTION_OF_EXAMPLES).clamp_min(1).log())
    lengths = [len(example.block) for example in examples]
    by_part = torch.nn.functional.pad(by_example, (1, 0)).to(backbone.device)  # [rows, the head and the examples]
    parts = torch.arange(len(examples) + 1).repeat_interleave(torch.tensor([len(head), *lengths]))
    biases = by_part.index_select(1, parts.to(backbone.device))  # [rows, head and example tokens]
    start = len(head) + max(lengths, default=0)
    rows = [_after_head(row, head) for row in zero_shot_rows]

    if isinstance(route, PackedRoute):
        route.encode([TokenRow(head, (), ()), *examples])
        past = route.spans(TokenRow(head, (), ())) + [route.spans(example)[-1] for example in examples]
        sequences = [PackedSequence(past, row.tokens, start, bias) for row, bias in zip(rows, biases, strict=True)]
        yield from route.run_sequences(rows, sequences, range(len(rows)), plan, together=True)
        return
    # With no cache, the head, the examples and the query are packed into one batch row.
    sequences = [PackedSequence([], head, 0), *(PackedSequence([], example.block, len(head)) for example in examples)]
    context = PackedBatch(backbone, sequences, together=True)
    within_context = context.sees()[0]
    for index, (row, bias) in enumerate(zip(rows, biases, strict=True)):
        query = PackedBatch(backbone, [PackedSequence([], row.tokens, start)], plan.labels)
        sees = torch.block_diag(within_context, query.sees()[0])
        sees[len(head) :, : len(head)] = True
        offsets = torch.where(sees, 0.0, -torch.inf)
        offsets[len(bias) :, : len(bias)] = bias
        positions = torch.cat([context.positions, query.positions], 1)
        input_ids = torch.cat([context.input_ids, query.input_ids], 1)
        forward = HookedForward(backbone, plan, input_ids, [len(bias) + len(row.tokens)], [row])
        mask = model_mask(backbone, offsets[None], positions)
        yield [index], forward.run(attention_mask=mask, position_ids=positions.to(backbone.device))


def _after_head(row: TokenRow, head: Tokens) -> TokenRow:
    """Split the row so that `tokens` has the query's whole cue, since the examples come between it and the head."""
    whole = row.prefix + row.tokens
    start = min(len(common_prefix([whole, head])), len(row.prefix) or len(whole) - 1)
    return replace(row, head=head, block=(), tokens=whole[start:], decode_state=None)
