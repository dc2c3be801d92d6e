"""Measures of predictions against true labels, which evaluation and training share.

Throughout, `truth` is a boolean array [texts, classes].
"""

import numpy as np

from batchicl.prediction.predictions import MIN_PROBABILITY, Predictions

# The calibration error uses this many bins, which is the usual number.
CALIBRATION_BINS = 10


def correct(predictions: Predictions, truth: np.ndarray) -> np.ndarray:
    """Return whether each text's answer is exactly right."""
    return (predictions.chosen == truth).all(1)


def log_loss(predictions: Predictions, truth: np.ndarray) -> np.ndarray:
    """Return each text's log loss in nats, which for a multi-label task is summed over the labels.

    A text with no answer counts as giving every class a probability of 0.
    """
    probabilities = np.nan_to_num(predictions.probabilities)
    if predictions.threshold is None:
        of_true_class = (probabilities * truth).sum(1)
        return -np.log(of_true_class.clip(MIN_PROBABILITY))
    of_true_outcomes = np.where(truth, probabilities, 1 - probabilities)
    return -np.log(of_true_outcomes.clip(MIN_PROBABILITY)).sum(1)


def by_row(predictions: Predictions, truth: np.ndarray) -> dict[str, np.ndarray]:
    """Return each text's log loss, and then its main scores, which are out of 100."""
    losses = log_loss(predictions, truth)
    right = 100.0 * correct(predictions, truth)
    if predictions.threshold is None:
        return {"log loss": losses, "accuracy": right}
    chosen = predictions.chosen
    shared = (chosen & truth).sum(1)
    total = chosen.sum(1) + truth.sum(1)
    f1 = np.where(total > 0, 100 * 2 * shared / total.clip(1), 100)  # giving no label is right where there is none
    return {"log loss": losses, "F1 by row": f1, "exact match": right}


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """Return the gap between confidence and accuracy, averaged over equally wide bins by their number of rows."""
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    summed_gaps = np.bincount(bins, weights=confidence - right)
    return float(np.abs(summed_gaps).sum() / len(right))
