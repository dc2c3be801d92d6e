"""Semi-supervised learning: a Gaussian mixture over the latents of unlabelled texts, started from the reader's answers.

The classes share a covariance, so the result is a linear rule. Where a text has several labels, each label has a
mixture of two classes. The constants were chosen on tuning tasks, by `benchmarks/robustness.py`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchicl.aggregators.probes import Scaler
from batchicl.aggregators.reader.discriminants import Discriminant, fit_classes, fit_labels
from batchicl.aggregators.reader.features import Features, LabelledFeatures
from batchicl.aggregators.reader.subspaces import Subspaces, parts_of, standardise

MAX_EXAMPLES, ROUNDS = 1_000, 9
# The mixture's weight against the reader's logits during EM.
EM_WEIGHT = 0.35
# Its weight afterwards, with so many examples a class. It falls with this power of their number.
USUAL_WEIGHT, USUAL_EXAMPLES, EXAMPLES_POWER = 0.45, 4, -0.7
# With one example a class, or only their names, the reader's bias hides unequal shares, so it gets only this share of
# that weight. The share grows to the whole at two examples a class.
ONE_EXAMPLE_SHARE = 0.2
# The weight also grows from nothing to the whole between these numbers of distinct texts, so it never jumps.
FEWEST_TEXTS, ENOUGH_TEXTS = 20, 80
# Likewise between these values of `evenness`. Two classes reach them at shares of 89 to 11, and of 64 to 36.
UNEVEN, EVEN = 0.25, 0.85
# Made-up texts, as a share of the real ones, which are spread evenly so that no class's share can reach 0.
SMOOTHING = 0.05
# In the M step, a text counts by this power of its confidence, so doubtful and off-topic texts count little.
CONFIDENCE_POWER = 3
# A subspace counts by the root of how far its classes lie apart, and their sum is partly levelled to the usual spread.
USUAL_SPREAD, LEVELLING_POWER = 4.5, -0.3
# Summed logits are far too sure. Of the confidence that they add to the reader's, this share is real.
REAL_CONFIDENCE = 0.15
WEIGHTS = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
# The standard deviation of the noise in each coefficient, over that of the scores, times the number of distinct texts.
NOISE = 20.0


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


@torch.no_grad()
def fit_mixture(subspaces: Subspaces, logits: Tensor, labelled: LabelledFeatures, seed: int) -> Mixture | None:
    """Fit the rule from the reader's `logits` [texts, classes], unless the texts deserve no weight.

    The `seed` is for the noise that hides the texts, so it must not be saved.
    """
    problem = MixtureProblem.of(subspaces, logits, labelled)
    distinct_texts = float(subspaces.counts.sum())
    weight = _full_weight(labelled) * _ramp(distinct_texts, FEWEST_TEXTS, ENOUGH_TEXTS)
    if weight and not labelled.multilabel:
        # Where one class fills the file, the rule would split it to fill the others.
        weight *= _ramp(evenness(problem.estimate_shares()), UNEVEN, EVEN)
    if not weight:
        return None

    rule = problem.fit_rule()
    coef = torch.cat([basis @ part for basis, part in zip(subspaces.bases, rule.coef, strict=True)])
    # The coefficients are a weighted sum of the texts' latents, so they would show what is peculiar to each text.
    # Latents vary little in most directions, so noise in all of them hides that, and hardly moves a score.
    scores = rule.scores(subspaces.texts)
    noise = torch.randn(coef.shape, generator=torch.Generator().manual_seed(seed), dtype=coef.dtype)
    coef = coef + NOISE / distinct_texts * scores.std(0) * noise
    intercepts = rule.intercepts - torch.cat(subspaces.means) @ coef

    if labelled.multilabel:
        sharpness = 1 / (1 + torch.tensor(WEIGHTS))  # both are log-odds, so they are averaged
    else:
        sharpness = torch.stack([_find_sharpness(problem.logits, problem.logits + each * scores) for each in WEIGHTS])
    parts = coef, intercepts, sharpness, torch.tensor([weight])
    return Mixture(*subspaces.scaler, *(part.to(subspaces.scaler.centre) for part in parts))


def evenness(shares: Tensor) -> float:
    """Rescale the effective number of classes, so that it is 0 if one class has all texts, and 1 for equal shares."""
    return float((1 / shares.square().sum() - 1) / (len(shares) - 1))


class Rule(NamedTuple):
    """The subspaces' discriminants, weighted so that their scores add up."""

    coef: Tensor  # [subspaces, components, classes]
    intercepts: Tensor  # [classes]

    def scores(self, points: Tensor) -> Tensor:
        """Score `points` [subspaces, texts, components], as [texts, classes]."""
        return (points @ self.coef).sum(0) + self.intercepts


@dataclass(frozen=True)
class MixtureProblem:
    """What expectation-maximisation runs on. The examples join the texts, with their labels held fixed."""

    points: Tensor  # [subspaces, texts + examples, components]
    counts: Tensor  # [texts]
    logits: Tensor  # [texts, classes] the reader's
    known: Tensor  # [examples, classes]
    multilabel: bool

    @classmethod
    def of(cls, subspaces: Subspaces, logits: Tensor, labelled: LabelledFeatures) -> "MixtureProblem":
        points = torch.cat([subspaces.texts, subspaces.project(labelled.features[:MAX_EXAMPLES])], 1)
        known = labelled.truth[:MAX_EXAMPLES].cpu().double()
        return cls(points, subspaces.counts, logits.cpu().double(), known, labelled.multilabel)

    def estimate_shares(self) -> Tensor:
        """Estimate each class's share of the texts, by EM in which the shares are free."""
        classes = self.logits.shape[1]
        scores = torch.zeros_like(self.logits)
        shares = scores.new_full((classes,), 1 / classes)
        for _ in range(ROUNDS):
            members = (self.logits + EM_WEIGHT * scores + (shares + SMOOTHING / classes).log()).softmax(1)
            shares = self.counts @ members / self.counts.sum()
            scores = self._maximise(members)[1]
        return shares

    def fit_rule(self) -> Rule:
        """Fit the rule by EM. Here the classes' shares stay equal, since free ones would amplify the reader's bias."""
        scores = self.logits if self.multilabel else torch.zeros_like(self.logits)
        for _ in range(ROUNDS):
            logits = self.logits + EM_WEIGHT * scores
            members = (logits / (1 + EM_WEIGHT)).sigmoid() if self.multilabel else logits.softmax(1)
            rule, scores = self._maximise(members)
        if self.multilabel:
            return rule._replace(intercepts=rule.intercepts + _find_offset(self.logits, scores))
        return rule

    def _maximise(self, members: Tensor) -> tuple[Rule, Tensor]:
        """The M step, from the probabilities `members` [texts, classes]. It gives the rule, and the texts' scores."""
        if self.multilabel:
            counts = torch.cat([self.counts, self.counts.new_ones(len(self.known))])
            fits = [fit_labels(points, torch.cat([members, self.known]), counts) for points in self.points]
        else:
            counts = self.counts * members.amax(1) ** CONFIDENCE_POWER
            counts = counts * self.counts.sum() / counts.sum()
            fits = [fit_classes(points, torch.cat([members * counts[:, None], self.known])) for points in self.points]
        each = Discriminant(*map(torch.stack, zip(*fits, strict=True)))  # with an axis of subspaces first
        weights = self._weigh_subspaces(each)
        rule = Rule(weights[:, None, None] * each.coef, weights @ each.intercepts)
        return rule, torch.einsum("s,stc->tc", weights, each.own_scores[:, : len(members)])

    def _weigh_subspaces(self, each: Discriminant) -> Tensor:
        texts = self.points[:, : len(self.counts)]
        scores = texts @ each.coef + each.intercepts[:, None]  # [subspaces, texts, classes]
        spread = (scores.var(2, correction=0) @ self.counts / self.counts.sum()).sqrt() / USUAL_SPREAD + 1e-3
        return (spread / spread.mean()).sqrt() * spread.mean() ** LEVELLING_POWER / len(spread)


def _full_weight(labelled: LabelledFeatures) -> float:
    truth = labelled.truth
    examples_per_class = max(float(truth.sum()), 1) / truth.shape[1]
    weight = min(USUAL_WEIGHT * (examples_per_class / USUAL_EXAMPLES) ** EXAMPLES_POWER, WEIGHTS[-1])
    if labelled.multilabel:
        return weight
    return weight * float(np.interp(examples_per_class, [1, 2], [ONE_EXAMPLE_SHARE, 1]))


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


def _find_offset(logits: Tensor, scores: Tensor) -> Tensor:
    """Levels the scores with the reader's logits at the number of labels that it expects. They would give too few."""
    expected = int(logits.sigmoid().sum().clamp_min(1))
    return logits.flatten().topk(expected).values[-1] - scores.flatten().topk(expected).values[-1]
