"""The rows of one task as batches of about equally many tokens, in a number of steps that suits them."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from lightning import LightningDataModule
from torch.utils.data import DataLoader

from batchicl.data.tasks import TaskData
from batchicl.train.through_lm.data import EPOCHS, TextEpisodes

# An epoch is one pass over the rows, or as many as make the fewest rows; or a sample, if there are more than the most.
FEWEST_ROWS, MOST_ROWS = 200, 10_000
# A step has the fewest rows, or more once that would give an epoch more steps than this.
FEWEST_ROWS_A_STEP, USUAL_STEPS = 8, 125


class RowBatch(NamedTuple):
    rows: list[int]
    """Numbers of the training rows, and after those of the held-out ones."""


class RowBatches(LightningDataModule):
    """The module sets `tokens`, which is each row's length, and `budget`, which is the most in a step."""

    def __init__(self, source: TextEpisodes, task: TaskData) -> None:
        super().__init__()
        self.source, self.task = source, task
        self.tokens: Sequence[int] = ()
        self.budget = 0

    def fingerprint(self) -> Any:
        return self.source.fingerprint()

    def train_dataloader(self) -> DataLoader:
        tokens, asked = np.array(self.tokens[: len(self.task.train)]), self.source.asked
        rows = min(max(len(tokens), FEWEST_ROWS), MOST_ROWS)
        ranks = self.trainer.world_size if self.trainer else 1
        rows_a_step = asked.get("queries") or max(FEWEST_ROWS_A_STEP, rows / USUAL_STEPS / ranks)
        rows_a_step = max(1, min(rows_a_step, self.budget / tokens.mean()))
        steps = asked.get("episodes") or math.ceil(rows / rows_a_step)
        rows = round(steps * rows_a_step) if asked.get("episodes") else rows
        return self.source.loader(_Shuffled(tuple(tokens), rows, steps, self.source.seed), EPOCHS, trainer=self.trainer)

    def val_dataloader(self) -> DataLoader:
        start = len(self.task.train)
        batches = [list(range(at, min(at + 16, len(self.tokens)))) for at in range(start, len(self.tokens), 16)]
        return self.source.loader(list(map(RowBatch, batches)), trainer=self.trainer)


@dataclass(frozen=True, eq=False)
class _Shuffled:
    tokens: tuple[int, ...]
    rows: int
    steps: int
    seed: int

    def __len__(self) -> int:
        return self.steps * EPOCHS

    def __getitem__(self, index: int) -> RowBatch:
        return _epoch(self, index // self.steps)[index % self.steps]


@lru_cache(maxsize=1)
def _epoch(plan: _Shuffled, number: int) -> list[RowBatch]:
    chance, count = random.Random(f"{plan.seed} {number}"), len(plan.tokens)
    order = [row for _ in range(math.ceil(plan.rows / count)) for row in chance.sample(range(count), count)]
    totals = np.cumsum([plan.tokens[row] for row in order[: plan.rows]])
    steps = np.arange(plan.steps + 1)
    edges = np.searchsorted(totals, totals[-1] * steps / plan.steps, "right")
    # A row longer than a step's share must not leave a step empty.
    edges = np.maximum.accumulate(edges - steps).clip(0, plan.rows - plan.steps) + steps
    return [RowBatch(order[edges[step] : edges[step + 1]]) for step in range(plan.steps)]
