"""The reader's episodes for a lone task, from a single fit on all of its training rows."""

import random

import torch

from batchicl.aggregators.reader.aggregator import ReaderAggregator
from batchicl.aggregators.reader.combiner import MAX_EXAMPLES
from batchicl.aggregators.reader.head import ProbeEnsemble
from batchicl.data.tasks import TaskData
from batchicl.lm_model import LMModel
from batchicl.protocol import Query
from batchicl.train import one_task
from batchicl.train.on_latents.episodes import Episode


@torch.no_grad()
def read_whole_task(model: LMModel, data: TaskData, reader: ReaderAggregator) -> Episode:
    """All examples, with the held-out rows as queries: just what prediction computes."""
    task = data.task(one_task.as_examples(data, data.train))
    predictor = model.with_aggregator(reader).fit_task(task.with_domain(prior="balanced")).predictor_
    texts = list(map(predictor.support.shared.without, task.read_texts(data.test.texts)))
    features = reader.features(predictor.lm, predictor.state, list(map(Query, predictor.deciding_parts(texts))))
    probes, loo_scores = ProbeEnsemble.fit(reader.views, labelled := reader.labelled_features(predictor.state))
    targets = torch.from_numpy(one_task.truth_of(task, data.test).argmax(1))
    return Episode(*(part.cpu() for part in (loo_scores, labelled.targets, probes.score(features), targets)))


class Splits:
    """In each episode, a quarter of the examples are the queries, by their leave-one-out scores."""

    def __init__(self, whole: Episode, size: int, seed: int) -> None:
        self.scores = whole.example_scores
        self.targets = whole.example_targets
        self.size = size
        self.seed = seed

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Episode:
        # The examples are in balanced order, so each class keeps its first.
        spare = range(int(self.targets.max()) + 1, len(self.targets))
        queries = random.Random(f"{self.seed} {index}").sample(spare, min(-(-len(spare) // 4), MAX_EXAMPLES // 4))
        examples = sorted(set(range(len(self.targets))) - set(queries))[:MAX_EXAMPLES]
        return Episode(self.scores[examples], self.targets[examples], self.scores[queries], self.targets[queries])
