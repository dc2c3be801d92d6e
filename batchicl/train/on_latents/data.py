"""The data module of the reader's few-shot episodes, which are drawn from latents that a frozen LM gives once."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from batchicl.data.tasks import TaskData
from batchicl.lm_model import LMModel
from batchicl.train.on_latents.banks import BankRecipe, FeatureSet, cached_bank
from batchicl.train.on_latents.episodes import Episode, sample_episode
from batchicl.train.on_latents.pairs import tasks_of_pairs
from batchicl.train.on_latents.reliability import VariedEpisodes
from batchicl.train.on_latents.synthetic import synthetic_bank
from batchicl.train.task_module import NO_TASKS, TaskModule
from batchicl.utils.location import Location
from batchicl.utils.progress import progress_bar

# These defaults suit a short run on a few tasks. They are rough choices, not tuned.
DEFAULT_EPISODES = 320
DEFAULT_RECIPE = BankRecipe(shots=2, rows=256)


class LatentEpisodes(TaskModule):
    """A data module that draws episodes from the cached latents of labelled tasks, and from synthetic tasks.

    Args:
        dataset: The task or the tasks to train on, as for `TextEpisodes`.
        recipes: The passes of an LM over every task. By default the base model makes one.
        episodes: How many training episodes are drawn from the tasks. With 0, there are 320 if there are tasks.
        synthetic_episodes: How many synthetic episodes are added.
        validation_episodes: How many episodes measure the result. They are synthetic if there are no tasks.
        cache: Where latents are kept between runs.
        varied: The share of the training episodes in which, each epoch, some views are made better or worse.
    """

    def __init__(
        self,
        dataset: Any = None,
        recipes: Sequence[BankRecipe] = (),
        episodes: int = 0,
        synthetic_episodes: int = 0,
        validation_episodes: int = 200,
        cache: str = "runs/latents",
        varied: float = 0.0,
        **tasks: Any,
    ) -> None:
        super().__init__(dataset=dataset, **tasks)
        if min(episodes, synthetic_episodes) < 0 or validation_episodes < 1:
            raise ValueError("episodes and synthetic_episodes start at 0, and validation_episodes at 1.")
        if not self.train_tasks and (episodes or not synthetic_episodes):
            raise ValueError(NO_TASKS)
        for task in self.train_tasks + self.validation_tasks:
            if not task.kind.single_label:
                raise ValueError(
                    f"The reader trains on classification, but {task.name} is a {task.kind} task. Use --config lora."
                )
        if self.train_tasks and not episodes:
            episodes = DEFAULT_EPISODES
        self.recipes = recipes or [DEFAULT_RECIPE]
        self.episodes = episodes
        self.synthetic_episodes = synthetic_episodes
        self.validation_episodes = validation_episodes
        self.cache = Path(cache)
        self.varied = varied
        self.training: list[Episode] = []
        self.validation: list[Episode] = []

    @property
    def epochs(self) -> int:
        """Return how many epochs of episodes the training loader holds. A longer run goes through them again."""
        if self.trainer is None or self.trainer.max_epochs is None:
            return 1
        return max(1, self.trainer.max_epochs)

    def prepare_data(self) -> None:
        super().prepare_data()
        self.fill_cache()

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if not self.validation:
            self.prepare_episodes()

    def fill_cache(self) -> None:
        """Read the tasks' latents into the cache. Lightning has one rank do so for all."""
        if not self.validation:
            self._banks(self._tasks_to_validate_on())
            self._banks(self.train_tasks, with_pairs=True)

    def prepare_episodes(self) -> None:
        """Draw the training and the validation episodes."""
        training_banks = self._banks(self.train_tasks, with_pairs=True)
        self.training = self._draw(training_banks, self.episodes, "training")
        self.training += self._draw([], self.synthetic_episodes, "synthetic")
        validation_banks = self._banks(self._tasks_to_validate_on())
        self.validation = self._draw(validation_banks, self.validation_episodes, "validation")

    def train_dataloader(self) -> Any:
        episodes = VariedEpisodes(self.training, self.epochs, self.varied, self.seed)
        return self.loader(episodes, self.epochs, shuffle=True)

    def val_dataloader(self) -> Any:
        return self.loader(self.validation)

    def _tasks_to_validate_on(self) -> list[TaskData]:
        """Return the validation tasks, or else the training tasks with their test rows in place of their own."""
        if self.validation_tasks:
            return self.validation_tasks
        return [replace(task, train=task.test, test=task.test.first(0)) for task in self.train_tasks]

    def _banks(self, tasks: Sequence[TaskData], with_pairs: bool = False) -> list[FeatureSet]:
        """Return a bank for each recipe and each task, and optionally for the tasks of pairs derived from them."""
        plan = []
        for recipe in self.recipes:
            derived = tasks_of_pairs(tasks, recipe.pairs, recipe.seed) if with_pairs else []
            plan += [(recipe, task) for task in [*tasks, *derived]]

        load = lru_cache(maxsize=1)(self._load_model)  # Only one of the recipes' LMs is kept in memory at a time.
        banks = []
        with progress_bar(len(plan), "Reading latents", "task", enabled=True) as bar:
            for recipe, task in plan:
                load_model = partial(load, recipe.model, recipe.encoder)
                recipe = replace(recipe, model=recipe.model or self.module.base_model)
                name = f"{recipe.model} {recipe.encoder}"
                if name not in self.lm_identities:
                    self.lm_identities[name] = load_model().engine.identity()
                banks.append(cached_bank(task, recipe, self.cache, self.lm_identities[name], load_model))
                bar.update()
        return banks

    def _load_model(self, name: str, encoder: str | None) -> LMModel:
        """Return the LM that a recipe names, or else the module's, with the recipe's encoder."""
        if not name:
            return self.module.frozen_model(Location(encoder).resolve() if encoder else None)
        device = self.module.trainer.strategy.root_device
        return LMModel.from_pretrained(name, device=device, encoder=encoder or False, progress=False)

    def _draw(self, banks: Sequence[FeatureSet], count: int, purpose: str) -> list[Episode]:
        """Draw episodes from the banks in turn. Without banks, each episode comes from a new synthetic task."""
        views = self.module.aggregator.views
        episodes = []
        with progress_bar(count, f"Drawing {purpose} episodes", "episode", enabled=True) as bar:
            for number in range(count):
                seed = f"{purpose} {self.seed} {number}"
                bank = banks[number % len(banks)] if banks else synthetic_bank(seed)
                episodes.append(sample_episode(views, bank, seed, complications=purpose != "validation"))
                bar.update()
        return episodes
