"""The reader's episodes, drawn from latents that a frozen LM gives once."""

import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from batchicl.aggregators.base import identity_of
from batchicl.data.tasks import TaskData
from batchicl.lm_model import LMModel
from batchicl.train.on_latents.banks import BankRecipe, FeatureSet, cached_bank
from batchicl.train.on_latents.episodes import Episode, Varied, sample_episode
from batchicl.train.on_latents.one_fit import Splits, read_whole_task
from batchicl.train.on_latents.synthetic import derived_pairs, synthetic_bank
from batchicl.train.task_module import TaskModule
from batchicl.utils.hashing import digest_of
from batchicl.utils.progress import progress_bar
from batchicl.utils.tensors import cached_tensors

EPISODES = 320
LONE_TASK_EPISODES = 48
RECIPE = BankRecipe(shots=2, rows=256)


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
        self.by_rows = self.has_one_task and not recipes and not synthetic_episodes
        self.asked_episodes = episodes
        episodes = episodes or EPISODES * bool(self.train_tasks)
        recipes = recipes or [RECIPE]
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
        self.recipes = recipes
        self.cache = Path(cache)
        self.varied = varied
        self.episodes = episodes
        self.synthetic_episodes = synthetic_episodes
        self.validation_episodes = validation_episodes
        self.training: list[Episode] = []
        self.validation: list[Episode] = []

    def prepare_data(self) -> None:
        if not self.training and not self.lone_task:
            self._banks(self.validation_tasks)
            self._banks(self.train_tasks, derive=True)

    def setup(self, stage: str) -> None:
        if self.lone_task:
            self.validation = self.validation or [self._read_lone_task(self.lone_task)]
        elif not self.training:
            self.training = self._draw(self._banks(self.train_tasks, derive=True), self.episodes, "training")
            self.training += self._draw([], self.synthetic_episodes, "synthetic")
            self.validation = self._draw(self._banks(self.validation_tasks), self.validation_episodes, "validation")

    def train_dataloader(self) -> DataLoader:
        epochs = max(1, (self.trainer and self.trainer.max_epochs) or 1)
        if self.lone_task:
            size = epochs * (self.asked_episodes or LONE_TASK_EPISODES)
            return self.loader(Splits(self.validation[0], size, self.seed), epochs)
        return self.loader(Varied(self.training, epochs, self.varied, self.seed), epochs, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return self.loader(self.validation)

    def _read_lone_task(self, task: TaskData) -> Episode:
        trainer: Any = self.trainer
        module = trainer.lightning_module
        encoder = found.name if (found := module.encoder()) else "none"
        model = LMModel.from_pretrained(module.base_model, device=trainer.strategy.root_device, encoder=encoder)
        self.lm_identities[module.base_model] = identity = model.engine.identity()
        path = self.cache / f"{digest_of(identity, identity_of(module.aggregator), asdict(task))}.safetensors"
        reader = module.aggregator.with_options()
        return Episode(**cached_tensors(path, lambda: read_whole_task(model, task, reader)._asdict()))

    def _banks(self, tasks: Sequence[TaskData], derive: bool = False) -> list[FeatureSet]:
        assert self.trainer is not None
        base_model = self.trainer.lightning_module.base_model
        device = self.trainer.strategy.root_device
        load = lru_cache(maxsize=1)(partial(LMModel.from_pretrained, device=device, progress=False))
        plan = [(recipe, task) for recipe in self.recipes for task in [*tasks, *_pairs(tasks, recipe) * derive]]
        banks = []
        with progress_bar(len(plan), "Reading latents", "task", enabled=True) as bar:
            for recipe, task in plan:
                recipe = replace(recipe, model=recipe.model or str(base_model))
                model = partial(load, recipe.model, encoder=recipe.encoder or False)
                name = f"{recipe.model} {recipe.encoder}"
                if name not in self.lm_identities:
                    self.lm_identities[name] = model().engine.identity()
                banks.append(cached_bank(task, recipe, self.cache, self.lm_identities[name], model))
                bar.update()
        return banks

    def _draw(self, banks: Sequence[FeatureSet], count: int, purpose: str) -> list[Episode]:
        """From the banks in turn, or, without any, each from a new synthetic task."""
        trainer: Any = self.trainer
        views = trainer.lightning_module.aggregator.views
        episodes = []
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
