"""From the views' scores to logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchicl.aggregators.holdout import shares
from batchicl.aggregators.probes import Batch, fit_logistic
from batchicl.aggregators.reader.network import ReaderNetwork, SupportKV
from batchicl.aggregators.reader.views import View

# With fewer examples than the least, the networks decide alone. The regressions read no more than the most.
MIN_EXAMPLES, MAX_EXAMPLES = 50, 1_000
# The penalty on the correction to the views' weights. 20 to 200 do about equally well.
CORRECTION_L2 = 60.0
# Bounds the transformer's memory when there are many classes.
CELLS_PER_PASS = 16_384
# For multi-label tasks: where the views' weights, the weight of a label's frequency and the intercept start, and the
# penalties on moving them.
VIEW_WEIGHT, RELATIVE_VIEW_WEIGHT, FREQUENCY, INTERCEPT = 0.05, 0.1, 0.2, -1.0
VIEW_L2, FREQUENCY_L2, INTERCEPT_L2 = 4.0, 10.0, 1.0
LOWEST_THRESHOLD, HIGHEST_THRESHOLD = 0.1, 0.5


@dataclass(frozen=True)
class ViewCombiner:
    """Weighs the views for one set of examples.

    With one label a text, it starts from fixed weights. The gate adjusts those to the task, the transformer to the
    query, and a logistic regression corrects them where there are many examples. For multi-label tasks, one logistic
    regression serves every label.
    """

    network: ReaderNetwork
    support_kv: SupportKV | None
    """None for multi-label tasks, in which the networks have no part."""
    coef: Tensor  # [views]
    intercepts: Tensor  # [classes]
    threshold: float = 0.5
    """For multi-label tasks, the probability from which a label is given."""

    @classmethod
    def fit(
        cls, network: ReaderNetwork, views: Sequence[View], loo_scores: Tensor, targets: Tensor, weights: Tensor
    ) -> "ViewCombiner":
        """From leave-one-out scores [examples, classes, views], in balanced order. `targets` may be label sets."""
        if targets.ndim == 2:
            return cls(network, None, *_multilabel_weights(views, loo_scores, targets, weights))
        support_kv = network.encode_support(loo_scores, targets, weights)
        combiner = cls(network, support_kv, loo_scores.new_zeros(len(views)), -size_bias(targets, weights))
        if len(targets) < MIN_EXAMPLES:
            return combiner
        balanced = shares(weights, targets) * weights.sum()
        scores, targets, balanced = (part[:MAX_EXAMPLES] for part in (loo_scores, targets, balanced))
        coef = fit_logistic([Batch(scores, targets, balanced, combiner(scores))], combiner.coef, CORRECTION_L2)
        return replace(combiner, coef=coef)

    def __call__(self, scores: Tensor) -> Tensor:
        """Logits [texts, classes] from the views' scores [texts, classes, views]."""
        logits = scores @ self.coef + self.intercepts
        if self.support_kv is None:
            return logits
        parts = scores.split(CELLS_PER_PASS // scores.shape[1])
        return torch.cat([self.network(self.support_kv, part) for part in parts]) + logits

    def fixed(self, scores: Tensor) -> Tensor:
        """[texts, classes] Under the fixed weights alone, whose scale is the same for every task."""
        return scores @ self.network.fixed_weights


def size_bias(targets: Tensor, weights: Tensor) -> Tensor:
    """[classes] The head start that the views give a class with more examples. It is alike for equal classes.

    Left in, it nearly halves the recall of a class with one or two examples beside classes with dozens.
    """
    sizes = weights @ torch.nn.functional.one_hot(targets).to(weights)
    return 0.5 * (sizes / (sizes + 16)).log()


def best_threshold(probabilities: Tensor, truth: Tensor, counts: Tensor) -> float:
    """For calibrated probabilities, micro-F1 peaks at half of its own best value (Lipton et al., 2014).

    That is far steadier than the place of the peak among a few examples.
    """
    order = probabilities.argsort(descending=True, stable=True)
    right = (counts * truth)[order].cumsum(0)
    given = counts[order].cumsum(0)
    return float((right / (given + right[-1])).max().clamp(LOWEST_THRESHOLD, HIGHEST_THRESHOLD))


def _multilabel_weights(
    views: Sequence[View], loo_scores: Tensor, label_sets: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, float]:
    """The views' weights, each label's intercept, and the threshold."""
    truth = label_sets.to(weights)
    total = weights.sum()
    counts = weights @ truth
    weights = weights[:, None]
    frequency = ((counts - weights * truth + 0.5) / (total - weights + 1)).logit()  # [examples, classes], left out
    inputs = torch.cat([loo_scores, torch.stack([frequency, torch.ones_like(frequency)], -1)], -1)
    inputs, truth, weights = (part[:MAX_EXAMPLES].flatten(0, 1) for part in (inputs, truth, weights.expand_as(truth)))
    of_views = [VIEW_WEIGHT if view.absolute else RELATIVE_VIEW_WEIGHT for view in views]
    start = torch.tensor([*of_views, FREQUENCY, INTERCEPT - math.log(len(counts))])
    l2 = torch.tensor([*[VIEW_L2] * len(views), FREQUENCY_L2, INTERCEPT_L2])
    coef = fit_logistic([Batch.binary(inputs, truth, weights)], start, l2).detach()
    intercepts = coef[-2] * ((counts + 0.5) / (total + 1)).logit() + coef[-1]
    return coef[:-2], intercepts, best_threshold((inputs @ coef).sigmoid(), truth, weights)
