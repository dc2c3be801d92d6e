"""Trains the reader on cached latents."""

from typing import Any

import torch
from torch import Tensor

from batchicl import autocast
from batchicl.aggregators import ReaderAggregator
from batchicl.format.location import Location
from batchicl.saved.snapshot import Snapshot
from batchicl.train.base_module import AggregatorModule
from batchicl.train.on_latents.episodes import Episode
from batchicl.train.on_latents.fixed_weights import best_fixed_weights


class ReaderModule(AggregatorModule):
    """Trains the reader on `LatentEpisodes`, without running the LM."""

    aggregator: ReaderAggregator

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.aggregator = self.build(ReaderAggregator)  # type: ignore[assignment]

    def forward(self, episode: Episode) -> tuple[Tensor, Tensor]:
        weights = torch.ones_like(episode.example_targets, dtype=torch.float32)
        weighing = self.aggregator.weigh(episode.example_scores, episode.example_targets, weights)
        return self.aggregator.read(weighing, episode.query_scores), episode.query_targets

    def on_fit_start(self) -> None:
        if self.start_from is None:
            episodes = self.trainer.datamodule.training  # type: ignore[attr-defined]
            self.aggregator.network.fixed_weights.copy_(best_fixed_weights(episodes))

    @autocast.suspended()
    def validation_step(self, episode: Episode) -> None:
        super().validation_step(episode)
        if self.start_from is None:
            fixed = episode.query_scores @ self.aggregator.network.fixed_weights - episode.size_bias
            self.measure("validation/fixed_weights", fixed, episode.query_targets)

    def snapshot(self, task: dict[str, Any] | None) -> Snapshot:
        return Snapshot(Location(self.base_model).record(), self.aggregator, task=task)
