"""Few-shot episodes of text, which the LM reads anew at every step."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.task.spec import TaskSpec
from batchicl.train.task_module import NO_TASKS, TaskModule

# No run has this many epochs, so no episode comes twice.
EPOCHS = 1_000_000
# These defaults keep an epoch short and an episode's memory small. They are rough choices, not tuned.
DEFAULT_EPISODES = 32
DEFAULT_QUERIES = 12
DEFAULT_SHOTS = (2, 3)
# Where a trainer counts steps, an epoch has this many episodes. A round number of steps then ends with a validation.
EPISODES_BETWEEN_VALIDATIONS = 50
# For spans, the shots are all the examples of an episode, and not those of each class.
DEFAULT_SHOTS_FOR_SPANS = (8, 12)


@dataclass
class TextEpisode:
    """An episode has a task's wording, examples to fit on, and queries to answer."""

    options: TaskSpec
    examples: Rows
    queries: Rows

    def to(self, *args: Any, **kwargs: Any) -> "TextEpisode":
        """Return the episode, which holds no tensors. Without this method, Lightning would search it for some."""
        return self


class TextEpisodes(TaskModule):
    """A data module that draws examples and queries from labelled tasks, new ones in every epoch.

    Args:
        dataset: The task to train on: a labelled file, a task folder, the name of a data set, a `DataFrame`, a
            `Dataset` or a `DatasetDict`. A list or a dict of those stands for several tasks.
        episodes: How many episodes an epoch has over all ranks: by default 32, or up to 50 under `max_steps`.
        validation_episodes: How many episodes measure the result. They are the same every time.
        shots: The least and the most examples of each class, by default 2 and 3. For generation and spans they count
            all the examples, and for spans the default is 8 and 12.
        max_classes: The most classes in an episode. A task with more gives each episode a sample of its classes.
        queries: How many queries an episode has, by default 12.
        noisy_episodes: The share of the training episodes in which some examples are mislabelled.
        wrong_labels: The share of the examples that are mislabelled in such an episode.
        **tasks: How the tasks are read and worded: `text_columns`, `label_column`, `label_separator`, `label_order`,
            `kind`, `instruction` and `template`. `validation_dataset` has other tasks to validate on, and `seed`
            settles the episodes.

    Example:
        >>> data = TextEpisodes("examples/tickets_training.csv", instruction="Classify the ticket by topic.")
    """

    def __init__(
        self,
        dataset: Any = None,
        episodes: int | None = None,
        validation_episodes: int = 16,
        shots: tuple[int, int] | None = None,
        max_classes: int = 4,
        queries: int | None = None,
        noisy_episodes: float = 0.0,
        wrong_labels: float = 0.25,
        **tasks: Any,
    ) -> None:
        super().__init__(dataset=dataset, **tasks)
        if not self.train_tasks:
            raise ValueError(NO_TASKS)
        default_shots = DEFAULT_SHOTS_FOR_SPANS if self.train_tasks[0].kind.has_spans else DEFAULT_SHOTS
        self.episodes = DEFAULT_EPISODES if episodes is None else episodes
        self._has_default_episodes = episodes is None
        self.validation_episodes = validation_episodes
        self.shots = shots or default_shots
        self.max_classes = max_classes
        self.queries = DEFAULT_QUERIES if queries is None else queries
        self.noisy_episodes = noisy_episodes
        self.wrong_labels = wrong_labels
        least_shots, most_shots = self.shots
        smallest_count = min(self.episodes, validation_episodes, self.queries, least_shots)
        if smallest_count < 1 or max_classes < 2 or least_shots > most_shots:
            raise ValueError("episodes, validation_episodes, queries and shots start at 1, and max_classes at 2.")

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.prepare_batches()

    def prepare_batches(self) -> None:
        """Check that every task can give episodes, so that a fault shows now and not an hour into the run."""
        for task in self.train_tasks + self.validation_tasks:
            if task.kind.multilabel:
                raise ValueError(f"{task.name} has several labels, which --config lora trains on only as its one task.")
        for task in self.train_tasks:
            self.draw(task, "check", training=True)

    def train_dataloader(self) -> Any:
        episodes = self.episodes
        trainer = self.trainer
        if trainer is not None and trainer.max_steps > 0 and self._has_default_episodes:
            # Lightning validates only after a whole epoch, so a short run must be one.
            in_run = trainer.max_steps * trainer.accumulate_grad_batches * trainer.world_size
            episodes = min(EPISODES_BETWEEN_VALIDATIONS, in_run)
        return self.loader(_DrawnEpisodes(self, self.train_tasks, episodes * EPOCHS, training=True), EPOCHS)

    def val_dataloader(self) -> Any:
        tasks = self.validation_tasks or self.train_tasks
        return self.loader(_DrawnEpisodes(self, tasks, self.validation_episodes, training=False))

    def draw(self, task: TaskData, seed: str, training: bool) -> TextEpisode:
        """Draw an episode. Its examples are training rows. Its queries are others or, to validate, test rows."""
        chance = random.Random(seed)
        # The rows are grouped by class. A task without classes has one group, whose key is None.
        pool = task.grouped(task.pool(), chance)
        test = task.grouped(task.test, chance)
        if task.kind.has_spans:
            pool = {None: _starting_with_a_span(pool[None])}
        if training:
            labels = [label for label, rows in pool.items() if len(rows) > 1]
        else:
            labels = [label for label in pool if label in test]
        if len(labels) < (2 if task.kind.single_label else 1):
            raise ValueError(f"{task.name} has too few rows to train on: two classes need several each.")

        labels = chance.sample(labels, min(len(labels), self.max_classes))
        shots = chance.randint(*self.shots)
        queries_per_class = math.ceil(self.queries / len(labels))
        example_parts = []
        query_parts = []
        for label in labels:
            rows = pool[label]
            if training:
                count = min(shots, len(rows) - 1)  # One row is left to be a query.
                candidates = rows.take(range(count, len(rows)))
            else:
                count = shots
                candidates = test[label]
            example_parts.append(rows.first(count))
            query_parts.append(candidates.first(queries_per_class))

        examples = Rows.join(example_parts)
        if training and not task.kind.has_spans and chance.random() < self.noisy_episodes:
            examples = examples.mislabelled(self.wrong_labels, chance)
        return TextEpisode(task.spec, examples, Rows.join(query_parts))


def _starting_with_a_span(rows: Rows) -> Rows:
    """Rotate the rows until the first has a span, so that even a single example shows one."""
    first = next(row for row, spans in enumerate(rows.given_labels) if spans)
    return rows.take([*range(first, len(rows)), *range(first)])


@dataclass
class _DrawnEpisodes:
    """A sequence of episodes, from the tasks in turn. Each is drawn when it is asked for, seeded by its index."""

    source: TextEpisodes
    tasks: Sequence[TaskData]
    size: int
    training: bool

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> TextEpisode:
        seed = f"{self.source.seed} {self.training} {index}"
        return self.source.draw(self.tasks[index % len(self.tasks)], seed, self.training)
