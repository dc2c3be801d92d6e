"""The prompts that a run needs for its queries and context, and their rows of tokens."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from batchicl.protocol import Context, Query
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.text.prompter import Prompter, Shots
from batchicl.wrappers.text.rows import DecodeState, TokenRow

Prompt = tuple[int, Shots | None]
"""A prompt is a query's number and the examples before it. None stands for the query's own `shots`."""


class PromptGrid(NamedTuple):
    """A grid holds the prompts of a run, and says where their results go."""

    prompts: list[Prompt]
    cells: list[int]
    """Each prompt's results go in this cell of the flattened grid. An excluded cell has no prompt."""
    shape: tuple[int, ...]
    """The shape is [queries, examples] in the one_shot context, and [queries] in the others."""


def prompt_grid(
    prompter: Prompter,
    queries: Sequence[Query],
    context: Context,
    examples: Sequence[int] | None,
    exclude: Tensor | None,
) -> PromptGrid:
    """Return the prompts to run: one for each query or, in the one_shot context, for each pair that is not excluded."""
    columns: Sequence[Shots | None]
    if context == "sequential" and any(query.shots is not None for query in queries):
        columns = [None]
    else:
        columns = _shots(prompter, context, examples)
    wanted = torch.ones(len(queries), len(columns), dtype=torch.bool)
    if context == "one_shot" and exclude is not None:
        wanted = wanted & ~exclude.cpu()
    pairs = wanted.nonzero().tolist()
    if not pairs:
        raise ValueError("There is nothing to run: no queries, or every example is excluded.")
    return PromptGrid(
        prompts=[(query, columns[column]) for query, column in pairs],
        cells=[query * len(columns) + column for query, column in pairs],
        shape=(len(queries), len(columns)) if context == "one_shot" else (len(queries),),
    )


def cached_starts(prompter: Prompter, context: Context, examples: Sequence[int] | None) -> list[TokenRow]:
    """Return the starts of prompts that a context caches, as rows without a query."""
    if context == "parallel":
        return [prompter.bare(example) for example in _indices(prompter, examples)]
    return [prompter.shared(shots) for shots in _shots(prompter, context, examples)]


def token_rows(
    prompter: Prompter, queries: Sequence[Query], prompts: Sequence[Prompt], plan: Plan, call: Hashable
) -> list[TokenRow]:
    """Return a row for each prompt, with the tokens that its query has generated.

    While decoding, a row continues the matching run of the step before. Runs match if they have the same place in
    their step, the same `call`, and the same read and write. This function counts the run in each query.
    """
    written_at = (plan.write.layers, plan.write.last_tokens) if plan.write else None
    description = call, plan.read, written_at
    states = [_decode_state(queries[number], (shots, description)) for number, shots in prompts]
    tokenised = [state.prompt for state in states if state and state.prompt]
    if len(tokenised) < len(prompts):
        tokenised = _tokenise(prompter, queries, prompts, plan)

    rows = []
    for prompt_row, state, (number, shots) in zip(tokenised, states, prompts, strict=True):
        query = queries[number]
        if plan.read and plan.read.fields and len(query.fields) > 1:
            prompt_row.fields = prompter.field_tokens(shots or (), query.fields, prompt_row)
        tokens = prompt_row.tokens + query.generated[: plan.generated]
        rows.append(replace(prompt_row, tokens=tokens, query=number, decode_state=state))
        if state:
            state.prompt = prompt_row
    for query in queries:
        query.runs_this_step += 1
    return rows


def _tokenise(prompter: Prompter, queries: Sequence[Query], prompts: Sequence[Prompt], plan: Plan) -> list[TokenRow]:
    pairs = [(shots, queries[number].fields) for number, shots in prompts if shots is not None]
    if not pairs:
        return prompter.own_rows(queries)
    last_tokens = max((tap.last_tokens for tap in plan.taps), default=1)
    return prompter.rows(pairs, last_tokens)


def _decode_state(query: Query, description: Hashable) -> DecodeState | None:
    """Return the state of the described run, which is new in the first step, or None if the query is not decoding."""
    if query.decode_states is None:
        return None
    return query.decode_states.setdefault((query.runs_this_step, description), DecodeState())


def _shots(prompter: Prompter, context: Context, examples: Sequence[int] | None) -> list[Shots]:
    """Return the examples that are written before a query, for each of its prompts."""
    if context == "one_shot":
        return [(example,) for example in _indices(prompter, examples)]
    if context == "sequential":
        return [prompter.fitting(tuple(_indices(prompter, examples)))]
    return [()]


def _indices(prompter: Prompter, examples: Sequence[int] | None) -> Sequence[int]:
    """Return the chosen examples' indices as plain integers, or all indices if none are chosen."""
    return range(len(prompter.shots)) if examples is None else [int(example) for example in examples]
