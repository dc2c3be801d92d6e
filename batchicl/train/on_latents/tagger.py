"""The module that trains the tagger's boundary network."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from batchicl.aggregators.tagger.aggregator import TaggerAggregator
from batchicl.aggregators.tagger.boundaries import best_apart, likely_spans, log_likelihoods
from batchicl.lm_model import LMModel
from batchicl.options import DEFAULT_MODEL
from batchicl.train.base_module import AggregatorModule
from batchicl.train.on_latents.span_data import SpanEpisode, SpanEpisodes
from batchicl.utils import autocast


class TaggerModule(AggregatorModule):
    """A module that trains the tagger on `SpanEpisodes`, with the LM frozen.

    Args:
        base_model: An `AutoBatchICL`, which is left as it is, or the name of an LM.
    """

    data_class = SpanEpisodes
    aggregator: TaggerAggregator

    def __init__(self, base_model: str | LMModel = DEFAULT_MODEL, **settings: Any) -> None:
        super().__init__(base_model=base_model, **settings)
        self.refuse_start_with_adapter()
        self.aggregator = self.build(TaggerAggregator)  # type: ignore[assignment]

    def forward(self, episode: SpanEpisode) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return each query's potentials and its true tags.

        They are on the CPU, since the recursion over the words would wait for a GPU at each word.
        """
        potentials = self.aggregator.network.potentials(episode.inputs)
        lengths = episode.lengths.tolist()
        return potentials.cpu().split(lengths), episode.tags.cpu().split(lengths)

    def loss(self, episode: SpanEpisode) -> Tensor:
        potentials, tags = self(episode)
        return -log_likelihoods(potentials, tags).mean().to(self.device)

    @autocast.suspend()
    def validation_step(self, episode: SpanEpisode) -> None:
        potentials, tags = self(episode)
        found = [best_apart(likely, self.aggregator.config.threshold) for likely in likely_spans(potentials)]
        wanted = [_spans_of(query_tags) for query_tags in tags]
        self.record_spans(log_likelihoods(potentials, tags), found, wanted)


def _spans_of(tags: Tensor) -> list[tuple[int, int]]:
    """Return the start and the end of each span that the tags [words, 3] mark, with the end left out."""
    starts = tags[:, 0].nonzero()[:, 0]
    last_words = tags[:, 1].nonzero()[:, 0]
    return list(zip(starts.tolist(), (last_words + 1).tolist(), strict=True))
