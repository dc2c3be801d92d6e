"""Cross-validation: each example's answer from a model that was fitted without it.

The reader's leave-one-out scores would be quicker, but an example's label would leak through the head into its answer.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchicl.prediction.predictions import Predictions
from batchicl.prediction.predictor import Predictor
from batchicl.task.copies import group_near_copies
from batchicl.utils.hashing import row_digest

# Ten folds are the usual number.
FOLDS = 10
# Five are used where a fold is dear: for many examples, or a whole new fit.
FEWER_FOLDS = 5
# Above this many examples, even a quick fold counts as dear. It is a rough choice, not tuned.
MANY_EXAMPLES = 500

Item = tuple[int, ...]
"""An item is one label of a text, as the index of its class. A span's start and end come before that index."""


class HeldOut(NamedTuple):
    """A held-out answer is what a model that was fitted without an example answered for it."""

    example: int
    wanted: frozenset[Item]
    given: frozenset[Item]
    confidence: float
    scores: dict[Item, float]
    """The scores are the probability of each class, or of each span that was given."""


class CrossValidation:
    """This class deals a predictor's examples into folds. Near copies share a fold, and only one of them is judged.

    Only a person's labels can judge a model, so by default a teacher's examples are learned from in every fold. With
    `of_taught`, the teacher's examples are held out in turn instead, and the person's are always learned from.
    """

    def __init__(self, predictor: Predictor, of_taught: bool = False) -> None:
        self._predictor = predictor
        self._task = task = predictor.task
        self.near_copies = group_examples(predictor)
        sizes: Counter[int] = Counter()  # how many groups have each class
        for group in self.near_copies:
            sizes.update({label for example in group for label in task.members[example]})

        # The only example of a class cannot be held out, since the model would then lack the class.
        self._judged: list[list[int]] = []
        self._alone: list[int] = []
        origins = task.origins
        for group in self.near_copies:
            if origins[group[0]].is_taught != of_taught:
                continue
            if task.kind.single_label and sizes[task.members[group[0]][0]] == 1:
                self._alone.append(group[0])
            else:
                self._judged.append(group)
        # Sorted by their rarest class and then dealt out in turn, the groups make stratified folds.
        self._judged.sort(key=lambda group: min(task.members[group[0]], key=sizes.__getitem__, default=-1))

        quick_answers = predictor.quick_cross_validator(self.near_copies)
        self._answer = quick_answers or self._answer_by_refitting
        self._usual_folds = FOLDS if quick_answers and len(task) <= MANY_EXAMPLES else FEWER_FOLDS

    def run(self, folds: int | None = None) -> list[HeldOut]:
        """Hold out each fold in turn, and return the answers for all of them."""
        folds = folds or self._usual_folds
        answers = [answer for fold in range(folds) for answer in self._hold_out(self._judged[fold::folds])]
        if not self._judged:
            return answers
        # A class with one example shows how often a text is of a class that the model has not seen (Good, 1953).
        # So such an example counts as a mistake.
        return answers + [HeldOut(example, self._labels(example), frozenset(), 0.0, {}) for example in self._alone]

    def _hold_out(self, groups: list[list[int]]) -> Iterator[HeldOut]:
        task = self._task
        held = {example for group in groups for example in group}
        kept = [example for example in range(len(task)) if example not in held]
        if not held or not any(task.members[example] for example in kept):
            return
        judged = [group[0] for group in groups]
        table = self._answer(kept, judged)
        for row, example in enumerate(judged):
            scores: dict[Item, float] = {}
            if table.spans is None:
                scores |= {(label,): float(chance) for label, chance in enumerate(table.probabilities[row])}
                given = frozenset((label,) for label in np.flatnonzero(table.chosen[row]).tolist())
                yield HeldOut(example, self._labels(example), given, float(table.confidence[row]), scores)
            else:
                for span in table.spans[row]:
                    scores[span["start"], span["end"], task.classes.index(span["label"])] = span["score"]
                yield HeldOut(example, frozenset(map(tuple, task.spans[example])), frozenset(scores), 0.0, scores)

    def _labels(self, example: int) -> frozenset[Item]:
        return frozenset((label,) for label in self._task.members[example])

    def _answer_by_refitting(self, kept: list[int], held: list[int]) -> Predictions:
        task = self._task
        others = task.take(kept)
        # The whole fit has read the held-out texts already.
        refitted = self._predictor.refit(others).with_cache(self._predictor.new_cache())
        return refitted.predict([task.texts[at] for at in held])


def group_examples(predictor: Predictor) -> list[list[int]]:
    """Group the examples that are near copies. A group starts with a person's, and one drawn at random, if it can."""
    task = predictor.task
    origins = task.origins

    def unfitness_to_judge(example: int) -> tuple[bool, bool]:
        return origins[example].is_taught, row_digest(task.texts[example]) in task.picked

    order = sorted(task.content_order(), key=unfitness_to_judge)
    groups = group_near_copies([predictor.support.texts[example] for example in order])
    return [[order[position] for position in group] for group in groups]
