"""The reader's episodes, drawn from latents that a frozen LM gives once."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from batchicl.auto import AutoBatchICL, learner_of
from batchicl.data.tasks import TaskData
from batchicl.train.on_latents.banks import Bank, BankRecipe, cached_bank
from batchicl.train.on_latents.episodes import Episode, Varied, sample_episode
from batchicl.train.on_latents.pairs import derived_pairs
from batchicl.train.on_latents.synthetic import synthetic_bank
from batchicl.train.task_module import TaskModule
from batchicl.utils.progress import progress_bar

EPISODES, RECIPE = 320, BankRecipe(shots=2, rows=256)


class LatentEpisodes(TaskModule):
    """Episodes from cached latents of labelled tasks, and from synthetic tasks.

    Args:
        recipes: Each is one pass of an LM over every task. Without any, a lone task is read as `fit` would.
        episodes: How many training episodes are drawn from the tasks. With 0, a number that suits them.
        synthetic_episodes: How many synthetic ones are added.
        validation_episodes: How many measure the result. They are synthetic if there are no tasks.
        cache: Where latents are kept between runs.
        varied: The share of the training episodes in which, each epoch, some views are made better or worse.
    """

    def __init__(
        self,
        recipes: Sequence[BankRecipe] = (),
        episodes: int = 0,
        synthetic_episodes: int = 0,
        validation_episodes: int = 200,
        cache: str = "runs/latents",
        varied: float = 0.0,
        **tasks: Any,
    ) -> None:
        super().__init__(**tasks)
        self.by_rows, self.asked_episodes = self.has_one_task and not recipes and not synthetic_episodes, episodes
        episodes, recipes = episodes or EPISODES * bool(self.train_tasks), recipes or [RECIPE]
        if min(episodes, synthetic_episodes) < 0 or validation_episodes < 1:
            raise ValueError("episodes and synthetic_episodes start at 0, and validation_episodes at 1.")
        if not self.train_tasks and (episodes or not synthetic_episodes):
            raise ValueError("There are no tasks. Name them with --data.file, --data.folder or --data.train_tasks.")
        for task in self.train_tasks + self.validation_tasks:
            if not task.kind.single_label:
                raise ValueError(
                    f"The reader trains on classification, but {task.name} is a {task.kind} task. Use --config lora."
                )
        self.validation_tasks = self.validation_tasks or [
            replace(task, train=task.test, test=task.test.first(0)) for task in self.train_tasks
        ]
        self.recipes, self.cache, self.varied = recipes, Path(cache), varied
        self.episodes, self.synthetic_episodes = episodes, synthetic_episodes
        self.validation_episodes = validation_episodes
        self._lm_identities: dict[str, Any] = {}
        self.training: list[Episode] = []
        self.validation: list[Episode] = []

    def prepare_data(self) -> None:
        if not self.training:
            self._banks(self.validation_tasks)
            self._banks(self.train_tasks, derive=True)

    def setup(self, stage: str) -> None:
        if not self.training:
            self.training = self._draw(self._banks(self.train_tasks, derive=True), self.episodes, "training")
            self.training += self._draw([], self.synthetic_episodes, "synthetic")
            self.validation = self._draw(self._banks(self.validation_tasks), self.validation_episodes, "validation")

    def fingerprint(self) -> Any:
        self.prepare_data()
        return [super().fingerprint(), self._lm_identities]

    def train_dataloader(self) -> DataLoader:
        epochs = max(1, (self.trainer and self.trainer.max_epochs) or 1)
        return self.loader(Varied(self.training, epochs, self.varied, self.seed), epochs, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return self.loader(self.validation)

    def _banks(self, tasks: Sequence[TaskData], derive: bool = False) -> list[Bank]:
        assert self.trainer is not None
        base_model, device = self.trainer.lightning_module.base_model, self.trainer.strategy.root_device
        load = lru_cache(maxsize=1)(partial(AutoBatchICL.from_pretrained, device=device, progress=False))
        plan = [(recipe, task) for recipe in self.recipes for task in [*tasks, *_pairs(tasks, recipe) * derive]]
        banks = []
        with progress_bar(len(plan), "Reading latents", "task", enabled=True) as bar:
            for recipe, task in plan:
                recipe = replace(recipe, model=recipe.model or str(base_model))
                model, name = (
                    partial(load, recipe.model, encoder=recipe.encoder or False),
                    f"{recipe.model} {recipe.encoder}",
                )
                if name not in self._lm_identities:
                    self._lm_identities[name] = learner_of(model()).identity()
                banks.append(cached_bank(task, recipe, self.cache, self._lm_identities[name], model))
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


def _pairs(tasks: Sequence[TaskData], recipe: BankRecipe) -> list[TaskData]:
    single = [task for task in tasks if len(task.train.texts[0]) == 1]
    chosen = random.Random(recipe.seed).sample(single, round(recipe.pairs * len(single)))
    return [derived_pairs(task, recipe.seed + number) for number, task in enumerate(chosen)]
