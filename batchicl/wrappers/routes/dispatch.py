"""Sending a run's rows to a route that can serve them, and gathering the batches' results."""

import math
from collections.abc import Sequence
from dataclasses import fields

import torch
from torch import Tensor

from batchicl.protocol import Output
from batchicl.utils.progress import progress_bar
from batchicl.utils.tensors import to_device
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes.plan import Plan
from batchicl.wrappers.routes.route import Batches, PlainRoute, Route
from batchicl.wrappers.routes.rules import rope_switch
from batchicl.wrappers.text.rows import TokenRow


def run_rows(backbone: Backbone, route: Route, rows: Sequence[TokenRow], plan: Plan) -> Batches:
    """Run the rows on the route, except that those past LongRoPE's switch take the plain route."""
    switch = rope_switch(backbone.config)
    if switch is None:
        yield from route.run(rows, plan)
        return
    # Rows past the switch cannot use caches made before it, nor share a batch with shorter rows.
    short = [index for index, row in enumerate(rows) if plan.length(row) <= switch]
    long = [index for index, row in enumerate(rows) if plan.length(row) > switch]
    yield from _run_chosen(route, rows, short, plan)
    yield from _run_chosen(PlainRoute(backbone, min_width=switch + 1), rows, long, plan)


def _run_chosen(route: Route, rows: Sequence[TokenRow], chosen: Sequence[int], plan: Plan) -> Batches:
    if chosen:
        for batch, output in route.run([rows[index] for index in chosen], plan):
            yield [chosen[index] for index in batch], output


def run_rows_once(backbone: Backbone, route: Route, rows: Sequence[TokenRow], plan: Plan) -> Batches:
    """Run a plan that generated tokens cannot affect. Later steps of decoding get the first step's latents."""
    states = [row.decode_state for row in rows]
    known = [state.latents for state in states if state and state.latents is not None]
    if len(known) == len(rows):
        no_scores = torch.empty(len(rows), 0, device=backbone.device)
        yield list(range(len(rows))), Output(torch.stack(known), no_scores)
        return
    for row in rows:
        row.decode_state = None  # no later step runs this row, so the route need not keep its keys and values
    for batch, output in run_rows(backbone, route, rows, plan):
        for index, latents in zip(batch, output.latents, strict=True):
            if state := states[index]:
                state.latents = latents
        yield batch, output


def collect(batches: Batches, cells: Sequence[int], shape: tuple[int, ...], progress: bool) -> Output:
    """Put each row's results in its cell of a grid of this shape. A cell that has no row holds zeros."""
    grids: dict[str, Tensor] = {}
    with progress_bar(len(cells), "Running", "prompt", enabled=progress, leave=False) as bar:
        for batch, output in batches:
            batch_cells = to_device(torch.tensor([cells[index] for index in batch]), output.scores.device)
            for part in fields(output):
                values = getattr(output, part.name)
                if part.name not in grids:
                    grids[part.name] = values.new_zeros(math.prod(shape), *values.shape[1:])
                grids[part.name][batch_cells] = values
            bar.update(len(batch))
    return Output(**{name: grid.unflatten(0, shape) for name, grid in grids.items()})
