"""The cascade, in which a student answers where it is sure and the LM elsewhere.

The student's thresholds are set on a random sample, so that the answers reach a target agreement with the LM's own
(after Zeighami et al., 2025).
"""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtr, logit

from batchicl.app.teaching.lm_teacher import LMTeacher, agrees
from batchicl.prediction.abstention import RISK
from batchicl.prediction.predictions import Predictions, Scores
from batchicl.prediction.predictor import Predictor, Request
from batchicl.task.template import Fields

# These constants are rough choices, not tuned. The tests of agreement and recall are exact whatever their values.

# The sample is large enough that about this many of its rows may disagree, within the two bounds.
DISAGREEMENTS = 20
MIN_ROWS = 300
MAX_ROWS = 3_000
# No higher target is accepted, since `MAX_ROWS` rows could hardly show it.
MAX_AGREEMENT = 0.999
# Each class keeps this share of the rows that the LM would give it.
RECALL = 0.8
# The sample grows by this many rows at a time, up to the limit, until it has enough of each class to show that recall.
# A class that the first `MAX_ROWS` lack is taken not to be in the file.
FURTHER_ROWS = 100
MAX_ROWS_FOR_CLASSES = 20_000
# If a class still has too few rows, the LM also gets the rows that are likeliest to have it. They are the same share of
# the file as this many rows are of the sample.
DOUBTFUL_ROWS = 5
# This is added to each threshold, so that a row that lies on it does not pass through rounding in another batch.
ROUNDING_ALLOWANCE = 1e-4
# The report at the end of a job lists this many classes.
SHOWN_CLASSES = 10


class _ClassRecall(NamedTuple):
    """Of the sampled `rows` to which the LM gives a `label`, the cascade has `lost` some to the student's answers."""

    label: Any
    rows: int
    lost: int

    @property
    def lost_share(self) -> float:
        return self.lost / max(self.rows, 1)


def check_agreement(agreement: float) -> None:
    """Refuse a target agreement that no sample could show."""
    if not 0 < agreement <= MAX_AGREEMENT:
        raise ValueError(f"--agreement is a share above 0 and up to {MAX_AGREEMENT}, such as 0.97, not {agreement:g}.")


def sample_size(agreement: float) -> int:
    """Return how many rows the test of a target agreement is made on."""
    wanted = round(DISAGREEMENTS / (1 - agreement))
    return min(max(wanted, MIN_ROWS), MAX_ROWS)


def draw_sample(texts: Callable[[], Iterable[Fields]], size: int, seed: str) -> list[Fields]:
    """Draw rows that have a text, uniformly and with replacement, so that neither order nor copies bias the sample.

    Any start of the list is such a sample too. After the first `size` rows come further ones, which rare classes may
    need.
    """
    count = sum(map(any, texts()))
    draws = max(size, min(count, MAX_ROWS_FOR_CLASSES))
    places = random.Random(seed).choices(range(count), k=draws) if count else []
    wanted = set(places)
    text_at = {at: text for at, text in enumerate(filter(any, texts())) if at in wanted}
    return [text_at[at] for at in places]


def rows_for_classes(classes_of: Callable[[slice], np.ndarray], first: int, available: int) -> int:
    """Return how many rows of a sample it takes, from the `first` on, until each class has enough to test its recall.

    `classes_of` asks the LM about some rows, and gives [rows, classes] as booleans. When to stop depends on these
    alone, so the rows of a class stay a fair sample of the student's margins.
    """
    rows = min(first, available)
    counts = classes_of(slice(rows)).sum(0)
    while rows < available:
        is_short = np.array([allowed_misses(count, RECALL) < 0 for count in counts])
        may_be_in_file = (counts > 0) | (rows < MAX_ROWS)
        if not (is_short & may_be_in_file).any():
            break
        further = slice(rows, min(rows + FURTHER_ROWS, available))
        counts = counts + classes_of(further).sum(0)
        rows = further.stop
    return rows


def allowed_misses(rows: int, share: float) -> int:
    """Return the most misses with which so many rows still show this share of hits, or -1 if the rows are too few."""
    p_values = bdtr(np.arange(rows), rows, 1 - share)  # for each number of misses
    return int((p_values <= RISK).sum()) - 1


def threshold_for(margins: np.ndarray, agreed: np.ndarray, agreement: float) -> float:
    """Return the margin above which the student may answer. Both arrays are of a random sample of the rows.

    The share of all rows that the student answers wrongly only grows as the threshold falls. So exact binomial tests
    from the top, up to the first that fails, need no correction for their number.
    """
    allowed = allowed_misses(len(agreed), agreement)
    if allowed < 0:
        return math.inf
    wrong_margins = np.sort(margins[~agreed & ~np.isnan(margins)])[::-1]
    if allowed >= len(wrong_margins):
        return -math.inf
    return float(wrong_margins[allowed]) + ROUNDING_ALLOWANCE


def class_margins(table: Predictions) -> np.ndarray:
    """Return how far each text is from getting each class [texts, classes], in nats.

    It is infinite for a class that the text has.
    """
    probabilities = table.probabilities.clip(1e-300, 1 - 1e-12)  # so that the logarithms are finite
    if table.threshold is None:
        distances = np.log(probabilities.max(1, keepdims=True) / probabilities)
    else:
        distances = logit(table.threshold) - logit(probabilities)
    return np.where(table.chosen, np.inf, distances)


def class_threshold(margins: np.ndarray, wanted: np.ndarray, missed: np.ndarray) -> float:
    """Return the margin above which the student may withhold one class.

    `wanted` marks the sampled rows to which the LM gives the class, and `missed` marks those among them from which the
    student withholds it.
    """
    if allowed_misses(int(wanted.sum()), RECALL) >= 0:
        return threshold_for(margins[wanted], ~missed[wanted], RECALL)
    doubtful = np.sort(margins[np.isfinite(margins)])[:DOUBTFUL_ROWS]
    return float(np.nanmax([*doubtful, *margins[missed], -math.inf])) + ROUNDING_ALLOWANCE


class Cascade(Predictor):
    """A predictor that lets the student answer the texts that it is sure of, and asks the LM about the others.

    A text that the LM has answered already keeps that answer. With no student, the LM answers every text.
    """

    def __init__(
        self, student: Predictor | None, teacher: LMTeacher, sample: Sequence[Fields], agreement: float
    ) -> None:
        super().__init__(teacher.predictor.task, passages=False, exact_matches=False)
        self.student = student
        self.teacher = teacher
        self.label_threshold = teacher.predictor.label_threshold
        self._recalls: list[_ClassRecall] = []
        if student is not None:
            self._set_thresholds(student, sample, agreement)

    def _set_thresholds(self, student: Predictor, sample: Sequence[Fields], agreement: float) -> None:
        """Compare the student with the LM on the sample, and set the thresholds for agreement and for recall."""
        teacher = self.teacher
        # The student's training rows go to the LM, so they say nothing of the threshold.
        is_known = np.array([text in teacher.asked for text in sample], bool)
        fixed_rows = sample_size(agreement)
        rows = rows_for_classes(lambda part: teacher(sample[part]).chosen, fixed_rows, len(sample))
        sample, is_known = sample[:rows], is_known[:rows]
        guesses = student.predict(sample)
        truth = teacher(sample)

        # The test of the agreement is exact only for a number of rows that was fixed beforehand.
        agreed = is_known | agrees(guesses, truth)
        self.threshold = threshold_for(guesses.margins[:fixed_rows], agreed[:fixed_rows], agreement)

        missed = truth.chosen & ~guesses.chosen & ~is_known[:, None]  # [rows, classes]
        self.class_thresholds = list(map(class_threshold, class_margins(guesses).T, truth.chosen.T, missed.T))
        wanted = truth.chosen.sum(0).tolist()
        lost = missed[self._is_sure(guesses)].sum(0).tolist()
        self._recalls = list(map(_ClassRecall, self.task.classes, wanted, lost))

    def _is_sure(self, guesses: Predictions) -> np.ndarray:
        """Mark the texts [texts] whose guesses pass the threshold for agreement and every class's threshold."""
        return (guesses.margins > self.threshold) & (class_margins(guesses) > self.class_thresholds).all(1)

    def score(self, texts: Sequence[Fields], details: bool = False) -> Scores:
        return self.teacher.predictor.score(texts, details)

    def describe_saving(self, by_lm: int, by_student: int) -> str:
        """Say how much time the student saved, and which classes agreed least with the LM in the sample."""
        minutes = by_student * self.teacher.seconds_per_text / 60
        share = by_lm / max(by_lm + by_student, 1)
        lines = [f"The LM answered {share:.1%} of them. The student saved about {minutes:,.0f} minutes."]
        lowest = sorted(self._recalls, key=lambda recall: (-recall.lost_share, recall.rows))[:SHOWN_CLASSES]
        if lowest:
            lines.append("Agreement with the LM in the sample, by class, from the lowest:")
        for label, rows, lost in lowest:
            doubt = ", too few for a guarantee" if allowed_misses(rows, RECALL) < 0 else ""
            lines.append(f"  {label!r}: {rows - lost} of {rows} rows{doubt}")
        return "\n".join(lines)

    def of_distinct(self, texts: Sequence[Fields], request: Request) -> Predictions:
        model = self.teacher.predictor
        request = request._replace(points=False)  # the two models' points are in different spaces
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
        known = [known[at] for at in readable]  # an unreadable text is asked again, to get its error message
        rest = sorted(set(range(len(texts))) - {*sure, *known})
        parts = [
            (sure, guesses.take(sure)),
            (known, answered.take(readable)),
            (rest, model.of_distinct([texts[row] for row in rest], request)),
        ]
        table = guesses.scattered(parts, len(texts))
        return replace(table, answered_by=np.where(is_sure, "student", "lm"))
