"""The estimate of a fitted model's accuracy on new texts, from the cross-validation of its own examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import beta

from batchicl.prediction.cross_validation import CrossValidation, HeldOut
from batchicl.prediction.predictor import Predictor
from batchicl.task.template import Fields
from batchicl.task.unlabelled import MIN_READ, sample_of, to_read
from batchicl.utils.hashing import row_digest

# Intervals hold the truth with this probability.
LEVEL = 0.9
# The folds share their examples, so their mistakes go together (Bates et al., 2021), and a row counts as this much of
# an independent one. It was chosen on tuning tasks, for the interval's coverage.
ROW_WEIGHT = 0.6
# Each doubling of the labels gains about this share of what the one before gained.
NEXT_GAIN = 0.7
# Labelling may stop once twice the labels would, with 90% confidence, add less than this.
LITTLE_GAIN = 0.02
# This is the standard normal quantile for a one-sided 90% bound.
Z_90 = 1.28
# A gain is put into words from this size on, since it then rounds to 2 points.
NOTABLE_GAIN = 0.015
# A class needs this many examples to be judged at all. It is a rough choice, not tuned.
FEW_EXAMPLES = 3
# Every class needs this many examples before labelling may stop. It is a rough choice, not tuned.
ENOUGH_EXAMPLES = 5
# An interval that is wider than this says too little to act on. It is a rough choice, not tuned.
WIDEST = 0.35
# F1's interval comes from this many draws. It is a rough choice, which trades time for steady quantiles.
BOOTSTRAP_DRAWS = 2_000


@dataclass(frozen=True, repr=False)
class AccuracyEstimate:
    """This estimate gives a model's accuracy on new texts, and what more labels would add to it."""

    measure: str
    """The measure is "accuracy", or "F1" for multi-label tasks and spans."""
    accuracy: float
    """The accuracy is the value of that measure on new texts, as a fraction."""
    interval: tuple[float, float]
    """The interval holds the true figure about 9 times in 10."""
    rows: int
    """The estimate rests on this many examples. Any that `suggest` picked, or an adapter learned, do not count."""
    used_unlabelled: bool
    """If true, the figures were lowered, since the model is less sure of unlabelled texts than of the examples."""
    too_few: list[Any]
    """These classes have under three examples. The only example of a class counts as a mistake."""
    gain: float
    """The gain is what twice the labels would likely add to the accuracy."""
    has_enough: bool
    """The labels suffice once every class has five examples, and the gain is under 2 points with 90% confidence."""

    @property
    def is_too_early(self) -> bool:
        """It is too early to judge the model while the interval is too wide to act on."""
        return self.interval[1] - self.interval[0] > WIDEST

    @property
    def advice(self) -> str:
        """The advice is one sentence on whether to label more."""
        if self.has_enough and not self.is_too_early:
            return "Twice the labels would likely add little."
        if self.too_few:
            return "More labels are needed: some classes have under three examples."
        if self.gain >= NOTABLE_GAIN and not self.is_too_early:
            return f"Twice the labels would likely add about {100 * self.gain:.0f} points."
        return "It is too early to tell what more labels would add."

    def headline(self) -> list[str]:
        """Return a sentence or two on the accuracy, and on whether to label more."""
        if not self.rows:
            return ["No example can judge this model. Label some rows at random, with at least two of a class."]
        low, high = (f"{edge:.0%}" for edge in self.interval)
        source = f"from {self.rows} examples by cross-validation"
        if self.is_too_early:
            return [f"It is too early to tell: the {self.measure} is {low} to {high} (90% interval), {source}."]
        verdict = f"The {self.measure} is about {self.accuracy:.0%} (90% interval {low} to {high}), {source}."
        return [verdict, self.advice]


class SelfAssessment:
    """A self-assessment cross-validates a predictor on its examples, and estimates its accuracy from the answers."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        task = predictor.task
        self.folds = CrossValidation(predictor)
        self.held_out = self.folds.run()
        unfair = task.picked | predictor.trained_rows
        self.fair = [each for each in self.held_out if row_digest(task.texts[each.example]) not in unfair]
        """The fair answers are for the examples that are a random sample, and new to the model's weights."""

    def estimate(self, unlabelled: Sequence[Fields] | None = None) -> AccuracyEstimate:
        """Estimate the accuracy. It falls if the model is less sure of `unlabelled` texts, by default the fit's."""
        task = self._predictor.task
        drop = 0.0
        if task.kind.single_label:
            if self._predictor.is_calibrated:
                drop = _drop_in_confidence(self.fair, self._confidence_on(unlabelled))
            right = sum(each.given == each.wanted for each in self.fair)
            right_after_drop = max(right - drop * len(self.fair), 0)
            accuracy, interval = estimate_share(right_after_drop, len(self.fair), ROW_WEIGHT)
        else:
            accuracy, interval = _f1_with_interval(self.fair)

        gain, most_gain = _gain_from_doubling(self.held_out, with_half=self.folds.run(folds=2))
        sizes = dict(zip(task.class_array().tolist(), task.sizes().values(), strict=True))
        return AccuracyEstimate(
            measure="accuracy" if task.kind.single_label else "F1",
            accuracy=accuracy,
            interval=interval,
            rows=len(self.fair),
            used_unlabelled=drop > 0,
            too_few=[label for label, size in sizes.items() if size < FEW_EXAMPLES],
            gain=min(gain, (1 - accuracy) / 2),
            has_enough=most_gain < LITTLE_GAIN and min(sizes.values()) >= ENOUGH_EXAMPLES,
        )

    def _confidence_on(self, unlabelled: Sequence[Fields] | None) -> float | None:
        """Return the model's mean confidence on a sample of unlabelled texts, or None if there are too few."""
        if unlabelled is None:
            return self._predictor.unlabelled_confidence
        sample = to_read(sample_of(unlabelled), self._predictor.task.texts)
        if len(sample) < MIN_READ:
            return None
        return float(np.nanmean(self._predictor.predict(sample).confidence))


def estimate_share(right: float, rows: int, row_weight: float = 1.0) -> tuple[float, tuple[float, float]]:
    """Estimate the share of right answers, with Jeffreys' interval. The estimate is never above the share seen."""
    posterior = beta(0.5 + row_weight * right, 0.5 + row_weight * (rows - right))
    seen = right / max(rows, 1)
    low, high = posterior.interval(LEVEL)
    return min(float(posterior.mean()), seen), (min(float(low), seen), float(high))


def _drop_in_confidence(held: Sequence[HeldOut], unlabelled_confidence: float | None) -> float:
    """Return how much less sure the model is of unlabelled texts than of held-out examples, beyond a standard error."""
    confidences = [each.confidence for each in held if each.given]
    if unlabelled_confidence is None or len(confidences) < 2:
        return 0.0
    standard_error = np.std(confidences, ddof=1) / len(confidences) ** 0.5
    return max(float(np.mean(confidences) - standard_error) - unlabelled_confidence, 0.0)


def _gain_from_doubling(held: Sequence[HeldOut], with_half: Sequence[HeldOut]) -> tuple[float, float]:
    """Return what twice the labels would add, going by what the last doubling did, and an upper bound on that."""
    gain = _f1(held) - _f1(with_half)
    score_with_half = {each.example: _f1([each]) for each in with_half}
    differences = np.array([_f1([each]) - score_with_half.get(each.example, 0.0) for each in held])
    error = np.sqrt(differences @ differences + 1) / max(len(held), 1)  # the 1 keeps a few equal rows from seeming sure
    return max(NEXT_GAIN * gain, 0.0), float(NEXT_GAIN * (max(gain, 0.0) + Z_90 * error))


def _f1_terms(held: Sequence[HeldOut]) -> np.ndarray:
    """Return each row's numerator and denominator [rows, 2] of micro-F1, which with one label a text is accuracy."""
    terms = [(2 * len(each.given & each.wanted), len(each.given) + len(each.wanted)) for each in held]
    return np.array(terms).reshape(-1, 2)


def _f1(held: Sequence[HeldOut]) -> float:
    right, total = _f1_terms(held).sum(0)
    return float(right / max(total, 1))


def _f1_with_interval(held: Sequence[HeldOut]) -> tuple[float, tuple[float, float]]:
    """Estimate F1 by the Bayesian bootstrap, with half a right and half a wrong row added, as in Jeffreys' prior."""
    terms = np.concatenate([_f1_terms(held), [(2, 2), (0, 2)]])
    weights = np.random.default_rng(0).dirichlet([ROW_WEIGHT] * len(held) + [0.5] * 2, BOOTSTRAP_DRAWS)
    right, total = (weights @ terms).T
    low, high = np.quantile(right / total, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    seen = _f1(held)
    return min(float(np.mean(right / total)), seen), (min(float(low), seen), float(high))
