"""The episodes of a training run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from pathlib import Path

from lightning import LightningDataModule
from torch.utils.data import DataLoader

from batchicl.auto import AutoBatchICL
from batchicl.progress import progress_bar
from batchicl.task_data import TaskData, TaskSource
from batchicl.train.banks import Bank, BankRecipe, cached_bank
from batchicl.train.episodes import Episode, sample_episode
from batchicl.train.synthetic import synthetic_bank


class EpisodeData(LightningDataModule):
    """Episodes from labelled tasks and synthetic ones.

    Args:
        train_tasks: Task folders or data sets to train on.
        validation_tasks: Others, which only measure.
        folder: Where the tasks are, if they are given by name alone.
        recipes: Each is one pass of an LM over every task.
        episodes: How many training episodes are drawn from the tasks.
        synthetic_episodes: How many synthetic ones are added.
        validation_episodes: How many are drawn from the validation tasks, or are synthetic if there are none.
        cache: Where latents are kept between runs.
        seed: Of the episodes.
    """

    def __init__(
        self,
        train_tasks: Sequence[TaskSource | str] = (),
        validation_tasks: Sequence[TaskSource | str] = (),
        folder: str | None = None,
        recipes: Sequence[BankRecipe] = (),
        episodes: int = 0,
        synthetic_episodes: int = 0,
        validation_episodes: int = 200,
        cache: str = "runs/latents",
        seed: int = 0,
    ) -> None:
        super().__init__()
        if bool(train_tasks) != (episodes > 0) or episodes + synthetic_episodes < 1 or validation_episodes < 1:
            raise ValueError("Set train_tasks with episodes, or synthetic_episodes, or both; and validation_episodes.")
        if (train_tasks or validation_tasks) and not recipes:
            raise ValueError("Tasks need at least one recipe, which names the LM that reads them.")
        if folder is not None and not Path(folder).is_dir():
            raise ValueError(f"There is no folder {folder}. Name the one with the tasks with --data.folder.")
        self.train_tasks, self.validation_tasks = (_load(tasks, folder) for tasks in (train_tasks, validation_tasks))
        if shared := {task.name for task in self.train_tasks} & {task.name for task in self.validation_tasks}:
            raise ValueError(f"Validation needs tasks that training never sees, but both have {sorted(shared)}.")
        self.recipes, self.cache, self.seed = recipes, Path(cache), seed
        self.episodes, self.synthetic_episodes = episodes, synthetic_episodes
        self.validation_episodes = validation_episodes
        self.training: list[Episode] = []
        self.validation: list[Episode] = []

    def prepare_data(self) -> None:
        self._banks(self.train_tasks + self.validation_tasks)

    def setup(self, stage: str) -> None:
        if not self.training:
            self.training = self._draw(self._banks(self.train_tasks), self.episodes, "training")
            self.training += self._draw([], self.synthetic_episodes, "synthetic")
            self.validation = self._draw(self._banks(self.validation_tasks), self.validation_episodes, "validation")

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.training, batch_size=None, shuffle=True)  # type: ignore[arg-type]

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation, batch_size=None)  # type: ignore[arg-type]

    def _banks(self, tasks: Sequence[TaskData]) -> list[Bank]:
        load_model = lru_cache(maxsize=1)(lambda name: AutoBatchICL.from_pretrained(name, progress=False))
        banks = []
        with progress_bar(len(tasks) * len(self.recipes), "Reading latents", "task", enabled=True) as bar:
            for recipe, task in product(self.recipes, tasks):
                banks.append(cached_bank(task, recipe, self.cache, load_model))
                bar.update()
        return banks

    def _draw(self, banks: Sequence[Bank], count: int, purpose: str) -> list[Episode]:
        """From the banks in turn, or, without any, each from a new synthetic task."""
        episodes = []
        with progress_bar(count, f"Drawing {purpose} episodes", "episode", enabled=True) as bar:
            for number in range(count):
                seed = f"{purpose} {self.seed} {number}"
                bank = banks[number % len(banks)] if banks else synthetic_bank(seed)
                episodes.append(sample_episode(bank, seed, complications=purpose != "validation"))
                bar.update()
        return episodes


def _load(sources: Sequence[TaskSource | str], folder: str | None) -> list[TaskData]:
    parsed = [TaskSource.parse(source) if isinstance(source, str) else source for source in sources]
    tasks = [TaskData.load(replace(s, path=str(Path(folder).resolve() / s.path)) if folder else s) for s in parsed]
    for task in tasks:
        if task.kind != "classification":
            raise ValueError(f"The reader trains on classification, but {task.name} is a {task.kind} task.")
    return tasks
