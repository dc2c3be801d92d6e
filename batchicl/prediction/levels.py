"""The answer and the confidence at each level of a tree of classes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchicl.prediction.predictions import DECIMALS, Predictions
from batchicl.task.levels import split_path
from batchicl.task.spelling import label_key
from batchicl.task.task import Task


class LevelAnswers(NamedTuple):
    """These are the texts' answers at one level."""

    level: str
    names: np.ndarray
    """The names [texts] are None where the answer is unsure at this level, or its path ends above it."""
    confidence: np.ndarray
    """The confidence [texts] is the probability that the answer is right down to this level."""

    @property
    def titles(self) -> tuple[str, str]:
        """The columns of the names and of the confidence have these titles."""
        return f"{self.level}_prediction", f"{self.level}_confidence"


def answers_by_level(
    task: Task, table: Predictions, min_confidence: float = 0.0, withheld: np.ndarray | None = None
) -> Iterator[LevelAnswers]:
    """Yield the answers at each of the task's levels, from the top. They all lie on the path of the likeliest class.

    A level's confidence is the sum over the classes below its answer, so it can only fall from one level to the next.
    The boolean `withheld` [texts] marks texts that get no answer at any level.
    """
    levels = task.spec.levels
    if not levels:
        return
    paths = [split_path(label, len(levels)) for label in task.classes]
    best = table.probabilities.argmax(1)
    scope = 1.0 if table.scope is None else table.scope
    for depth, level in enumerate(levels):
        branches = [tuple(map(label_key, path[: depth + 1])) for path in paths]
        is_same_branch = np.array([[branch == other for other in branches] for branch in branches])
        confidence = (table.probabilities * is_same_branch[best]).sum(1) * scope

        names = np.array([path[depth] if depth < len(path) else None for path in paths], object)[best]
        is_sure = confidence.round(DECIMALS) >= min_confidence  # a text that could not be read has NaN
        names[~is_sure] = None
        if withheld is not None:
            names[withheld] = None
        yield LevelAnswers(level, names, confidence)
