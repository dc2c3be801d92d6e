"""Each example's answer from a model that was fitted without it. Leave-one-out scores would leak through the head."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from batchicl.aggregators import ReaderAggregator
from batchicl.aggregators.holdout import distinct_rows
from batchicl.learner import Learner
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.predictions import Predictions
from batchicl.utils.hashing import row_digest

# The reader refits only its head. Other aggregators, and many examples, cost more.
FOLDS, FEWER_FOLDS, MANY_EXAMPLES = 10, 5, 500

Items = frozenset[tuple[int, ...]]
"""Each is the index of a class, after the start and the end if it is a span's."""


class HeldOut(NamedTuple):
    example: int
    wanted: Items
    given: Items
    confidence: float


def cross_validate(learner: Learner, fit: LMPredictor) -> tuple[list[HeldOut], list[HeldOut]]:
    """From all the other folds, and from half of the examples. A class's only example is never held out."""
    task, is_reader = fit.task, isinstance(fit.aggregator, ReaderAggregator)
    groups: dict[str, list[int]] = {}
    for example in task.content_order():
        groups.setdefault(row_digest(task.texts[example]), []).append(example)
    sizes = Counter(label for first, *_ in groups.values() for label in task.members[first])
    judged = [
        copies for copies in groups.values() if not task.kind.single_label or sizes[task.members[copies[0]][0]] > 1
    ]
    judged.sort(key=lambda copies: min(task.members[copies[0]], key=sizes.__getitem__, default=-1))  # which stratifies
    answer = partial(_by_head, fit) if is_reader else partial(_by_refitting, learner, fit)
    results = []
    for count in (FOLDS if is_reader and len(task) <= MANY_EXAMPLES else FEWER_FOLDS, 2):
        results.append([each for fold in range(count) for each in _fold(fit, judged[fold::count], answer)])
    return results[0], results[1]


def _fold(
    fit: LMPredictor, held: list[list[int]], answer: Callable[[list[int], list[int]], Predictions]
) -> Iterator[HeldOut]:
    task, out = fit.task, {example for copies in held for example in copies}
    kept = [example for example in range(len(task)) if example not in out]
    if not held or not any(task.members[example] for example in kept):
        return
    table = answer(kept, rows := [first for first, *_ in held])
    for at, example in enumerate(rows):
        if table.spans is None:
            given = frozenset((label,) for label in np.flatnonzero(table.chosen[at]).tolist())
            yield HeldOut(example, frozenset(zip(task.members[example])), given, float(table.confidence[at]))
        else:
            spans = {
                (span["start"], span["end"], task.classes.index(span["label"])): span["score"]
                for span in table.spans[at]
            }
            wanted = frozenset(map(tuple, task.spans[example]))
            yield HeldOut(
                example, wanted, frozenset(spans), max((spans[span] for span in spans.keys() - wanted), default=0.0)
            )


def _by_head(fit: LMPredictor, kept: list[int], held: list[int]) -> Predictions:
    reader, row_of = fit.aggregator, distinct_rows(fit.examples)
    assert isinstance(reader, ReaderAggregator)
    labelled, stand_ins = reader.labelled_features(fit.state), fit.bound.places[len(fit.task) :]
    rows = sorted({row_of[place] for place in [*map(fit.places.__getitem__, kept), *stand_ins]})
    if fit.task.kind.single_label:  # contradictory copies may take a class's last example with them
        targets = labelled.targets.tolist()
        rows = sorted({*rows, *(targets.index(label) for label in set(targets) - {targets[row] for row in rows})})
    head = reader.fit_head(labelled.take(rows))[0]
    logits = head.logits(labelled.features[[row_of[fit.places[example]] for example in held]]).cpu().double().numpy()
    return (
        Predictions(expit(logits), head.threshold)
        if fit.task.kind.multilabel
        else Predictions(softmax(logits + fit.log_prior, 1))
    )


def _by_refitting(learner: Learner, fit: LMPredictor, kept: Sequence[int], held: Sequence[int]) -> Predictions:
    task = fit.task
    other = learner.fit(
        task.with_examples([task.texts[at] for at in kept], [task.labels[at] for at in kept]), fit.aggregator, fit
    )
    with other.lm.caching(fit.lm.fit_cache.copy()):
        return other.predict([task.texts[at] for at in held])
