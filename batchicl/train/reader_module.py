"""Trains the reader on cached latents."""

from typing import Any

import torch
from torch import Tensor

from batchicl.aggregators import ReaderAggregator
from batchicl.saved.snapshot import Snapshot
from batchicl.train.base_module import AggregatorModule
from batchicl.train.episodes import Episode
from batchicl.train.fixed_weights import best_fixed_weights
from batchicl.wrappers import autocast, identity


class ReaderModule(AggregatorModule):
    """Trains the reader on `LatentEpisodes`, without running the LM."""

    aggregator: ReaderAggregator

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.aggregator = self.build(ReaderAggregator)  # type: ignore[assignment]

    def forward(self, episode: Episode) -> tuple[Tensor, Tensor]:
        weights = torch.ones_like(episode.example_targets, dtype=torch.float32)
        memory = self.aggregator.remember(episode.example_scores, episode.example_targets, weights)
        return self.aggregator.network(memory, episode.query_scores), episode.query_targets

    def on_fit_start(self) -> None:
        if self.start_from is None:
            episodes = self.trainer.datamodule.training  # type: ignore[attr-defined]
            self.aggregator.network.fixed_weights.copy_(best_fixed_weights(episodes))

    @autocast.suspended()
    def validation_step(self, episode: Episode) -> None:
        super().validation_step(episode)
        if self.start_from is None:
            fixed = episode.query_scores @ self.aggregator.network.fixed_weights
            self.measure("validation/fixed_weights", fixed, episode.query_targets)

    def snapshot(self, task: dict[str, Any] | None) -> Snapshot:
        return Snapshot(identity.locate(self.base_model), self.aggregator, task=task)
