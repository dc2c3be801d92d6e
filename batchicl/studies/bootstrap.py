"""Uncertainty, from how a prediction moves when the examples are resampled (after Xie et al., 2022)."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from batchicl.lm_model import LMModel
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.model import Texts
from batchicl.prediction.predictions import ENTROPIES
from batchicl.protocol import Examples
from batchicl.studies import plots
from batchicl.utils import autocast, drawing

RESAMPLES, CENTRING_STEPS = 32, 30


def uncertainty(
    model: LMModel, texts: Texts, *, resamples: int = RESAMPLES, seed: int = 0, plot: drawing.Target = None
) -> dict[str, np.ndarray]:
    """Split the uncertainty of each answer, by resampling the examples.

    Args:
        model: A fitted model.
        texts: As for `predict`.
        resamples: How many.
        seed: For drawing them.
        plot: A picture file to draw.

    Returns:
        For each text: `prediction`, `confidence`, and in nats `total_entropy` (of the model's probabilities),
        `expected_entropy` (the mean over the resamples) and `mutual_information` (the difference).

    Example:
        >>> analysis.uncertainty(model, ["My card was declined."])["mutual_information"]
    """
    probabilities, entropies = Bootstrap(model.require("classification").predictor_, resamples, seed)(texts)
    result = {"prediction": model.classes_[probabilities.argmax(1)], "confidence": probabilities.max(1)}
    result |= dict(zip(ENTROPIES, entropies.T, strict=True))
    drawing.draw(plot, plots.uncertainty, result)
    return result


class Bootstrap:
    """The resamples are drawn once, so a text's result does not depend on the other texts."""

    @torch.no_grad()
    @autocast.suspend()
    def __init__(self, fit: LMPredictor, resamples: int = RESAMPLES, seed: int = 0) -> None:
        if resamples < 2:
            raise ValueError(f"resamples must be at least 2, not {resamples}.")
        self.fit = fit
        if fit.examples.targets.bincount().min() == 1:
            warnings.warn("A class with one example cannot be resampled, so uncertainty is understated.", stacklevel=3)
        weights = torch.cat([fit.examples.weights[None], resampled_weights(fit.examples, resamples, seed)])
        self.logits = fit.reweighted(weights)

    @torch.no_grad()
    def __call__(self, texts: Texts) -> tuple[np.ndarray, np.ndarray]:
        """The fit's own probabilities [texts, classes], and the measures [texts, 3]."""
        logits = self.fit.collect(self.logits, texts, "Resampling").double()
        probabilities = logits[:, 0].softmax(-1)
        total = entropy(probabilities)
        expected = entropy(centred_on(logits[:, 0], logits[:, 1:])).mean(1).minimum(total)
        return probabilities.numpy(), torch.stack([total, expected, total - expected], 1).numpy()


def centred_on(logits: Tensor, resampled: Tensor) -> Tensor:
    """Probabilities [texts, resamples, classes], with each class's logits offset so that their mean is the fit's.

    A resample has fewer distinct examples, so it is less sure than the model. That is an artefact.
    """
    wanted = logits.log_softmax(-1)[:, None] + math.log(resampled.shape[1])
    for _ in range(CENTRING_STEPS):
        resampled = resampled.log_softmax(-1)
        resampled = resampled + wanted - resampled.logsumexp(1, keepdim=True)
    return resampled.softmax(-1)


def resampled_weights(examples: Examples, resamples: int, seed: int) -> Tensor:
    """[resamples, examples] Within each class, so none is lost.

    A class of n draws n - 1 and scales them up (Rao and Wu, 1988). Drawing n would understate a small class's variance.
    """
    chance = np.random.default_rng(seed)
    weights = np.ones((resamples, len(examples)))
    order = examples.ranks.argsort().cpu().numpy()
    targets = examples.targets.cpu().numpy()
    for label in np.unique(targets):
        members = order[targets[order] == label]
        if (size := len(members)) > 1:
            weights[:, members] = chance.multinomial(size - 1, np.full(size, 1 / size), resamples) * size / (size - 1)
    return torch.from_numpy(weights).to(examples.weights)


def entropy(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities).sum(-1)
