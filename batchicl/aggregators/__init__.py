"""Aggregators turn latents into predictions. Subclass `Aggregator` and `register` it to add your own."""

from batchicl.aggregators.attention import AttentionAggregator
from batchicl.aggregators.base import Aggregator, register
from batchicl.aggregators.bayes import BayesAggregator
from batchicl.aggregators.mean import MeanAggregator
from batchicl.aggregators.nearest import NearestAggregator
from batchicl.aggregators.reader.aggregator import ReaderAggregator
from batchicl.aggregators.tagger.aggregator import TaggerAggregator

__all__ = [
    "Aggregator",
    "AttentionAggregator",
    "BayesAggregator",
    "MeanAggregator",
    "NearestAggregator",
    "ReaderAggregator",
    "TaggerAggregator",
    "register",
]
