"""The module that trains the reader on cached latents, starting from the best fixed weighting of its views."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchicl.aggregators import ReaderAggregator
from batchicl.aggregators.probes import Batch, fit_logistic
from batchicl.aggregators.reader.combiner import ViewCombiner
from batchicl.aggregators.reader.features import Features
from batchicl.lm_model import LMModel
from batchicl.options import DEFAULT_MODEL
from batchicl.train.base_module import AggregatorModule
from batchicl.train.on_latents.data import LatentEpisodes
from batchicl.train.on_latents.episodes import Episode
from batchicl.utils import autocast

# This L2 penalty is just enough to settle the weight of a view that is silent in every episode.
SLIGHT_PENALTY = 1e-6
# These are the features of no texts, with one field and no encoder. A view that does not apply to them is optional.
_PLAIN_FEATURES = Features([], torch.empty(0), torch.empty(0), torch.empty(0, 0), torch.empty(0, 1, 0))


class ReaderModule(AggregatorModule):
    """A module that trains the reader on `LatentEpisodes`, without running the LM.

    Args:
        base_model: An `AutoBatchICL`, which is left as it is, or the name of an LM.
        only_optional_views: Whether to train only the weights of the views that need an encoder or a second field, so
            that answers without either stay just as they were. Use it with no weight decay.
    """

    data_class = LatentEpisodes
    aggregator: ReaderAggregator

    def __init__(
        self, base_model: str | LMModel = DEFAULT_MODEL, only_optional_views: bool = False, **settings: Any
    ) -> None:
        super().__init__(base_model=base_model, **settings)
        self.refuse_start_with_adapter()
        self.aggregator = self.build(ReaderAggregator)  # type: ignore[assignment]
        self.only_optional_views = only_optional_views

    def on_fit_start(self) -> None:
        if self.start_from is None or self.only_optional_views:
            weights = self.aggregator.network.fixed_weights
            weights.copy_(best_fixed_weights(self.data.training, weights.cpu(), self._trained_views()))

    def forward(self, episode: Episode) -> tuple[Tensor, Tensor]:
        """Weigh the views by the episode's examples, and return the logits and the targets of its queries."""
        reader = self.aggregator
        weights = torch.ones_like(episode.example_targets, dtype=torch.float32)
        combine = ViewCombiner.fit(
            reader.network, reader.views, episode.example_scores, episode.example_targets, weights
        )
        return combine(episode.query_scores), episode.query_targets

    def on_after_backward(self) -> None:
        if not self.only_optional_views:
            return
        network = self.aggregator.network
        masks = network.masks_for(self._trained_views().to(self.device))
        for name, weight in network.named_parameters():
            if weight.grad is not None:
                weight.grad *= masks.get(name, 0)

    @autocast.suspend()
    def validation_step(self, episode: Episode) -> None:
        super().validation_step(episode)
        if self.start_from is None:  # A run from scratch also shows what the network adds to the fixed weights.
            logits = episode.query_scores @ self.aggregator.network.fixed_weights - episode.size_bias
            self.record(logits, episode.query_targets, prefix="fixed_weights/")

    def _trained_views(self) -> Tensor:
        """Return a boolean tensor [views] that says which views' weights are trained."""
        views = self.aggregator.views
        if self.only_optional_views:
            return torch.tensor([not view.applies(_PLAIN_FEATURES) for view in views])
        return torch.ones(len(views), dtype=torch.bool)


def best_fixed_weights(episodes: Sequence[Episode], start: Tensor, free: Tensor) -> Tensor:
    """Return the weights [views] of least mean log loss on the episodes. The problem is convex, so they are optimal.

    Only the weights that the boolean tensor `free` marks are fitted. The others keep their values from `start`.
    """
    held_weights = start * ~free
    batches_by_class_count = defaultdict(list)
    for episode in episodes:
        scores = episode.query_scores
        query_count, class_count, _ = scores.shape
        query_weights = torch.full((query_count,), 1 / query_count / len(episodes))
        offsets = scores @ held_weights - episode.size_bias
        batch = Batch(scores[..., free], episode.query_targets, query_weights, offsets)
        batches_by_class_count[class_count].append(batch)

    # Episodes with the same number of classes are joined into one batch, for speed.
    joined = []
    for batches in batches_by_class_count.values():
        joined.append(Batch(*(torch.cat(parts) for parts in zip(*batches, strict=True))))
    free_weights = fit_logistic(joined, torch.zeros(int(free.sum())), l2=SLIGHT_PENALTY)
    return held_weights.masked_scatter(free, free_weights)
