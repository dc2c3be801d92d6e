"""Text for the LM to read anew at every step: as episodes, or for a lone task as batches of its rows."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.task.spec import TaskSpec
from batchicl.train.task_module import TaskModule

# No run has this many epochs, so no episode comes twice.
EPOCHS = 1_000_000
# An epoch is one pass over the rows, or as many as make the fewest rows; or a sample, if there are more than the most.
FEWEST_ROWS, MOST_ROWS = 200, 10_000
# A step has the fewest rows, or more once that would give an epoch more steps than this.
FEWEST_ROWS_A_STEP, USUAL_STEPS = 8, 125


class RowBatch(NamedTuple):
    rows: list[int]
    """Numbers of the training rows, and after those of the held-out ones."""


def training_batches(tokens: Sequence[int], budget: int, ranks: int, asked: dict[str, int | None], seed: int) -> Any:
    """For every epoch. `tokens` has each row's length, and `budget` is the most in a step."""
    rows = min(max(len(tokens), FEWEST_ROWS), MOST_ROWS)
    rows_a_step = asked["queries"] or max(FEWEST_ROWS_A_STEP, rows / USUAL_STEPS / ranks)
    rows_a_step = max(1, min(rows_a_step, budget * len(tokens) / sum(tokens)))
    steps = asked["episodes"] or math.ceil(rows / rows_a_step)
    return _Shuffled(tuple(tokens), round(steps * rows_a_step) if asked["episodes"] else rows, steps, seed)


def validation_batches(rows: range) -> list[RowBatch]:
    return [RowBatch(list(rows[at : at + 16])) for at in range(0, len(rows), 16)]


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
    chance = random.Random(f"{plan.seed} {number}")
    count = len(plan.tokens)
    order = [row for _ in range(math.ceil(plan.rows / count)) for row in chance.sample(range(count), count)]
    totals = np.cumsum([plan.tokens[row] for row in order[: plan.rows]])
    steps = np.arange(plan.steps + 1)
    edges = np.searchsorted(totals, totals[-1] * steps / plan.steps, "right")
    # A row longer than a step's share must not leave a step empty.
    edges = np.maximum.accumulate(edges - steps).clip(0, plan.rows - plan.steps) + steps
    return [RowBatch(order[edges[step] : edges[step + 1]]) for step in range(plan.steps)]


@dataclass
class TextEpisode:
    options: TaskSpec
    examples: Rows
    queries: Rows


class TextEpisodes(TaskModule):
    """Examples and queries drawn from labelled tasks, new ones in every epoch.

    Args:
        episodes: In one epoch, over all ranks. A checkpoint is written after each epoch.
        validation_episodes: The same ones every time.
        shots: The least and the most examples of each class; for generation, in all. With null, an adapter for a
            lone task is trained on its rows, and `episodes` and `queries` then count steps and their rows.
        max_classes: A task with more gives each episode a sample of its classes.
        queries: In one episode.
        noisy_episodes: The share of training episodes in which some examples are mislabelled.
        wrong_labels: The share of their examples that are.
    """

    def __init__(
        self,
        episodes: int | None = None,
        validation_episodes: int = 16,
        shots: tuple[int, int] | None = None,
        max_classes: int = 4,
        queries: int | None = None,
        noisy_episodes: float = 0.0,
        wrong_labels: float = 0.25,
        **tasks: Any,
    ) -> None:
        super().__init__(**tasks)
        if not self.train_tasks:
            raise ValueError("There are no tasks. Name them with --data.file, --data.folder or --data.train_tasks.")
        self.by_rows = self.has_one_task and shots is None
        self.asked = {"episodes": episodes, "queries": queries}
        episodes = 32 if episodes is None else episodes
        queries = 12 if queries is None else queries
        shots = shots or ((8, 12) if self.train_tasks[0].kind.has_spans else (2, 3))
        if min(episodes, validation_episodes, queries, shots[0], max_classes - 1) < 1 or shots[0] > shots[1]:
            raise ValueError("episodes, validation_episodes, queries and shots start at 1, and max_classes at 2.")
        self.episodes = episodes
        self.validation_episodes = validation_episodes
        self.shots = shots
        self.max_classes = max_classes
        self.queries = queries
        self.noisy_episodes = noisy_episodes
        self.wrong_labels = wrong_labels
        # For a lone task, the module sets each row's length, and the most tokens in a step.
        self.tokens: Sequence[int] = ()
        self.budget = 0

    def setup(self, stage: str) -> None:
        if self.lone_task:
            return
        if several := [task.name for task in self.train_tasks + self.validation_tasks if task.kind.multilabel]:
            raise ValueError(f"{several[0]} has several labels, which --config lora trains on only as its one task.")
        for task in self.train_tasks:  # too few rows show now, not an hour into the run
            self.draw(task, "check", training=True)

    def train_dataloader(self) -> DataLoader:
        if self.lone_task:
            tokens = self.tokens[: len(self.lone_task.train)]
            ranks = self.trainer.world_size if self.trainer else 1
            return self.loader(training_batches(tokens, self.budget, ranks, self.asked, self.seed), EPOCHS)
        return self.loader(_Drawn(self, self.train_tasks, self.episodes * EPOCHS, training=True), EPOCHS)

    def val_dataloader(self) -> DataLoader:
        if self.lone_task:
            return self.loader(validation_batches(range(len(self.lone_task.train), len(self.tokens))))
        tasks = self.validation_tasks or self.train_tasks
        return self.loader(_Drawn(self, tasks, self.validation_episodes, training=False))

    def draw(self, task: TaskData, seed: str, training: bool) -> TextEpisode:
        """Examples come from the training rows. Queries are other training rows or, to validate, test rows."""
        chance = random.Random(seed)
        pool, spare = (task.grouped(rows, chance) for rows in (task.pool(), task.test))
        if task.kind.has_spans:  # the first example must have one
            first = next(at for at, spans in enumerate(pool[None].given_labels) if spans)
            pool = {None: pool[None].take([*range(first, len(pool[None])), *range(first)])}
        groups = [label for label, rows in pool.items() if (len(rows) > 1 if training else label in spare)]
        if len(groups) < (2 if task.kind.single_label else 1):
            raise ValueError(f"{task.name} has too few rows to train on: two classes need several each.")
        groups = chance.sample(groups, min(len(groups), self.max_classes))
        shots = chance.randint(*self.shots)
        counts = {label: min(shots, len(pool[label]) - training) for label in groups}
        examples = Rows.join(pool[label].first(count) for label, count in counts.items())
        if training:
            spare = {label: pool[label].take(range(count, len(pool[label]))) for label, count in counts.items()}
        queries = Rows.join(spare[label].first(-(-self.queries // len(groups))) for label in groups)
        if training and not task.kind.has_spans and chance.random() < self.noisy_episodes:
            examples = examples.mislabelled(self.wrong_labels, chance)
        return TextEpisode(task.spec, examples, queries)


@dataclass
class _Drawn:
    source: TextEpisodes
    tasks: Sequence[TaskData]
    size: int
    training: bool

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> TextEpisode:
        seed = f"{self.source.seed} {self.training} {index}"
        return self.source.draw(self.tasks[index % len(self.tasks)], seed, self.training)
