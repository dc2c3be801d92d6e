"""A student answers where it is sure and the LM elsewhere, with a promised agreement (after Zeighami et al., 2025)."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import bdtr, logit

from batchicl.app.teaching.teacher import Teacher, agrees
from batchicl.prediction.calibration import RISK
from batchicl.prediction.predictions import Predictions, Scores
from batchicl.prediction.predictor import Predictor, Request
from batchicl.task.template import Fields

# The sample is large enough that about this many of its rows may disagree, within the bounds.
DISAGREEMENTS, MIN_ROWS, MAX_ROWS = 20, 300, 3_000
# Each class keeps this share of the rows that the LM would give it. The sample grows, by so many rows at a time, until
# it has enough of each class to show that. A class that the first `MAX_ROWS` lack is taken not to be in the file.
RECALL, FURTHER_ROWS, MAX_ROWS_FOR_CLASSES = 0.8, 100, 20_000
# If a class still has too few, the LM also gets the rows that are likeliest to have it: as many as these are of the
# sample.
DOUBTFUL_ROWS = 5
SHOWN_CLASSES = 10


def check_agreement(agreement: float) -> None:
    if not 0 < agreement <= 0.999:
        raise ValueError(f"--agreement is a share above 0 and up to 0.999, such as 0.97, not {agreement:g}.")


def sample_size(agreement: float) -> int:
    return min(max(round(DISAGREEMENTS / (1 - agreement)), MIN_ROWS), MAX_ROWS)


def drawn(texts: Callable[[], Iterable[Fields]], size: int, seed: str) -> list[Fields]:
    """Rows with a text, each as likely as any other, with replacement. So neither order nor copies matter.

    Any start of the list is such a sample too. After the first `size` come those that rare classes may need.
    """
    count = sum(map(any, texts()))
    draws = max(size, min(count, MAX_ROWS_FOR_CLASSES))
    places = random.Random(seed).choices(range(count), k=draws) if count else []
    wanted = set(places)
    text_at = {at: text for at, text in enumerate(filter(any, texts())) if at in wanted}
    return [text_at[at] for at in places]


def rows_for_classes(classes_of: Callable[[slice], np.ndarray], first: int, available: int) -> int:
    """Return how many rows of a sample it takes, from the `first` on, until each class has enough for its promise.

    `classes_of` asks the LM about some rows, and gives [rows, classes] as booleans. When to stop depends on these
    alone, so the rows of a class stay a fair sample of the student's margins.
    """
    rows = min(first, available)
    counts = classes_of(slice(rows)).sum(0)
    while rows < available:
        is_short = np.array([allowed_misses(count, RECALL) < 0 for count in counts])
        if not (is_short & ((counts > 0) | (rows < MAX_ROWS))).any():
            break
        further = slice(rows, min(rows + FURTHER_ROWS, available))
        counts = counts + classes_of(further).sum(0)
        rows = further.stop
    return rows


def allowed_misses(rows: int, share: float) -> int:
    """The most that so many rows may have, and still show this share of hits. It is -1 if they are too few."""
    return int((bdtr(np.arange(rows), rows, 1 - share) <= RISK).sum()) - 1


def threshold_for(margins: np.ndarray, agreed: np.ndarray, agreement: float) -> float:
    """The student may answer above this margin. Both arrays are of a random sample of the rows.

    The share of all rows that the student answers wrongly only grows as the threshold falls. So exact binomial tests
    from the top, up to the first that fails, need no correction for their number.
    """
    allowed = allowed_misses(len(agreed), agreement)
    wrong = np.sort(margins[~agreed & ~np.isnan(margins)])[::-1]
    # A row at the threshold must not pass it through rounding in another batch.
    return math.inf if allowed < 0 else float(wrong[allowed]) + 1e-4 if allowed < len(wrong) else -math.inf


def class_margins(table: Predictions) -> np.ndarray:
    """[texts, classes] How far each text is from getting each class, in nats. Infinite where it has the class."""
    kept = table.probabilities.clip(1e-300, 1 - 1e-12)
    if table.threshold is None:
        return np.where(table.chosen, np.inf, np.log(kept.max(1, keepdims=True) / kept))
    return np.where(table.chosen, np.inf, logit(table.threshold) - logit(kept))


def class_threshold(margins: np.ndarray, wanted: np.ndarray, missed: np.ndarray) -> float:
    """The student may withhold a class above this margin. `wanted` marks the rows to which the LM gives it."""
    if allowed_misses(int(wanted.sum()), RECALL) >= 0:
        return threshold_for(margins[wanted], ~missed[wanted], RECALL)
    doubtful = np.sort(margins[np.isfinite(margins)])[:DOUBTFUL_ROWS]
    return float(np.nanmax([*doubtful, *margins[missed], -math.inf])) + 1e-4


class Cascade(Predictor):
    """A text that the LM has answered already keeps that answer. With no student, the LM answers all."""

    def __init__(self, student: Predictor | None, teacher: Teacher, sample: Sequence[Fields], agreement: float) -> None:
        super().__init__(teacher.predictor.task, passages=False, exact_matches=False)
        self.student = student
        self.teacher = teacher
        self.label_threshold = teacher.predictor.label_threshold
        self._recalls: list[tuple[Any, int, int]] = []
        if student is None:
            return
        # The student's training rows go to the LM, so they say nothing of the threshold.
        is_known = np.array([text in teacher.asked for text in sample], bool)
        first = sample_size(agreement)
        rows = rows_for_classes(lambda part: teacher(sample[part]).chosen, first, len(sample))
        sample, is_known = sample[:rows], is_known[:rows]
        guesses = student.predict(sample)
        truth = teacher(sample)
        # The test of the agreement is exact only for a number of rows that was fixed beforehand.
        agreed = is_known | agrees(guesses, truth)
        self.threshold = threshold_for(guesses.margins[:first], agreed[:first], agreement)
        missed = truth.chosen & ~guesses.chosen & ~is_known[:, None]  # [rows, classes]
        self.class_thresholds = list(map(class_threshold, class_margins(guesses).T, truth.chosen.T, missed.T))
        lost = missed[self._is_sure(guesses)].sum(0)
        self._recalls = list(zip(self.task.classes, truth.chosen.sum(0).tolist(), lost.tolist(), strict=True))

    def _is_sure(self, guesses: Predictions) -> np.ndarray:
        return (guesses.margins > self.threshold) & (class_margins(guesses) > self.class_thresholds).all(1)

    def score(self, texts: Sequence[Fields], details: bool = False) -> Scores:
        return self.teacher.predictor.score(texts, details)

    def describe_saving(self, by_lm: int, by_student: int) -> str:
        minutes = by_student * self.teacher.seconds_per_text / 60
        share = by_lm / max(by_lm + by_student, 1)
        lines = [f"The LM answered {share:.1%} of them. The student saved about {minutes:,.0f} minutes."]
        lowest = sorted(self._recalls, key=lambda each: (-each[2] / max(each[1], 1), each[1]))[:SHOWN_CLASSES]
        lines += ["Agreement with the LM in the sample, by class, from the lowest:"] * bool(lowest)
        for label, rows, lost in lowest:
            doubt = ", too few for a promise" * (allowed_misses(rows, RECALL) < 0)
            lines.append(f"  {label!r}: {rows - lost} of {rows} rows{doubt}")
        return "\n".join(lines)

    def of_distinct(self, texts: Sequence[Fields], request: Request) -> Predictions:
        model = self.teacher.predictor
        request = request._replace(points=False)  # the two models' are not alike
        if self.student is None:
            return replace(model.of_distinct(texts, request), answered_by=np.full(len(texts), "lm"))
        guesses = self.student.of_distinct(texts, request)
        is_known = np.array([text in self.teacher.asked for text in texts], bool)
        # The student may be older than a correction.
        is_example = np.array([model.support.shared.without(text) in model.exact_matches for text in texts], bool)
        is_sure = self._is_sure(guesses) & ~is_known & ~is_example
        sure = np.flatnonzero(is_sure).tolist()
        known = np.flatnonzero(is_known).tolist()
        answered = self.teacher([texts[row] for row in known])
        readable = np.flatnonzero(~np.isnan(answered.probabilities).any(1)).tolist()
        known = [known[at] for at in readable]  # the others are asked again, for the reason
        rest = sorted(set(range(len(texts))) - {*sure, *known})
        parts = [
            (sure, guesses.take(sure)),
            (known, answered.take(readable)),
            (rest, model.of_distinct([texts[row] for row in rest], request)),
        ]
        table = guesses.scattered(parts, len(texts))
        return replace(table, answered_by=np.where(is_sure, "student", "lm"))
