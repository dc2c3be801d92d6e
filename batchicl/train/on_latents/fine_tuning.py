"""The module and the data module of the config `finetune`, which tune a trained reader for the user's own task.

One task is read once, as `fit` would read it, and judged on held-out rows. Several tasks, recipes and synthetic
episodes need few-shot episodes, which both classes leave to their base classes.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from batchicl.aggregators.base import identity_of
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.lm_model import LMModel
from batchicl.options import DEFAULT_MODEL
from batchicl.train import one_task
from batchicl.train.base_module import Measures
from batchicl.train.on_latents.banks import BankRecipe
from batchicl.train.on_latents.data import LatentEpisodes
from batchicl.train.on_latents.episodes import Episode
from batchicl.train.on_latents.module import ReaderModule
from batchicl.train.on_latents.one_fit import Splits, read_whole_task
from batchicl.utils.hashing import digest_of
from batchicl.utils.location import Location
from batchicl.utils.tensors import cached_tensors, to_device

# An epoch on one task has this many splits of its examples. It is a rough choice, not tuned.
DEFAULT_SPLITS = 48


class FineTuningData(LatentEpisodes):
    """A data module that gives a `FineTuningModule` the scores of one task's rows, of which it holds some out.

    It gives few-shot episodes, as `LatentEpisodes` does, for several tasks, with `recipes` or `synthetic_episodes`,
    or if the module starts from its initial weights.

    Args:
        dataset: The task or the tasks to train on, as for `TextEpisodes`.
        recipes: The passes of an LM over every task. Giving any asks for few-shot episodes.
        episodes: How many episodes an epoch has. With 0, there are 48 splits of one task, or 320 few-shot episodes.
    """

    def __init__(
        self, dataset: Any = None, recipes: Sequence[BankRecipe] = (), episodes: int = 0, **settings: Any
    ) -> None:
        super().__init__(dataset=dataset, recipes=recipes, episodes=episodes, **settings)
        self._offers_rows = self.has_one_task and not recipes and not self.synthetic_episodes
        self._splits_per_epoch = episodes or DEFAULT_SPLITS
        self.split: TaskData | None = None
        """After `setup`, this is the task with its held-out rows as test rows, or None for few-shot episodes."""

    def fill_cache(self) -> None:
        if not self._reads_whole_task():
            super().fill_cache()

    def prepare_episodes(self) -> None:
        """Hold out rows of the one task and read it as a whole, or else draw few-shot episodes."""
        if not self._reads_whole_task():
            super().prepare_episodes()
            return
        (task,) = self.train_tasks
        self.split = one_task.with_held_out(task, self.usable_rows(task), self.module.rows_of_start)
        self.validation = [self._read(self.split)]

    def train_dataloader(self) -> Any:
        if self.split is None:
            return super().train_dataloader()
        (whole,) = self.validation
        return self.loader(Splits(whole, self.epochs * self._splits_per_epoch, self.seed), self.epochs)

    def trained_rows(self) -> Rows:
        if self.split is None:
            return super().trained_rows()
        return Rows.join([self.split.train, self.split.test])  # The held-out rows choose the epoch, so they count too.

    def describe_validation(self) -> str:
        if self.split is None:
            return super().describe_validation()
        return f"{len(self.split.test):,} held-out rows"

    def _reads_whole_task(self) -> bool:
        return self._offers_rows and isinstance(self.module, FineTuningModule) and bool(self.module.start_from)

    def _read(self, task: TaskData) -> Episode:
        """Return the whole task as one episode, from the cache if it is there."""
        module = self.module
        model = module.frozen_model(module.encoder_for(task))
        lm_identity = model.engine.identity()
        self.lm_identities[module.base_model] = lm_identity
        key = digest_of(lm_identity, identity_of(module.aggregator), asdict(task), model.has_default_encoder)
        reader = module.aggregator.with_options()  # The fit gets a copy, which leaves the module's reader alone.
        path = self.cache / f"{key}.safetensors"
        return Episode(**cached_tensors(path, lambda: read_whole_task(model, task, reader)._asdict()))


class FineTuningModule(ReaderModule):
    """A module that tunes a trained reader for one task, whose classes it takes to be as common as in the examples.

    The LM reads the rows only once. Given few-shot episodes, the module trains as `ReaderModule` does.

    Args:
        base_model: An `AutoBatchICL`, which is left as it is, or the name of an LM.
        aggregator: It must be "reader". `LMModule` trains any other.
    """

    def __init__(self, base_model: str | LMModel = DEFAULT_MODEL, aggregator: str = "reader", **settings: Any) -> None:
        if aggregator != "reader":
            raise ValueError(
                f"FineTuningModule trains only the reader. For {aggregator}, use LMModule, as the config "
                "finetune_through_lm does."
            )
        super().__init__(base_model=base_model, **settings)
        self.task: TaskData | None = None
        """After `setup`, this is the one task that the data module gives, if it gives one."""
        self._start_prior = self.aggregator.config.prior

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.task = self.data.split if isinstance(self.data, FineTuningData) else None
        if self.task is not None:
            (whole,) = self.data.validation
            self._log_class_sizes = whole.example_targets.bincount().log()

    def encoder(self) -> Location | None:
        return self.encoder_for(self.task)

    def on_fit_start(self) -> None:
        if self.task is None:
            super().on_fit_start()
        else:
            self._set_prior("examples")

    def forward(self, episode: Episode) -> tuple[Tensor, Tensor]:
        logits, targets = super().forward(episode)
        if self.task is not None and self.aggregator.config.prior == "examples":
            logits = logits + to_device(self._log_class_sizes, logits.device)
        return logits, targets

    def last_measures(self) -> Measures:
        """Return the measures of each held-out row, which are the queries of the only validation episode."""
        if self.task is None:
            return super().last_measures()
        return {name: values for name, (values,) in self._measured.items()}

    def restore(self, start: dict[str, Tensor]) -> None:
        super().restore(start)
        self._set_prior(self._start_prior)

    def _set_prior(self, prior: Any) -> None:
        self.aggregator.config = replace(self.aggregator.config, prior=prior)
