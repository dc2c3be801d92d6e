"""Trains the reader on cached latents."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from batchicl.aggregators import ReaderAggregator
from batchicl.aggregators.reader.combiner import ViewCombiner
from batchicl.aggregators.reader.features import Features
from batchicl.format.folder import ADAPTER_WEIGHTS
from batchicl.format.location import Location
from batchicl.format.schema import TaskRecord
from batchicl.saved.snapshot import Snapshot
from batchicl.train.base_module import AggregatorModule, Measures
from batchicl.train.on_latents.episodes import Episode
from batchicl.train.on_latents.fixed_weights import best_fixed_weights
from batchicl.train.on_latents.task_scores import TaskScores
from batchicl.utils import autocast
from batchicl.utils.tensors import placed

# No texts, of one field and with no encoder.
_BARE = Features([], torch.empty(0), torch.empty(0), torch.empty(0, 0), torch.empty(0, 1, 0))


class ReaderModule(AggregatorModule):
    """Trains the reader on `LatentEpisodes`, without running the LM.

    Args:
        only_optional_views: Train only the weights of the views that need an encoder or a second field, so that
            answers without either stay just as they were. Use it with no weight decay.
    """

    aggregator: ReaderAggregator
    one_task: TaskScores | None = None

    def __init__(self, only_optional_views: bool = False, **settings: Any) -> None:
        super().__init__(**settings)
        if (start := self.saved_start()) and start.has(ADAPTER_WEIGHTS):
            raise ValueError(f"{start.location} has an adapter, which this config would drop. Use --config lora.")
        self.aggregator = self.build(ReaderAggregator)  # type: ignore[assignment]
        self.only_optional_views = only_optional_views

    def on_after_backward(self) -> None:
        if self.only_optional_views:
            masks = self.aggregator.network.masks_for(self._trained_views().to(self.device))
            for name, weight in self.aggregator.network.named_parameters():
                if weight.grad is not None:
                    weight.grad *= masks.get(name, 0)

    def forward(self, episode: Episode) -> tuple[Tensor, Tensor]:
        weights = torch.ones_like(episode.example_targets, dtype=torch.float32)
        reader, (scores, targets, query_scores, _) = self.aggregator, episode
        logits = ViewCombiner.fit(reader.network, reader.views, scores, targets, weights)(query_scores)
        if self.one_task and self.aggregator.prior:
            logits = logits + placed(self.one_task.log_prior, logits.device)
        return logits, episode.query_targets

    def for_one_task(self, data: TaskScores) -> None:
        self.one_task, self._start = data, self.aggregator.config
        self.measured_on = f"{len(data.task.test):,} held-out rows"

    def judged(self, trained: bool) -> Measures:
        return {name: rows for name, (rows,) in self._measured.items()} if self.one_task else super().judged(trained)

    def restore(self, start: dict[str, Tensor]) -> None:
        super().restore(start)
        if self.one_task:
            self.aggregator.config = self._start

    def on_fit_start(self) -> None:
        if self.one_task:
            self.aggregator.config = replace(self.aggregator.config, prior="examples")
        elif self.start_from is None or self.only_optional_views:
            episodes, weights = self.trainer.datamodule.training, self.aggregator.network.fixed_weights  # type: ignore[attr-defined]
            weights.copy_(best_fixed_weights(episodes, weights.cpu(), self._trained_views()))

    def _trained_views(self) -> Tensor:
        """[views] Boolean."""
        return torch.tensor([not (self.only_optional_views and view.applies(_BARE)) for view in self.aggregator.views])

    @autocast.suspended()
    def validation_step(self, episode: Episode) -> None:
        super().validation_step(episode)
        if self.start_from is None:
            fixed = episode.query_scores @ self.aggregator.network.fixed_weights - episode.size_bias
            self.measure(fixed, episode.query_targets, of="fixed_weights/")

    def snapshot(self, task: TaskRecord | None) -> Snapshot:
        encoder = found.other(found.name).record() if (found := self.encoder()) else None
        return Snapshot(Location(self.base_model).record(), self.aggregator, encoder=encoder, task=task)
