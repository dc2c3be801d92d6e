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

# The examples are resampled this many times by default. It is a rough choice, which trades time for steady figures.
RESAMPLES = 32
# `centred_on` takes this many steps, in place of a test of convergence. It is a rough choice, not tuned.
CENTRING_STEPS = 30


def uncertainty(
    model: LMModel, texts: Texts, *, resamples: int = RESAMPLES, seed: int = 0, plot: drawing.Target = None
) -> dict[str, np.ndarray]:
    """Split each answer's uncertainty into the text's ambiguity and the lack of examples, by resampling the examples.

    Args:
        model: A model that is fitted for classification.
        texts: The texts to classify, in any form that `predict` takes.
        resamples: The number of bootstrap resamples of the examples, which is at least 2.
        seed: The random seed with which the resamples are drawn.
        plot: The path of a picture to write, which plots the two parts against each other.

    Returns:
        A dict of arrays with a value for each text. Beside the `prediction` and its `confidence`, it has three
        measures in nats. `total_entropy` is the entropy of the model's probabilities. `expected_entropy` is the mean
        entropy over the resamples. `mutual_information` is the difference, which is high where the resamples disagree.

    Example:
        >>> analysis.uncertainty(model, ["My card was declined."])["mutual_information"]
    """
    bootstrap = Bootstrap(model.require("classification").predictor_, resamples, seed)
    probabilities, entropies = bootstrap(texts)
    result = {"prediction": model.classes_[probabilities.argmax(1)], "confidence": probabilities.max(1)}
    result |= dict(zip(ENTROPIES, entropies.T, strict=True))
    drawing.draw(plot, plots.uncertainty, result)
    return result


class Bootstrap:
    """A bootstrap holds a predictor's refits on resamples of its examples.

    The resamples are drawn once, so a text's result does not depend on the other texts.
    """

    @torch.no_grad()
    @autocast.suspend()
    def __init__(self, predictor: LMPredictor, resamples: int = RESAMPLES, seed: int = 0) -> None:
        if resamples < 2:
            raise ValueError(f"resamples must be at least 2, not {resamples}.")
        examples = predictor.examples
        if examples.targets.bincount().min() == 1:
            warnings.warn("A class with one example cannot be resampled, so uncertainty is understated.", stacklevel=3)
        # The first weighting is the predictor's own, and the resamples follow.
        weights = torch.cat([examples.weights[None], resampled_weights(examples, resamples, seed)])
        self._predictor = predictor
        self._logits = predictor.reweighted(weights)

    @torch.no_grad()
    def __call__(self, texts: Texts) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictor's own probabilities [texts, classes], and the measures [texts, 3] of `ENTROPIES`."""
        logits = self._predictor.collect(self._logits, texts, "Resampling").double()
        own_logits = logits[:, 0]
        probabilities = own_logits.softmax(-1)
        resampled_probabilities = centred_on(own_logits, logits[:, 1:])
        total = entropy(probabilities)
        expected = entropy(resampled_probabilities).mean(1).minimum(total)
        return probabilities.numpy(), torch.stack([total, expected, total - expected], 1).numpy()


def centred_on(logits: Tensor, resampled: Tensor) -> Tensor:
    """Return the resamples' probabilities [texts, resamples, classes], offset so that their mean is that of `logits`.

    A resample has fewer distinct examples, so it is less sure than the model. That artefact is removed by iterative
    scaling, which in turn normalises each resample and offsets each class.
    """
    wanted_log_sums = logits.log_softmax(-1)[:, None] + math.log(resampled.shape[1])
    for _ in range(CENTRING_STEPS):
        resampled = resampled.log_softmax(-1)
        resampled = resampled + wanted_log_sums - resampled.logsumexp(1, keepdim=True)
    return resampled.softmax(-1)


def resampled_weights(examples: Examples, resamples: int, seed: int) -> Tensor:
    """Draw bootstrap weights [resamples, examples] within each class, so that no class is lost.

    A class of n draws n - 1 and scales them up (Rao and Wu, 1988). Drawing n would understate a small class's variance.
    """
    generator = np.random.default_rng(seed)
    weights = np.ones((resamples, len(examples)))
    order = examples.ranks.argsort().cpu().numpy()  # so that the draws do not depend on the caller's order
    targets = examples.targets.cpu().numpy()
    for label in np.unique(targets):
        members = order[targets[order] == label]
        size = len(members)
        if size > 1:
            times_drawn = generator.multinomial(size - 1, np.full(size, 1 / size), resamples)
            weights[:, members] = times_drawn * size / (size - 1)
    return torch.from_numpy(weights).to(examples.weights) * examples.weights


def entropy(probabilities: Tensor) -> Tensor:
    """Return the entropy over the last axis, in nats."""
    return torch.special.entr(probabilities).sum(-1)
