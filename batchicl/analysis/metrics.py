"""The measures of one cell."""

import numpy as np
import sacrebleu
from sklearn.metrics import f1_score

from batchicl.analysis.cells import Cell

CALIBRATION_BINS = 10
MIN_PROBABILITY = 1e-12


def correct(cell: Cell) -> np.ndarray:
    """Whether each test row was answered rightly."""
    if not cell.classes:
        return np.array([a.strip() == str(b).strip() for a, b in zip(cell.predictions, cell.truth, strict=True)])
    return np.argmax(cell.predictions, 1) == _targets(cell)


def measures(cell: Cell) -> dict[str, float]:
    """Accuracy, macro-F1, exact match and BLEU are out of 100."""
    right = correct(cell)
    if not cell.classes:
        bleu = sacrebleu.corpus_bleu(cell.predictions, [[str(answer) for answer in cell.truth]], force=True)
        return {"exact_match": 100 * right.mean(), "bleu": bleu.score}
    probabilities, targets = np.array(cell.predictions), _targets(cell)
    truth = targets[:, None] == np.arange(len(cell.classes))
    unseen = ~truth.any(1)  # a class that no example has gets probability 0
    return {
        "accuracy": 100 * right.mean(),
        "macro_f1": 100 * f1_score(targets, probabilities.argmax(1), average="macro", zero_division=0),
        "log_loss": -np.log((probabilities * truth).sum(1).clip(MIN_PROBABILITY)).mean(),
        "brier": (((probabilities - truth) ** 2).sum(1) + unseen).mean(),
        "calibration_error": calibration_error(probabilities.max(1), right),
    }


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """The gap between confidence and accuracy, averaged over equally wide bins by their number of rows."""
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, weights=confidence - right)).sum() / len(right))


def _targets(cell: Cell) -> np.ndarray:
    index_of = {label: index for index, label in enumerate(cell.classes)}
    return np.array([index_of.setdefault(label, len(index_of)) for label in cell.truth])
