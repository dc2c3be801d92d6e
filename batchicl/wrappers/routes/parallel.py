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
# they get no more of it than this many would. It is a rough choice, with which the shipped reader was trained.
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
    """Run each query after the head and all the examples that `exclude` [queries, examples] does not hide from it."""
    excluded = torch.zeros(len(zero_shot_rows), len(examples), dtype=torch.bool) if exclude is None else exclude.cpu()
    lengths = [len(example.block) for example in examples]
    biases = _attention_biases(excluded, len(head), lengths, backbone.device)
    query_position = len(head) + max(lengths, default=0)
    rows = [_after_head(row, head) for row in zero_shot_rows]
    if not isinstance(route, PackedRoute):
        yield from _run_uncached(backbone, head, examples, rows, biases, query_position, plan)
        return
    head_row = TokenRow(head, (), ())
    route.encode([head_row, *examples])
    past = route.spans(head_row) + [route.spans(example)[-1] for example in examples]
    sequences = [PackedSequence(past, row.tokens, query_position, bias) for row, bias in zip(rows, biases, strict=True)]
    yield from route.run_sequences(rows, sequences, range(len(rows)), plan, together=True)


def _attention_biases(excluded: Tensor, head_length: int, lengths: list[int], device: torch.device) -> Tensor:
    """Return what each query adds to its attention scores, as [queries, tokens of the head and the examples]."""
    visible = (~excluded).sum(1, keepdim=True)
    damping = -(visible / ATTENTION_OF_EXAMPLES).clamp_min(1).log()
    by_example = torch.where(excluded, -torch.inf, damping)
    by_part = torch.nn.functional.pad(by_example, (1, 0)).to(device)  # the head comes first, and is not damped
    part_of_token = torch.arange(len(lengths) + 1).repeat_interleave(torch.tensor([head_length, *lengths]))
    return by_part.index_select(1, part_of_token.to(device))


def _run_uncached(
    backbone: Backbone,
    head: Tokens,
    examples: Sequence[TokenRow],
    rows: Sequence[TokenRow],
    biases: Tensor,
    query_position: int,
    plan: Plan,
) -> Batches:
    """Run one pass for each query, with the head, the examples and the query packed into one batch row."""
    example_sequences = [PackedSequence([], example.block, len(head)) for example in examples]
    context = PackedBatch(backbone, [PackedSequence([], head, 0), *example_sequences], together=True)
    within_context = context.sees()[0]
    context_length = biases.shape[1]
    for index, (row, bias) in enumerate(zip(rows, biases, strict=True)):
        query = PackedBatch(backbone, [PackedSequence([], row.tokens, query_position)], plan.labels)
        sees = torch.block_diag(within_context, query.sees()[0])
        sees[len(head) :, : len(head)] = True
        offsets = torch.where(sees, 0.0, -torch.inf)
        offsets[context_length:, :context_length] = bias
        positions = torch.cat([context.positions, query.positions], 1)
        input_ids = torch.cat([context.input_ids, query.input_ids], 1)
        forward = HookedForward(backbone, plan, input_ids, [context_length + len(row.tokens)], [row])
        mask = model_mask(backbone, offsets[None], positions)
        yield [index], forward.run(attention_mask=mask, position_ids=positions.to(backbone.device))


def _after_head(row: TokenRow, head: Tokens) -> TokenRow:
    """Split the row so that `tokens` has the query's whole cue, since the examples come between it and the head."""
    whole = row.prefix + row.tokens
    latest_start = len(row.prefix) if row.prefix else len(whole) - 1
    start = min(len(common_prefix([whole, head])), latest_start)

    return replace(row, head=head, block=(), tokens=whole[start:], decode_state=None)
