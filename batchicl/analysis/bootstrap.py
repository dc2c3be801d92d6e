"""Uncertainty, from how a prediction moves when the examples are resampled (after Xie et al., 2022)."""

import warnings

import numpy as np
import torch
from torch import Tensor

from batchicl import autocast
from batchicl.analysis import plots
from batchicl.auto import AutoBatchICL, Texts, fit_of
from batchicl.fitted import Fitted
from batchicl.protocol import Examples

RESAMPLES = 32
MEASURES = ("total_entropy", "expected_entropy", "mutual_information")


def uncertainty(
    model: AutoBatchICL, texts: Texts, *, resamples: int = RESAMPLES, seed: int = 0, plot: plots.Target = None
) -> dict[str, np.ndarray]:
    """For each text: `prediction` and `confidence`, and three entropies in nats.

    `total_entropy` is that of the mean prediction over resamples, `expected_entropy` the mean of their entropies,
    and `mutual_information` the difference.
    """
    probabilities, entropies = Bootstrap(fit_of(model, "classification"), resamples, seed)(texts)
    result = {"prediction": model.classes_[probabilities.argmax(1)], "confidence": probabilities.max(1)}
    result |= dict(zip(MEASURES, entropies.T, strict=True))
    plots.draw(plot, plots.uncertainty, result)
    return result


class Bootstrap:
    """The resamples are drawn once, so a text's result does not depend on the other texts."""

    @torch.no_grad()
    @autocast.suspended()
    def __init__(self, fit: Fitted, resamples: int = RESAMPLES, seed: int = 0) -> None:
        if resamples < 2:
            raise ValueError(f"resamples must be at least 2, not {resamples}.")
        self.fit = fit
        if fit.examples.targets.bincount().min() == 1:
            warnings.warn("A class with one example cannot be resampled, so uncertainty is understated.", stacklevel=3)
        weights = torch.cat([fit.examples.weights[None], resampled_weights(fit.examples, resamples, seed)])
        self.logits = fit.aggregator.reweighted(fit.lm, fit.state, fit.examples, weights)

    @torch.no_grad()
    def __call__(self, texts: Texts) -> tuple[np.ndarray, np.ndarray]:
        """The fit's own probabilities [texts, classes], and the measures [texts, 3]."""
        probabilities = self.fit.collect(self.logits, texts, "Resampling").double().softmax(-1)
        resampled = probabilities[:, 1:]
        total, expected = entropy(resampled.mean(1)), entropy(resampled).mean(1)
        return probabilities[:, 0].numpy(), torch.stack([total, expected, (total - expected).clamp_min(0)], 1).numpy()


def resampled_weights(examples: Examples, resamples: int, seed: int) -> Tensor:
    """[resamples, examples] Within each class, so none is lost.

    A class of n draws n - 1 and scales them up (Rao and Wu, 1988). Drawing n would understate a small class's variance.
    """
    chance, weights = np.random.default_rng(seed), np.ones((resamples, len(examples)))
    order, targets = examples.ranks.argsort().cpu().numpy(), examples.targets.cpu().numpy()
    for label in np.unique(targets):
        members = order[targets[order] == label]
        if (size := len(members)) > 1:
            weights[:, members] = chance.multinomial(size - 1, np.full(size, 1 / size), resamples) * size / (size - 1)
    return torch.from_numpy(weights).to(examples.weights)


def entropy(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities).sum(-1)
