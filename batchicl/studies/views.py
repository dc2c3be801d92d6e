"""The reader's logits, taken apart into each view's scores and weight."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from batchicl.aggregators.reader.aggregator import ReaderAggregator
from batchicl.lm_model import LMModel
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.model import Texts
from batchicl.protocol import Query
from batchicl.task.inputs import WrongTypeError
from batchicl.task.kinds import LABELLING
from batchicl.task.template import Fields


def view_scores(model: LMModel, texts: Texts) -> dict[str, np.ndarray]:
    """Tell how each of the reader's views scores each class, and how much each view counts for each text.

    The result satisfies `logits = einsum("tcv,tv->tc", scores, weights) + intercepts + adjustments`. The softmax of
    those logits is `predict_proba`. In a multi-label task, their sigmoid is.

    Args:
        model: A model whose aggregator is the reader, fitted for classification or a multi-label task.
        texts: The texts to score, in any form that `predict` takes.

    Returns:
        A dict of arrays: the `views` [views] by name, their `scores` [texts, classes, views], their `weights`
        [texts, views], the `intercepts` [classes], the `adjustments` [texts, classes] and the `logits`
        [texts, classes]. The classes are those of `classes_`. The adjustments are all that the later steps change,
        and are 0 unless the task has ordered classes, unlabelled texts, an adapter or a prior, or the text equals an
        example or is scored in several parts. Such a text has the scores and weights of the part that counts most.

    Example:
        >>> analysis.view_scores(model, ["My card was declined."])["weights"]
    """
    predictor = model.require(*LABELLING).predictor_
    if not isinstance(predictor, LMPredictor):
        raise WrongTypeError("Only the reader has views, and a student has no reader.")
    reader = predictor.aggregator
    if not isinstance(reader, ReaderAggregator):
        raise ValueError(f"Only the reader has views, and this model's aggregator is a {type(reader).__name__}.")

    classes = len(predictor.task.classes)
    views = len(reader.views)
    rows = predictor.collect(partial(_measure, predictor, reader), texts, "Scoring the views")
    flat_scores, weights, logits = rows.split([classes * views, views, classes], 1)
    scores = flat_scores.unflatten(1, (classes, views))
    intercepts = predictor.state.head.combiner.intercepts.to("cpu", copy=True)
    adjustments = logits - torch.einsum("tcv,tv->tc", scores, weights) - intercepts
    return {
        "views": np.array([view.title for view in reader.views]),
        "scores": scores.numpy(),
        "weights": weights.numpy(),
        "intercepts": intercepts.numpy(),
        "adjustments": adjustments.numpy(),
        "logits": logits.numpy(),
    }


def _measure(predictor: LMPredictor, reader: ReaderAggregator, queries: Sequence[Query]) -> Tensor:
    """Return a row for each query, with its scores [classes, views] flattened, then its weights, then its logits."""
    head = predictor.state.head
    rows = []
    for texts in _groups(predictor, [query.fields for query in queries]):
        # The three steps share a cache, so that the LM reads each passage once.
        cached = predictor.with_cache(predictor.new_cache())
        logits = cached.with_rules(cached.score_by_passages(texts), texts).logits
        parts = list(map(Query, cached.deciding_parts(texts)))
        scores = head.probes.score(reader.features(cached.lm, predictor.state, parts))
        weights = head.combiner.weights(scores)
        rows.append(torch.cat([scores.flatten(1).cpu(), weights.cpu(), torch.from_numpy(logits).float()], 1))
    return torch.cat(rows)


def _groups(predictor: LMPredictor, texts: list[Fields]) -> Iterator[list[Fields]]:
    """Yield the texts in consecutive groups, each with no more passages than one cache may hold."""
    sizes = map(len, predictor.passages.split(texts)) if predictor.passages else [len(texts)]
    start = 0
    for size in sizes:
        yield texts[start : start + size]
        start += size
