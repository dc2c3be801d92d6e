"""Splitting a step's rows into passes of the LM that fit in memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from batchicl.train.through_lm.objectives import Objective
from batchicl.wrappers.model import memory
from batchicl.wrappers.model.activations import ActivationCount, activation_limit
from batchicl.wrappers.training import checkpointed

Result = TypeVar("Result")


class Splitter:
    """A splitter runs rows in passes, and remembers the sizes at which a pass did not fit.

    A pass does not fit if its activations exceed `activation_limit`, or if the device runs out of memory. Counting them
    as they arise needs no formula for each architecture and attention kernel, and stops a Mac or a CPU before it swaps.

    Args:
        max_tokens: The most tokens in a pass of several rows, or None to start from the LM's `batch_tokens`.
        checkpointing: Whether every pass checkpoints the LM's blocks. Otherwise only rows that need it do.
    """

    def __init__(self, max_tokens: int | None = None, checkpointing: bool = False) -> None:
        self.max_tokens = max_tokens
        self.checkpointed_from = 0 if checkpointing else math.inf
        """A pass is checkpointed if it has a row of at least this many tokens."""

    def run(self, objective: Objective, rows: list[int], work: Callable[[list[int]], Result]) -> Iterator[Result]:
        """Yield the result of `work` for each pass. Every row is in exactly one of the passes that succeed.

        The work may be cut short and tried again, so it must change nothing until it returns.
        """
        limit = activation_limit(objective.backbone)
        waiting = objective.passes(rows, self.max_tokens)
        while waiting:
            result = memory.attempt(partial(self._run_pass, objective, waiting[0], work, limit))
            if result is None:
                self._make_room([objective.pass_tokens[row] for row in waiting[0]])
                waiting = objective.passes([row for part in waiting for row in part], self.max_tokens)
            else:
                del waiting[0]
                yield result

    def _run_pass(
        self, objective: Objective, rows: list[int], work: Callable[[list[int]], Result], limit: float
    ) -> Result:
        backbone = objective.backbone
        with memory.without_swapping(backbone.device), ExitStack() as contexts:
            if max(objective.pass_tokens[row] for row in rows) >= self.checkpointed_from:
                contexts.enter_context(checkpointed(backbone))
                if len(rows) == 1:
                    limit = math.inf  # No pass needs less, so only the device may refuse this one.
            contexts.enter_context(ActivationCount(backbone.model, limit))
            return work(rows)

    def _make_room(self, row_tokens: list[int]) -> None:
        """Take the next way of saving memory, after a pass with rows of these lengths did not fit."""
        tokens = sum(row_tokens)
        if len(row_tokens) > 1:
            self.max_tokens = max(1, tokens // 2)
        elif tokens < self.checkpointed_from:
            self.checkpointed_from = tokens
        else:
            raise MemoryError(
                f"One row of {tokens:,} tokens does not fit in memory, even with gradient checkpointing. "
                "Shorten the longest texts, close other programs that use the device, or train a smaller model."
            )
