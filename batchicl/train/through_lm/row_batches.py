"""Batches of one task's rows, with about the same number of tokens in each."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from batchicl.train.through_lm.data import EPOCHS

# The constants are rough choices, not tuned.
# An epoch is one pass over the rows. A smaller task is repeated up to this many rows, so that it gets enough steps.
MIN_ROWS_PER_EPOCH = 200
# Of a larger task, each epoch takes a sample of this many rows, which bounds its time.
MAX_ROWS_PER_EPOCH = 10_000
# A step has this many rows, or more if an epoch would otherwise have over the usual number of steps.
MIN_ROWS_PER_STEP = 8
USUAL_STEPS = 125
# An average step has at most this many tokens, so that long rows still give a CPU many steps in its time. The memory
# plays no part, since a step that does not fit is split into passes.
MAX_STEP_TOKENS_ON_CPU = 768
MAX_STEP_TOKENS_ON_ACCELERATOR = 8192
ROWS_PER_VALIDATION_STEP = 16


class RowBatch(NamedTuple):
    """A batch names some rows of a task by their numbers."""

    rows: list[int]
    """The training rows are numbered first, and then the held-out rows."""


@dataclass(frozen=True, eq=False)
class ShuffledBatches:
    """A sequence of the training batches of all epochs, in which each epoch shuffles the rows anew."""

    tokens: tuple[int, ...]
    """Each training row has this many tokens."""
    rows_per_epoch: int
    steps_per_epoch: int
    seed: int

    def __len__(self) -> int:
        return self.steps_per_epoch * EPOCHS

    def __getitem__(self, index: int) -> RowBatch:
        epoch, step = divmod(index, self.steps_per_epoch)
        return _batches_of_epoch(self, epoch)[step]


def training_batches(
    tokens: Sequence[int], device_type: str, ranks: int, seed: int, steps: int | None, rows_per_step: float | None
) -> ShuffledBatches:
    """Plan the batches of every epoch.

    Args:
        tokens: The length of each training row.
        device_type: The kind of device that trains, such as "cpu" or "cuda".
        ranks: How many processes share the steps.
        seed: The seed of the shuffling.
        steps: How many steps an epoch has, or None for one pass over the rows.
        rows_per_step: How many rows an average step has, or None for a number that suits the task's size.
    """
    rows = min(max(len(tokens), MIN_ROWS_PER_EPOCH), MAX_ROWS_PER_EPOCH)
    if not rows_per_step:
        rows_per_step = max(MIN_ROWS_PER_STEP, rows / USUAL_STEPS / ranks)
    max_tokens = MAX_STEP_TOKENS_ON_CPU if device_type == "cpu" else MAX_STEP_TOKENS_ON_ACCELERATOR
    max_rows = max_tokens * len(tokens) / sum(tokens)
    rows_per_step = max(1, min(rows_per_step, max_rows))
    if steps:
        rows = round(steps * rows_per_step)
    else:
        steps = math.ceil(rows / rows_per_step)
    return ShuffledBatches(tuple(tokens), rows, steps, seed)


def validation_batches(rows: range) -> list[RowBatch]:
    """Split the numbers of the held-out rows into batches."""
    starts = range(0, len(rows), ROWS_PER_VALIDATION_STEP)
    return [RowBatch(list(rows[start : start + ROWS_PER_VALIDATION_STEP])) for start in starts]


@lru_cache(maxsize=1)
def _batches_of_epoch(plan: ShuffledBatches, epoch: int) -> list[RowBatch]:
    """Shuffle the rows, and cut them into steps of about equal numbers of tokens."""
    chance = random.Random(f"{plan.seed} {epoch}")
    row_count = len(plan.tokens)
    order: list[int] = []
    while len(order) < plan.rows_per_epoch:
        order += chance.sample(range(row_count), row_count)

    running_tokens = np.cumsum([plan.tokens[row] for row in order[: plan.rows_per_epoch]])
    steps = np.arange(plan.steps_per_epoch + 1)
    edges = np.searchsorted(running_tokens, running_tokens[-1] * steps / plan.steps_per_epoch, "right")
    # A row longer than a step's share must not leave a step empty, so each edge lies at least one after the last.
    extra_rows = np.maximum.accumulate(edges - steps).clip(0, plan.rows_per_epoch - plan.steps_per_epoch)
    edges = extra_rows + steps
    return [RowBatch(order[edges[step] : edges[step + 1]]) for step in range(plan.steps_per_epoch)]
