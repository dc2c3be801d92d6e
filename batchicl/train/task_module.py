"""The base class of the data modules, with the tasks, and an order that ranks and resumed runs agree on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning import LightningDataModule
from torch.utils.data import DataLoader, DistributedSampler

from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData, TaskSource
from batchicl.task.spec import TaskSpec
from batchicl.train.base_module import AggregatorModule
from batchicl.train.synthetic_tasks import synthetic_tasks

# Of the tasks in a folder, one in this many only validates. It is a rough choice, not tuned.
ONE_TASK_IN = 4
NO_TASKS = "There are no tasks. Name them with --data.file, --data.folder or --data.train_tasks."


class TaskModule(LightningDataModule):
    """A data module that loads labelled tasks. Its subclasses turn them into batches.

    Args:
        file: One labelled file to train on.
        folder: Where the task folders are. Without train_tasks, all are used, and every fourth only validates.
        train_tasks: The task folders, labelled files or data sets to train on.
        validation_tasks: Other tasks, which only measure the result. Without any, the training tasks' test rows do.
        text_columns: The text columns of `file`.
        label_column: The label column of `file`.
        kind: The kind of task in `file`: classification, multi_label, generation or spans.
        instruction: The instruction for `file`, as in `fit`.
        template: The template for `file`, as in `fit`.
        seed: The seed from which the episodes are drawn.
        label_separator: What stands between a row's several labels in `file`.
        label_order: The labels of `file` from lowest to highest, if they are ratings or severities.
        synthetic: How many made-up topic tasks to train on, which need no data. As many others validate.
    """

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
        self.file = file
        self.seed = seed
        self.lm_identities: dict[str, Any] = {}
        """Once the data module is set up, this identifies each LM whose latents it reads."""
        self._has_met_module = False

        if folder is not None and not Path(folder).is_dir():
            raise ValueError(f"There is no folder {folder}. Name the one with the tasks with --data.folder.")
        if folder and not train_tasks:
            names = sorted(path.parent.name for path in Path(folder).glob("*/task.json"))
            validation_tasks = validation_tasks or names[ONE_TASK_IN - 1 :: ONE_TASK_IN]
            train_tasks = [name for name in names if name not in validation_tasks]
        self.train_tasks = [_load(source, folder) for source in train_tasks]
        self.validation_tasks = [_load(source, folder) for source in validation_tasks]
        self.train_tasks += synthetic_tasks(synthetic, validation=False)
        self.validation_tasks += synthetic_tasks(synthetic, validation=True)
        if file:
            source = TaskSource(
                path=file,
                fields=text_columns,
                label=label_column,
                kind=kind,  # type: ignore[arg-type]
                instruction=instruction,
                template=template and template.replace("\\n", "\n"),
                label_separator=label_separator,
                label_order=label_order,
            )
            self.train_tasks.append(_load(source))

        shared = {task.name for task in self.train_tasks} & {task.name for task in self.validation_tasks}
        if shared:
            raise ValueError(f"Validation needs tasks that training never sees, but both have {sorted(shared)}.")

    @property
    def module(self) -> Any:
        """Return the module that the trainer trains on these data, or None outside a trainer."""
        return self.trainer.lightning_module if self.trainer else None

    @property
    def has_one_task(self) -> bool:
        """Say whether one task serves both to train and to validate."""
        return len(self.train_tasks) == 1 and not self.validation_tasks

    def prepare_data(self) -> None:
        self._meet_module()

    def setup(self, stage: str) -> None:
        self._meet_module()

    def _meet_module(self) -> None:
        """Check that the module trains on these data, and give a single task the wording of the module's start."""
        module = self.module
        if self._has_met_module or not isinstance(module, AggregatorModule):
            return
        if not isinstance(self, module.data_class):
            wanted = module.data_class.__name__
            raise ValueError(f"{type(module).__name__} trains on {wanted}, not {type(self).__name__}.")
        start = module.saved_start()
        if start and self.has_one_task:
            self.train_tasks = [self.train_tasks[0].for_saved(start.config.task)]
        self._has_met_module = True

    def usable_rows(self, task: TaskData) -> Rows:
        """Return the rows that may be trained on if `task` is the only one. A file has no test rows of its own."""
        if self.file:
            return Rows.join([task.train, task.test])
        return task.pool()

    def trained_rows(self) -> Rows:
        """Return the rows that shape the trained weights, and so could not judge them later."""
        return Rows.join(task.train for task in self.train_tasks)

    def describe_validation(self) -> str:
        """Return a few words that say what the result is measured on."""
        return "validation episodes"

    def wording_to_save(self) -> TaskSpec | None:
        """Return the task's wording if there is one task to train on. The trained weights are saved with it."""
        if len(self.train_tasks) != 1:
            return None
        (task,) = self.train_tasks
        return task.task(task.train).saved_spec()

    def loader(self, episodes: Any, epochs: int = 1, shuffle: bool = False) -> DataLoader:
        """Return a loader of this rank's episodes. The sequence `episodes` holds `epochs` epochs, one after another."""
        ranks = self.trainer.world_size if self.trainer else 1
        rank = self.trainer.global_rank if self.trainer else 0
        sampler = _EpochSampler(len(episodes) // epochs, epochs, ranks, rank, shuffle, self.seed)
        return DataLoader(episodes, batch_size=None, sampler=sampler)


class _EpochSampler(DistributedSampler):
    """A sampler whose order depends on the epoch and the rank alone, not on random state that a checkpoint loses."""

    def __init__(self, size: int, epochs: int, ranks: int, rank: int, shuffle: bool, seed: int) -> None:
        super().__init__(range(size), ranks, rank, shuffle, seed)  # type: ignore[arg-type]
        self.size = size
        self.epochs = epochs

    def __iter__(self) -> Iterator[int]:
        # This is a generator because, on resuming, Lightning makes the iterator before it sets the epoch.
        for index in super().__iter__():
            first_of_epoch = self.epoch % self.epochs * self.size
            yield first_of_epoch + index


def _load(source: TaskSource | str, folder: str | None = None) -> TaskData:
    """Load and check a task, whose path starts from `folder` if that is given."""
    if isinstance(source, str):
        source = TaskSource.parse(source)
    if folder:
        source = replace(source, path=str(Path(folder).resolve() / source.path))
    return TaskData.load(source).in_scope().checked()
