"""Episodes of text, which the LM reads anew at every step."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from batchicl.data.tasks import Rows, TaskData
from batchicl.task.options import TaskOptions
from batchicl.train.task_module import TaskModule

# No run has this many epochs, so no episode comes twice.
EPOCHS = 1_000_000


@dataclass
class TextEpisode:
    options: TaskOptions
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
        self.by_rows, self.asked = self.has_one_task and shots is None, {"episodes": episodes, "queries": queries}
        episodes, queries = 32 if episodes is None else episodes, 12 if queries is None else queries
        shots = shots or ((8, 12) if self.train_tasks[0].kind.has_spans else (2, 3))
        if min(episodes, validation_episodes, queries, shots[0], max_classes - 1) < 1 or shots[0] > shots[1]:
            raise ValueError("episodes, validation_episodes, queries and shots start at 1, and max_classes at 2.")
        self.episodes, self.validation_episodes = episodes, validation_episodes
        self.shots, self.max_classes, self.queries = shots, max_classes, queries
        self.noisy_episodes, self.wrong_labels = noisy_episodes, wrong_labels

    def setup(self, stage: str) -> None:
        if several := [task.name for task in self.train_tasks + self.validation_tasks if task.kind.multilabel]:
            raise ValueError(f"{several[0]} has several labels, which --config lora trains on only as its one task.")
        for task in self.train_tasks:  # too few rows show now, not an hour into the run
            self.draw(task, "check", training=True)

    def train_dataloader(self) -> DataLoader:
        return self.loader(_Drawn(self, self.train_tasks, self.episodes * EPOCHS, training=True), EPOCHS)

    def val_dataloader(self) -> DataLoader:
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
        return TextEpisode(TaskOptions(**task.fit_options), examples, queries)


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
