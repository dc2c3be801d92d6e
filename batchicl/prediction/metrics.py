"""How good predictions are, row by row. Evaluation and training both measure with these."""

import numpy as np

from batchicl.prediction.predictions import Predictions

MIN_PROBABILITY = 1e-12
CALIBRATION_BINS = 10


def correct(predictions: Predictions, truth: np.ndarray) -> np.ndarray:
    """[texts] Whether each answer is exactly right. `truth` is boolean [texts, classes]."""
    return (predictions.chosen == truth).all(1)


def log_loss(predictions: Predictions, truth: np.ndarray) -> np.ndarray:
    """[texts] In nats. For multi-label tasks it is summed over the labels. A text with no answer has the worst."""
    probabilities = np.nan_to_num(predictions.probabilities)
    if predictions.threshold is None:
        return -np.log((probabilities * truth).sum(1).clip(MIN_PROBABILITY))
    return -np.log(np.where(truth, probabilities, 1 - probabilities).clip(MIN_PROBABILITY)).sum(1)


def by_row(predictions: Predictions, truth: np.ndarray) -> dict[str, np.ndarray]:
    """The log loss, and then the main scores, which are out of 100."""
    losses = log_loss(predictions, truth)
    right = 100.0 * correct(predictions, truth)
    chosen = predictions.chosen
    if predictions.threshold is None:
        return {"log loss": losses, "accuracy": right}
    sizes = chosen.sum(1) + truth.sum(1)
    f1 = np.where(sizes > 0, 200 * (chosen & truth).sum(1) / sizes.clip(1), 100)
    return {"log loss": losses, "F1 by row": f1, "exact match": right}


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """The gap between confidence and accuracy, averaged over equally wide bins by their number of rows."""
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, weights=confidence - right)).sum() / len(right))
