"""The reader's episodes for one task, from a single fit on all of its training rows."""

import random
from dataclasses import asdict
from functools import cached_property
from typing import Any

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from batchicl.aggregators.base import identity_of
from batchicl.aggregators.reader.aggregator import ReaderAggregator
from batchicl.aggregators.reader.combiner import MAX_EXAMPLES
from batchicl.aggregators.reader.head import ProbeEnsemble
from batchicl.auto import AutoBatchICL, learner_of
from batchicl.data.tasks import TaskData
from batchicl.learner import Learner
from batchicl.protocol import Query
from batchicl.train import one_task
from batchicl.train.on_latents.data import LatentEpisodes
from batchicl.train.on_latents.episodes import Episode
from batchicl.utils.hashing import digest_of
from batchicl.utils.tensors import cached_tensors

EPISODES = 48


class TaskScores(LightningDataModule):
    """In each training episode, a quarter of the examples are the queries, by their leave-one-out scores."""

    def __init__(self, source: LatentEpisodes, task: TaskData) -> None:
        super().__init__()
        self.source, self.task, self._identity = source, task, None

    @cached_property
    def whole(self) -> Episode:
        """All examples, with the held-out rows as queries: just what prediction computes."""
        trainer: Any = self.trainer
        module, device = trainer.lightning_module, trainer.strategy.root_device
        encoder = found.name if (found := module.encoder()) else "none"
        learner = learner_of(AutoBatchICL.from_pretrained(module.base_model, device=device, encoder=encoder))
        self._identity = [learner.identity(), identity_of(module.aggregator)]  # type: ignore[assignment]
        path = self.source.cache / f"{digest_of(self._identity, asdict(self.task))}.safetensors"
        return Episode(**cached_tensors(path, lambda: self._read(learner, module.aggregator.with_options())._asdict()))

    @torch.no_grad()
    def _read(self, learner: Learner, reader: ReaderAggregator) -> Episode:
        task = self.task.task(one_task.as_examples(self.task, self.task.train))
        predictor = learner.fit(task.with_prior("balanced"), reader)
        texts = list(map(predictor.support.shared.without, task.read_texts(self.task.test.texts)))
        features = reader.features(predictor.lm, predictor.state, list(map(Query, predictor.deciding_parts(texts))))
        probes, loo_scores = ProbeEnsemble.fit(reader.views, labelled := reader.labelled_features(predictor.state))
        targets = torch.from_numpy(one_task.truth_of(task, self.task.test).argmax(1))
        return Episode(*(part.cpu() for part in (loo_scores, labelled.targets, probes.score(features), targets)))

    @property
    def log_prior(self) -> Tensor:
        return self.whole.example_targets.bincount().log()

    def setup(self, stage: str) -> None:
        _ = self.whole  # outside of Lightning's inference mode

    def fingerprint(self) -> Any:
        return [digest_of(asdict(self.task)), self._identity]

    def train_dataloader(self) -> DataLoader:
        epochs = max(1, (self.trainer and self.trainer.max_epochs) or 1)
        splits = _Splits(self.whole, epochs * (self.source.asked_episodes or EPISODES), self.source.seed)
        return self.source.loader(splits, epochs, trainer=self.trainer)

    def val_dataloader(self) -> DataLoader:
        return self.source.loader([self.whole], trainer=self.trainer)


class _Splits:
    def __init__(self, whole: Episode, size: int, seed: int) -> None:
        self.scores, self.targets, self.size, self.seed = whole.example_scores, whole.example_targets, size, seed

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Episode:
        # The examples are in balanced order, so each class keeps its first.
        spare = range(int(self.targets.max()) + 1, len(self.targets))
        queries = random.Random(f"{self.seed} {index}").sample(spare, min(-(-len(spare) // 4), MAX_EXAMPLES // 4))
        examples = sorted(set(range(len(self.targets))) - set(queries))[:MAX_EXAMPLES]
        return Episode(self.scores[examples], self.targets[examples], self.scores[queries], self.targets[queries])
