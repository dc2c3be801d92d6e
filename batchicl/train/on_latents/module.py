"""Trains the reader on cached latents, from the best single weighting of its views."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from batchicl.aggregators import ReaderAggregator
from batchicl.aggregators.probes import Batch, fit_logistic
from batchicl.aggregators.reader.combiner import ViewCombiner
from batchicl.aggregators.reader.features import Features
from batchicl.train.base_module import AggregatorModule, Measures
from batchicl.train.on_latents.episodes import Episode
from batchicl.utils import autocast
from batchicl.utils.location import ADAPTER_WEIGHTS
from batchicl.utils.tensors import to_device

# No texts, of one field and with no encoder.
_BARE = Features([], torch.empty(0), torch.empty(0), torch.empty(0, 0), torch.empty(0, 1, 0))


class ReaderModule(AggregatorModule):
    """Trains the reader on `LatentEpisodes`, without running the LM.

    Args:
        only_optional_views: Train only the weights of the views that need an encoder or a second field, so that
            answers without either stay just as they were. Use it with no weight decay.
    """

    aggregator: ReaderAggregator

    def __init__(self, only_optional_views: bool = False, **settings: Any) -> None:
        super().__init__(**settings)
        if (start := self.saved_start()) and start.has(ADAPTER_WEIGHTS):
            raise ValueError(f"{start.location} has an adapter, which this config would drop. Use --config lora.")
        self.aggregator = self.build(ReaderAggregator)  # type: ignore[assignment]
        self.only_optional_views = only_optional_views
        self._first_prior = self.aggregator.config.prior

    def on_after_backward(self) -> None:
        if self.only_optional_views:
            masks = self.aggregator.network.masks_for(self._trained_views().to(self.device))
            for name, weight in self.aggregator.network.named_parameters():
                if weight.grad is not None:
                    weight.grad *= masks.get(name, 0)

    def forward(self, episode: Episode) -> tuple[Tensor, Tensor]:
        weights = torch.ones_like(episode.example_targets, dtype=torch.float32)
        reader = self.aggregator
        (scores, targets, query_scores, _) = episode
        logits = ViewCombiner.fit(reader.network, reader.views, scores, targets, weights)(query_scores)
        if self.lone_task and reader.config.prior == "examples":
            logits = logits + to_device(self.data.validation[0].example_targets.bincount().log(), logits.device)
        return logits, episode.query_targets

    def measure(self, trained: bool) -> Measures:
        return {name: rows for name, (rows,) in self._measured.items()} if self.lone_task else super().measure(trained)

    def restore(self, start: dict[str, Tensor]) -> None:
        super().restore(start)
        self._set_prior(self._first_prior)

    def on_fit_start(self) -> None:
        if self.lone_task:
            self._set_prior("examples")
        elif self.start_from is None or self.only_optional_views:
            episodes = self.data.training
            weights = self.aggregator.network.fixed_weights
            weights.copy_(best_fixed_weights(episodes, weights.cpu(), self._trained_views()))

    def _set_prior(self, prior: Any) -> None:
        self.aggregator.config = replace(self.aggregator.config, prior=prior)

    def _trained_views(self) -> Tensor:
        """[views] Boolean."""
        return torch.tensor([not (self.only_optional_views and view.applies(_BARE)) for view in self.aggregator.views])

    @autocast.suspend()
    def validation_step(self, episode: Episode) -> None:
        super().validation_step(episode)
        if self.start_from is None:
            fixed = episode.query_scores @ self.aggregator.network.fixed_weights - episode.size_bias
            self.record(fixed, episode.query_targets, of="fixed_weights/")


def best_fixed_weights(episodes: Sequence[Episode], start: Tensor, free: Tensor) -> Tensor:
    """[views] The weights of least mean log loss. The problem is convex, so this is the optimum.

    Only the `free` ones, which is boolean [views], move from the `start`.
    """
    held = start * ~free
    by_classes = defaultdict(list)
    for episode in episodes:
        scores = episode.query_scores
        count = len(episode.query_targets)
        shares = torch.full((count,), 1 / count / len(episodes))
        offsets = scores @ held - episode.size_bias
        by_classes[scores.shape[1]].append(Batch(scores[..., free], episode.query_targets, shares, offsets))
    batches = [Batch(*map(torch.cat, zip(*group, strict=True))) for group in by_classes.values()]
    # The slight penalty settles the weight of a view that is silent in every episode.
    return held.masked_scatter(free, fit_logistic(batches, torch.zeros(int(free.sum())), l2=1e-6))
