"""The reader's episodes, drawn from latents that a frozen LM gives once."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from batchicl.auto import AutoBatchICL, learner_of
from batchicl.data.tasks import TaskData
from batchicl.progress import progress_bar
from batchicl.train.on_latents.banks import Bank, BankRecipe, cached_bank
from batchicl.train.on_latents.episodes import Episode, sample_episode
from batchicl.train.on_latents.synthetic import synthetic_bank
from batchicl.train.task_module import TaskModule


class LatentEpisodes(TaskModule):
    """Episodes from cached latents of labelled tasks, and from synthetic tasks.

    Args:
        recipes: Each is one pass of an LM over every task.
        episodes: How many training episodes are drawn from the tasks.
        synthetic_episodes: How many synthetic ones are added.
        validation_episodes: How many measure the result. They are synthetic if there are no tasks.
        cache: Where latents are kept between runs.
    """

    def __init__(
        self,
        recipes: Sequence[BankRecipe] = (),
        episodes: int = 0,
        synthetic_episodes: int = 0,
        validation_episodes: int = 200,
        cache: str = "runs/latents",
        **tasks: Any,
    ) -> None:
        super().__init__(**tasks)
        if episodes and not self.train_tasks:
            raise ValueError("There are no tasks. Name them with --data.file, --data.folder or --data.train_tasks.")
        if (self.train_tasks and episodes < 1) or episodes + synthetic_episodes < 1 or validation_episodes < 1:
            raise ValueError("Set episodes for tasks, or synthetic_episodes, or both; and validation_episodes.")
        if (self.train_tasks or self.validation_tasks) and not recipes:
            raise ValueError("Tasks need at least one recipe, which says how the LM reads them.")
        for task in self.train_tasks + self.validation_tasks:
            if task.kind != "classification":
                raise ValueError(f"The reader trains on classification, but {task.name} is a {task.kind} task.")
        self.validation_tasks = self.validation_tasks or [
            replace(task, train=task.test, test=task.test.first(0)) for task in self.train_tasks
        ]
        self.recipes, self.cache = recipes, Path(cache)
        self.episodes, self.synthetic_episodes = episodes, synthetic_episodes
        self.validation_episodes = validation_episodes
        self._lm_identities: dict[str, Any] = {}
        self.training: list[Episode] = []
        self.validation: list[Episode] = []

    def prepare_data(self) -> None:
        if not self.training:
            self._banks(self.validation_tasks + self.train_tasks)

    def setup(self, stage: str) -> None:
        if not self.training:
            self.training = self._draw(self._banks(self.train_tasks), self.episodes, "training")
            self.training += self._draw([], self.synthetic_episodes, "synthetic")
            self.validation = self._draw(self._banks(self.validation_tasks), self.validation_episodes, "validation")

    def fingerprint(self) -> Any:
        self.prepare_data()
        return [super().fingerprint(), self._lm_identities]

    def train_dataloader(self) -> DataLoader:
        return self.loader(self.training, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return self.loader(self.validation)

    def _banks(self, tasks: Sequence[TaskData]) -> list[Bank]:
        assert self.trainer is not None
        base_model, device = self.trainer.lightning_module.base_model, self.trainer.strategy.root_device
        load = lru_cache(maxsize=1)(lambda name: AutoBatchICL.from_pretrained(name, device=device, progress=False))
        banks = []
        with progress_bar(len(tasks) * len(self.recipes), "Reading latents", "task", enabled=True) as bar:
            for recipe, task in product(self.recipes, tasks):
                name = recipe.model or str(base_model)
                if name not in self._lm_identities:
                    self._lm_identities[name] = learner_of(load(name)).identity()
                banks.append(
                    cached_bank(task, replace(recipe, model=name), self.cache, self._lm_identities[name], load)
                )
                bar.update()
        return banks

    def _draw(self, banks: Sequence[Bank], count: int, purpose: str) -> list[Episode]:
        """From the banks in turn, or, without any, each from a new synthetic task."""
        trainer: Any = self.trainer
        views, episodes = trainer.lightning_module.aggregator.views, []
        with progress_bar(count, f"Drawing {purpose} episodes", "episode", enabled=True) as bar:
            for number in range(count):
                seed = f"{purpose} {self.seed} {number}"
                bank = banks[number % len(banks)] if banks else synthetic_bank(seed)
                episodes.append(sample_episode(views, bank, seed, complications=purpose != "validation"))
                bar.update()
        return episodes
