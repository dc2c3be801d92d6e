"""Semi-supervised learning: the linear rule that a mixture over unlabelled texts gives, and how much it counts.

The constants were chosen on tuning tasks, by `benchmarks/robustness.py`.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchicl.aggregators.probes import Scaler
from batchicl.aggregators.reader.em import MixtureProblem
from batchicl.aggregators.reader.features import Features, LabelledFeatures
from batchicl.aggregators.reader.subspaces import Subspaces, parts_of, standardise

# Its weight against the reader's logits, with so many examples a class. It falls with this power of their number.
USUAL_WEIGHT, USUAL_EXAMPLES, EXAMPLES_POWER = 0.45, 4, -0.7
# With several labels, each label's rule rests on few texts, and a larger weight lost on two tuning tasks of three.
MULTILABEL_WEIGHT = 0.25
# With one example a class, or only their names, the reader's bias hides unequal shares, so it gets only this share of
# that weight. The share grows to the whole at two examples a class.
ONE_EXAMPLE_SHARE = 0.12
# The weight also grows from nothing to the whole between these numbers of distinct texts, so it never jumps.
FEWEST_TEXTS, ENOUGH_TEXTS = 20, 80
# Likewise between these values of `evenness`. Two classes reach them at shares of 85 to 15, and of 58 to 42.
UNEVEN, EVEN = 0.35, 0.95
# Summed logits are far too sure. Of the confidence that they add to the reader's, this share is real.
REAL_CONFIDENCE = 0.15
WEIGHTS = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)


class Mixture(NamedTuple):
    """The linear rule that the mixture gives. It is all that is kept of the texts."""

    centre: Tensor  # [width] of the examples
    scale: Tensor  # [width] of the examples
    coef: Tensor  # [width, classes]
    intercepts: Tensor  # [classes]
    sharpness: Tensor
    """For each of `WEIGHTS`, the inverse temperature that keeps the sum with the reader's logits calibrated."""
    max_weight: Tensor
    """Its weight for the examples and texts that it was fitted on."""

    def scores(self, texts: Features) -> Tensor:
        """Score the classes, as [texts, classes]."""
        return torch.cat(standardise(texts, Scaler(self.centre, self.scale)), 1) @ self.coef + self.intercepts

    def serves(self, texts: Features) -> bool:
        """Tell whether it can score such features. A saved one cannot, if an encoder has since come or gone."""
        return sum(part[0].numel() for part in parts_of(texts[:1])) == len(self.coef)

    def weight_beside(self, labelled: LabelledFeatures) -> float:
        """Give its weight against the reader's logits. Examples that are added to a saved model can only lower it."""
        return min(_full_weight(labelled), float(self.max_weight))

    def blend(self, logits: Tensor, scores: Tensor, weight: float) -> Tensor:
        return float(np.interp(weight, WEIGHTS, self.sharpness.tolist())) * (logits + weight * scores)


def choose_weight(problem: MixtureProblem, labelled: LabelledFeatures) -> float:
    """Decide how much the mixture counts against the reader's logits. With 0, it is not worth fitting."""
    weight = _full_weight(labelled) * _ramp(float(problem.counts.sum()), FEWEST_TEXTS, ENOUGH_TEXTS)
    if weight and not labelled.multilabel:
        # Where one class fills the file, the rule would split it to fill the others.
        weight *= _ramp(evenness(problem.estimate_shares()), UNEVEN, EVEN)
    return weight


def fit_mixture(problem: MixtureProblem, subspaces: Subspaces, texts: Features, weight: float) -> Mixture:
    """Fit the rule in the subspaces, and restate it on the features themselves, in a form that a save may hold."""
    rule = problem.fit_rule()
    coef = torch.cat([basis @ part for basis, part in zip(subspaces.bases, rule.coef, strict=True)])
    if not problem.multilabel:
        coef = coef - coef.mean(1, keepdim=True)  # what all classes share has no bearing on the answer
    mean = torch.cat(subspaces.means)
    centred = torch.cat(standardise(texts, subspaces.scaler), 1).cpu().double() - mean  # [texts, width]
    coef = _sparsify(coef, centred, int(problem.counts.sum()))
    scores = centred @ coef + rule.intercepts
    if problem.multilabel:
        sharpness = 1 / (1 + torch.tensor(WEIGHTS))  # both are log-odds, so they are averaged
    else:
        sharpness = torch.stack([_find_sharpness(problem.logits, problem.logits + each * scores) for each in WEIGHTS])
    parts = coef, rule.intercepts - mean @ coef, sharpness, torch.tensor([weight])
    return Mixture(*subspaces.scaler, *(part.to(subspaces.scaler.centre) for part in parts))


def _sparsify(coef: Tensor, centred: Tensor, kept: int) -> Tensor:
    """Soft-threshold each class's coefficients so that `kept` are left, and restore the spread of the texts' scores.

    The coefficients are a weighted sum of the texts' latents, so thousands of them would show which texts were read.
    What is peculiar to a text lies mostly in the small ones, and on tuning tasks those add no accuracy.
    """
    if kept >= len(coef):
        return coef
    threshold = coef.abs().topk(kept + 1, dim=0).values[-1]
    sparse = coef.sign() * (coef.abs() - threshold).relu()
    return sparse * (centred @ coef).std(0) / (centred @ sparse).std(0).clamp_min(1e-9)


def evenness(shares: Tensor) -> float:
    """Rescale the effective number of classes, so that it is 0 if one class has all texts, and 1 for equal shares."""
    return float((1 / shares.square().sum() - 1) / (len(shares) - 1))


def _full_weight(labelled: LabelledFeatures) -> float:
    truth = labelled.truth
    examples_per_class = max(float(truth.sum()), 1) / truth.shape[1]
    scarcity = (examples_per_class / USUAL_EXAMPLES) ** EXAMPLES_POWER
    if labelled.multilabel:
        return min(MULTILABEL_WEIGHT * scarcity, WEIGHTS[-1])
    return USUAL_WEIGHT * scarcity * float(np.interp(examples_per_class, [1, 2], [ONE_EXAMPLE_SHARE, 1]))


def _ramp(value: float, low: float, high: float) -> float:
    return float(np.interp(value, [low, high], [0, 1]))


def _find_sharpness(before: Tensor, after: Tensor) -> Tensor:
    """Find the inverse temperature at which the logits `after` are only a little surer than those `before`."""

    def confidence(logits: Tensor) -> Tensor:
        return logits.softmax(1).amax(1).mean()

    scales = torch.logspace(-2, 0, 41, dtype=after.dtype)
    reached = [confidence(scale * after) for scale in scales]
    wanted = confidence(before).lerp(reached[-1], REAL_CONFIDENCE)
    return after.new_tensor(np.interp(wanted, reached, scales))
