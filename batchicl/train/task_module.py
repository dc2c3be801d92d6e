"""What both kinds of episodes share: the tasks, and an order that ranks and resumed runs agree on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning import LightningDataModule
from torch.utils.data import DataLoader, DistributedSampler

from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData, TaskSource
from batchicl.train.synthetic_tasks import synthetic_tasks

ONE_TASK_IN = 4


class TaskModule(LightningDataModule):
    """Labelled tasks.

    Args:
        file: One labelled file to train on.
        folder: Where the task folders are. Without train_tasks, all are used, and every fourth only validates.
        train_tasks: Task folders, labelled files or data sets.
        validation_tasks: Others, which only measure. Without any, the training tasks' test rows do.
        text_columns: Of `file`.
        label_column: Of `file`.
        kind: Of `file`: classification, multi_label, generation or spans.
        instruction: For `file`, as in `fit`.
        template: For `file`, as in `fit`.
        seed: Of the episodes.
        label_separator: What stands between a row's several labels in `file`.
        label_order: Its labels from lowest to highest, if they are ratings or severities.
        synthetic: How many made-up topic tasks to train on, which need no data. As many others validate.
    """

    by_rows = False
    """Whether its one task may be trained on as a whole, rather than in few-shot episodes."""
    lone_task: TaskData | None = None
    """That task, with its held-out rows as the test rows, if the run does so."""

    def __init__(
        self,
        file: str | None = None,
        folder: str | None = None,
        train_tasks: Sequence[TaskSource | str] = (),
        validation_tasks: Sequence[TaskSource | str] = (),
        text_columns: list[str] | None = None,
        label_column: str | list[str] | None = None,
        kind: str | None = None,
        instruction: str | None = None,
        template: str | None = None,
        seed: int = 0,
        label_separator: str | None = None,
        label_order: list[Any] | None = None,
        synthetic: int = 0,
    ) -> None:
        super().__init__()
        self.seed = seed
        self.lm_identities: dict[str, Any] = {}
        """Of the LMs whose latents it reads, once it is set up."""
        if folder is not None and not Path(folder).is_dir():
            raise ValueError(f"There is no folder {folder}. Name the one with the tasks with --data.folder.")
        if folder and not train_tasks:
            names = sorted(path.parent.name for path in Path(folder).glob("*/task.json"))
            validation_tasks = validation_tasks or names[ONE_TASK_IN - 1 :: ONE_TASK_IN]
            train_tasks = [name for name in names if name not in validation_tasks]
        self.train_tasks, self.validation_tasks = (_load(tasks, folder) for tasks in (train_tasks, validation_tasks))
        self.train_tasks += synthetic_tasks(synthetic, validation=False)
        self.validation_tasks += synthetic_tasks(synthetic, validation=True)
        self.file = file
        if file:
            template = template and template.replace("\\n", "\n")
            source = TaskSource(file, None, text_columns, label_column, kind, instruction, template, label_separator)  # type: ignore[arg-type]
            self.train_tasks += _load([replace(source, label_order=label_order)], None)
        if shared := {task.name for task in self.train_tasks} & {task.name for task in self.validation_tasks}:
            raise ValueError(f"Validation needs tasks that training never sees, but both have {sorted(shared)}.")

    @property
    def has_one_task(self) -> bool:
        return len(self.train_tasks) == 1 and not self.validation_tasks

    def rows_of(self, task: TaskData) -> Rows:
        """Those that may be trained on when it is the only task. A file has no test rows of its own."""
        return Rows.join([task.train, task.test]) if self.file else task.pool()

    def loader(self, episodes: Any, epochs: int = 1, shuffle: bool = False) -> DataLoader:
        """`episodes` holds those of `epochs` epochs, one after the other."""
        trainer = self.trainer
        ranks: tuple[int, int] = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
        sampler = _EpochSampler(len(episodes) // epochs, epochs, *ranks, shuffle, self.seed)
        return DataLoader(episodes, batch_size=None, sampler=sampler)


class _EpochSampler(DistributedSampler):
    """Depends on the epoch and the rank alone, not on random state that a checkpoint would lose."""

    def __init__(self, size: int, epochs: int, ranks: int, rank: int, shuffle: bool, seed: int) -> None:
        super().__init__(range(size), ranks, rank, shuffle, seed)  # type: ignore[arg-type]
        self.size = size
        self.epochs = epochs

    def __iter__(self) -> Iterator[int]:
        # A generator, because on resuming Lightning makes the iterator before it sets the epoch.
        for index in super().__iter__():
            yield self.epoch % self.epochs * self.size + index


def _load(sources: Sequence[TaskSource | str], folder: str | None) -> list[TaskData]:
    parsed = [TaskSource.parse(source) if isinstance(source, str) else source for source in sources]
    placed = [replace(s, path=str(Path(folder).resolve() / s.path)) if folder else s for s in parsed]
    return [TaskData.load(source).in_scope().checked() for source in placed]
