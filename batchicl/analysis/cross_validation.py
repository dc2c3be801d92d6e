"""Each example's answer from a model that was fitted without it. Leave-one-out scores would leak through the head."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, softmax

from batchicl.aggregators import ReaderAggregator
from batchicl.aggregators.holdout import distinct_rows
from batchicl.aggregators.reader.features import Features
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.predictions import Predictions
from batchicl.prediction.predictor import Predictor
from batchicl.task.copies import group_near_copies
from batchicl.utils.hashing import row_digest

# The reader refits only its head. Other aggregators, and many examples, cost more.
FOLDS, FEWER_FOLDS, MANY_EXAMPLES = 10, 5, 500

Item = tuple[int, ...]
"""The index of a class, after the start and the end if it is a span's."""


class HeldOut(NamedTuple):
    example: int
    wanted: frozenset[Item]
    given: frozenset[Item]
    confidence: float
    scores: dict[Item, float]
    """The probability of each class, or of each span that was given."""


def cross_validate(fit: Predictor) -> tuple[list[HeldOut], list[HeldOut]]:
    """From all the other folds, and from half of the examples. Near copies count once, and share a fold."""
    task = fit.task
    groups = near_copies(fit)
    sizes = Counter(label for copies in groups for label in {label for at in copies for label in task.members[at]})
    judged = [copies for copies in groups if not task.kind.single_label or sizes[task.members[copies[0]][0]] > 1]
    judged.sort(key=lambda copies: min(task.members[copies[0]], key=sizes.__getitem__, default=-1))  # which stratifies
    answer = partial(_by_refitting, fit)
    folds = FEWER_FOLDS
    if isinstance(fit, LMPredictor) and isinstance(fit.aggregator, ReaderAggregator):
        answer = partial(_by_head, fit, _features_apart(fit, groups))
        folds = FOLDS if len(task) <= MANY_EXAMPLES else FEWER_FOLDS
    # A class with one example shows how often a text is of a class that the model has not seen (Good, 1953).
    alone = [
        HeldOut(first, frozenset(zip(task.members[first])), frozenset(), 0.0, {})
        for first, *_ in groups
        if judged and task.kind.single_label and sizes[task.members[first][0]] == 1
    ]
    results = []
    for count in (folds, 2):
        results.append([each for fold in range(count) for each in _fold(fit, judged[fold::count], answer)])
    return results[0] + alone, results[1] + alone


def near_copies(fit: Predictor) -> list[list[int]]:
    """The examples in groups, of which each starts with one that was drawn at random, if it has any."""
    task = fit.task
    order = sorted(task.content_order(), key=lambda at: row_digest(task.texts[at]) in task.picked)
    return [[order[row] for row in rows] for rows in group_near_copies([fit.support.texts[at] for at in order])]


def _features_apart(fit: LMPredictor, groups: list[list[int]]) -> dict[int, Features]:
    """Of each example that the LM read with a near copy, and so its label, in view: read again without that."""
    featuriser = fit.state.featuriser
    ids = fit.examples.text_ids.tolist()
    shown = set(featuriser.shown)
    again = {}
    for copies in groups:
        first, *others = map(fit.places.__getitem__, copies)
        if any(other in shown and ids[other] != ids[first] for other in others):
            again[copies[0]] = first
        for other in others:
            ids[other] = ids[first]
    if not again:
        return {}
    examples = replace(fit.examples, text_ids=fit.examples.text_ids.new_tensor(ids))
    features = featuriser.of_examples(fit.lm, examples, list(again.values()))
    return {example: features[[row]] for row, example in enumerate(again)}


def _fold(
    fit: Predictor, held: list[list[int]], answer: Callable[[list[int], list[int]], Predictions]
) -> Iterator[HeldOut]:
    task = fit.task
    out = {example for copies in held for example in copies}
    kept = [example for example in range(len(task)) if example not in out]
    if not held or not any(task.members[example] for example in kept):
        return
    table = answer(kept, rows := [first for first, *_ in held])
    for at, example in enumerate(rows):
        if table.spans is None:
            given = frozenset((label,) for label in np.flatnonzero(table.chosen[at]).tolist())
            scores: dict[Item, float] = {(label,): float(each) for label, each in enumerate(table.probabilities[at])}
            yield HeldOut(example, frozenset(zip(task.members[example])), given, float(table.confidence[at]), scores)
        else:
            scores = {
                (span["start"], span["end"], task.classes.index(span["label"])): span["score"]
                for span in table.spans[at]
            }
            wanted = frozenset(map(tuple, task.spans[example]))
            yield HeldOut(example, wanted, frozenset(scores), 0.0, scores)


def _by_head(fit: LMPredictor, apart: dict[int, Features], kept: list[int], held: list[int]) -> Predictions:
    reader = fit.aggregator
    row_of = distinct_rows(fit.examples)
    assert isinstance(reader, ReaderAggregator)
    labelled = reader.labelled_features(fit.state)
    stand_ins = fit.bound.places[len(fit.task) :]
    rows = sorted({row_of[place] for place in [*map(fit.places.__getitem__, kept), *stand_ins]})
    if fit.task.kind.single_label:  # contradictory copies may take a class's last example with them
        targets = labelled.targets.tolist()
        rows = sorted({*rows, *(targets.index(label) for label in set(targets) - {targets[row] for row in rows})})
    head = reader.fit_head(labelled.take(rows))[0]
    features = [apart.get(example) or labelled.features[[row_of[fit.places[example]]]] for example in held]
    examples = Features.join(features)
    blended = head.logits(examples)
    if mixture := fit.state.mixture:
        blended = mixture.blend_held_out(blended, examples.texts)
    logits = blended.cpu().double().numpy()
    return (
        Predictions(expit(logits), head.threshold)
        if fit.task.kind.multilabel
        else Predictions(softmax(logits + fit.log_prior, 1))
    )


def _by_refitting(fit: Predictor, kept: list[int], held: list[int]) -> Predictions:
    task = fit.task
    other: Any = fit.refit(task.with_examples([task.texts[at] for at in kept], [task.labels[at] for at in kept]))
    with other.lm.caching(fit.lm.fit_cache.copy()) if isinstance(fit, LMPredictor) else nullcontext():
        return other.predict([task.texts[at] for at in held])
