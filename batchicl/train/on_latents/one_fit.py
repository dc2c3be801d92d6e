"""The reader's episodes for one task, which all come from a single fit on the task's training rows."""

import math
import random

import torch

from batchicl.aggregators.reader.aggregator import ReaderAggregator
from batchicl.aggregators.reader.combiner import MAX_EXAMPLES
from batchicl.aggregators.reader.ensemble import ProbeEnsemble
from batchicl.data.tasks import TaskData
from batchicl.lm_model import LMModel
from batchicl.protocol import Query
from batchicl.train import one_task
from batchicl.train.on_latents.episodes import Episode

# In each episode, one example in this many becomes a query. It is a rough choice, not tuned.
ONE_QUERY_IN = 4


@torch.no_grad()
def read_whole_task(model: LMModel, data: TaskData, reader: ReaderAggregator) -> Episode:
    """Return the episode of all the examples, with the held-out rows as queries, just as prediction computes it."""
    task = data.task(one_task.as_examples(data, data.train))
    predictor = model.with_aggregator(reader).fit_task(task.with_domain(prior="balanced")).predictor_
    texts = [predictor.support.shared.without(text) for text in task.read_texts(data.test.texts)]
    queries = [Query(text) for text in predictor.deciding_parts(texts)]
    query_features = reader.features(predictor.lm, predictor.state, queries)
    labelled = reader.labelled_features(predictor.state)
    probes, example_scores = ProbeEnsemble.fit(reader.views, labelled)
    query_scores = probes.score(query_features)
    query_targets = torch.from_numpy(one_task.truth_of(task, data.test).argmax(1))
    return Episode(example_scores.cpu(), labelled.targets.cpu(), query_scores.cpu(), query_targets)


class Splits:
    """A sequence of episodes, in each of which a quarter of the examples are queries, with leave-one-out scores."""

    def __init__(self, whole: Episode, size: int, seed: int) -> None:
        self.scores = whole.example_scores
        self.targets = whole.example_targets
        self.size = size
        self.seed = seed

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Episode:
        # The classes' examples take turns, so skipping the first turn leaves each class an example.
        class_count = int(self.targets.max()) + 1
        candidates = range(class_count, len(self.targets))
        query_count = min(math.ceil(len(candidates) / ONE_QUERY_IN), MAX_EXAMPLES // ONE_QUERY_IN)
        queries = random.Random(f"{self.seed} {index}").sample(candidates, query_count)
        examples = sorted(set(range(len(self.targets))) - set(queries))[:MAX_EXAMPLES]
        return Episode(self.scores[examples], self.targets[examples], self.scores[queries], self.targets[queries])
