"""The base class of the data modules, with the tasks, and an order that ranks and resumed runs agree on."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning import LightningDataModule, Trainer
from torch.utils.data import DistributedSampler

from batchicl.data.in_memory import is_table
from batchicl.data.reading import split_source
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData, TaskSource, load_tasks
from batchicl.task.spec import TaskSpec
from batchicl.train.base_module import AggregatorModule
from batchicl.train.synthetic_tasks import synthetic_tasks

# Of the tasks in a folder, one in this many only validates. It is a rough choice, not tuned.
ONE_TASK_IN = 4
NO_TASKS = "There are no tasks. Pass a data set, or name them with --data.file, --data.folder or --data.train_tasks."


class TaskModule(LightningDataModule):
    """A data module that loads labelled tasks. Its subclasses turn them into batches.

    Args:
        dataset: The task to train on: a labelled file, a task folder, the name of a data set, a `DataFrame`, a
            `Dataset` or a `DatasetDict`. A list or a dict of those stands for several tasks.
        file: One labelled file to train on.
        folder: Where the task folders are. Without train_tasks, all are used, and every fourth only validates.
        train_tasks: The task folders, labelled files or data sets to train on.
        validation_tasks: Other tasks, which only measure the result. Without any, the training tasks' test rows do.
        text_columns: The text columns. This and the next six settings are for `dataset`, `file` and
            `validation_dataset`.
        label_column: The label column.
        kind: The kind of task: classification, multi_label, generation or spans.
        instruction: The instruction, as in `fit`.
        template: The template, as in `fit`.
        label_separator: What stands between a row's several labels.
        label_order: The labels from lowest to highest, if they are ratings or severities.
        validation_dataset: Further tasks that only measure the result, in any form that `dataset` takes.
        seed: The seed from which the episodes are drawn.
        synthetic: How many made-up topic tasks to train on, which need no data. As many others validate.
    """

    def __init__(
        self,
        dataset: Any = None,
        file: str | None = None,
        folder: str | None = None,
        train_tasks: Sequence[TaskSource | str] = (),
        validation_tasks: Sequence[TaskSource | str] = (),
        text_columns: list[str] | None = None,
        label_column: str | list[str] | None = None,
        kind: str | None = None,
        instruction: str | None = None,
        template: str | None = None,
        label_separator: str | None = None,
        label_order: list[Any] | None = None,
        validation_dataset: Any = None,
        seed: int = 0,
        synthetic: int = 0,
    ) -> None:
        super().__init__()
        self.file = file
        self._is_one_table = bool(file) or _is_one_table(dataset)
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
        settings: dict[str, Any] = {
            "fields": [text_columns] if isinstance(text_columns, str) else text_columns,
            "label": label_column,
            "kind": kind,
            "instruction": instruction,
            "template": template and template.replace("\\n", "\n"),
            "label_separator": label_separator,
            "label_order": label_order,
        }
        if file:
            self.train_tasks += map(_checked, load_tasks(TaskSource(os.fspath(file)), **settings))
        if dataset is not None:
            self.train_tasks += map(_checked, load_tasks(dataset, **settings))
        if validation_dataset is not None:
            self.validation_tasks += map(_checked, load_tasks(validation_dataset, "the validation data", **settings))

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
        if self.has_one_task:
            self.train_tasks = [self.train_tasks[0].for_saved(module.wording)]
        self._has_met_module = True

    def usable_rows(self, task: TaskData) -> Rows:
        """Return the rows that may be trained on if `task` is the only one. A table has no test rows of its own."""
        if self._is_one_table:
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

    def loader(self, episodes: Any, epochs: int = 1, shuffle: bool = False) -> Any:
        """Return a loader of this rank's episodes. The sequence `episodes` holds `epochs` epochs, one after another."""
        return _Loader(episodes, epochs, shuffle, self.seed, self.trainer)


class _Loader:
    """A loader whose order depends on the epoch and the rank alone, not on random state that a checkpoint loses.

    It is no `DataLoader`, for which Lightning would ask for workers, though an episode is cheap to draw.
    """

    def __init__(self, episodes: Any, epochs: int, shuffle: bool, seed: int, trainer: Trainer | None) -> None:
        self._episodes = episodes
        self._epochs = epochs
        self._epoch_size = len(episodes) // epochs
        self._trainer = trainer
        ranks = trainer.world_size if trainer else 1
        rank = trainer.global_rank if trainer else 0
        indices: Any = range(self._epoch_size)
        self._order: DistributedSampler[int] = DistributedSampler(indices, ranks, rank, shuffle, seed)

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Any]:
        # This is a generator because, on resuming, Lightning makes the iterator before it knows the epoch. The trainer
        # is asked, since the epoch that Lightning gives to samplers is one too high once a run of `max_steps` resumes.
        epoch = self._trainer.current_epoch if self._trainer else 0
        self._order.set_epoch(epoch)
        first_of_epoch = epoch % self._epochs * self._epoch_size
        for index in self._order:
            yield self._episodes[first_of_epoch + index]


def _load(source: TaskSource | str, folder: str | None = None) -> TaskData:
    """Load and check a task, whose path starts from `folder` if that is given."""
    if isinstance(source, str):
        source = TaskSource.parse(source)
    if folder:
        source = replace(source, path=str(Path(folder).resolve() / source.path))
    return _checked(TaskData.load(source))


def _checked(task: TaskData) -> TaskData:
    return task.in_scope().checked()


def _is_one_table(dataset: Any) -> bool:
    """Tell whether a data set is one table, in memory or in a file, and so has no test rows of its own."""
    if isinstance(dataset, TaskSource):
        dataset = dataset.path
    if isinstance(dataset, str | os.PathLike):
        name, _ = split_source(os.fspath(dataset))
        return os.path.isfile(name)
    return is_table(dataset)
