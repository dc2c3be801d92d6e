"""The combiner, which turns the views' scores into logits by a weighted sum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchicl.aggregators.holdout import shares
from batchicl.aggregators.probes import Batch, fit_logistic
from batchicl.aggregators.reader.network import ReaderNetwork, SupportKV
from batchicl.aggregators.reader.views import View

# From this many examples on, a regression corrects the networks' weights. It was measured to help from about here.
MIN_EXAMPLES = 50
# The correction has this L2 penalty. Values from 20 to 200 do about equally well.
CORRECTION_L2 = 60.0

# The remaining constants are rough choices, not tuned.
# The regressions read at most this many examples, which bounds their time.
MAX_EXAMPLES = 1_000
# The transformer takes this many cells (texts times classes) at once, which bounds its memory.
CELLS_PER_PASS = 16_384
# The class-size bias is `SIZE_BIAS_SLOPE * log(size / (size + SIZE_BIAS_EXAMPLES))`. It is taken off the logits.
SIZE_BIAS_SLOPE = 0.5
# The class-size bias levels off for classes with more than about this many examples.
SIZE_BIAS_EXAMPLES = 16

# In a multi-label task, each coefficient of the regression has a start, and an L2 penalty on moving from it.
# A view's weight starts here.
VIEW_WEIGHT = 0.05
# A view's weight starts here instead if its scores are only relative to one another.
RELATIVE_VIEW_WEIGHT = 0.1
VIEW_L2 = 4.0
# The weight of the log-odds of a label's frequency among the examples starts here.
FREQUENCY_WEIGHT = 0.2
FREQUENCY_L2 = 10.0
# The intercept starts here, less the log of the number of labels.
INTERCEPT = -1.0
INTERCEPT_L2 = 1.0
# The decision threshold is clipped to this range, however few the examples are.
LOWEST_THRESHOLD = 0.1
HIGHEST_THRESHOLD = 0.5


@dataclass(frozen=True)
class ViewCombiner:
    """The combiner weighs the views for one set of examples.

    With one label a text, it starts from the network's fixed weights. The gate adjusts those to the task, the
    transformer to the query, and a logistic regression corrects them where there are many examples. In a multi-label
    task, the networks have no part, and one logistic regression serves every label.
    """

    network: ReaderNetwork
    support_kv: SupportKV | None
    """The network's encoding of the examples is None in a multi-label task."""
    coef: Tensor  # [views] the logistic regression's weight for each view
    intercepts: Tensor  # [classes]
    threshold: float = 0.5
    """A multi-label task has this decision threshold."""

    @classmethod
    def fit(
        cls, network: ReaderNetwork, views: Sequence[View], loo_scores: Tensor, targets: Tensor, weights: Tensor
    ) -> "ViewCombiner":
        """Fit a combiner to leave-one-out scores [examples, classes, views], in class-balanced order.

        `targets` holds classes [examples], or a boolean mask [examples, classes] in a multi-label task.
        """
        if targets.ndim == 2:
            coef, intercepts, threshold = _fit_multilabel(views, loo_scores, targets, weights)
            return cls(network, None, coef, intercepts, threshold)
        support_kv = network.encode_support(loo_scores, targets, weights)
        combiner = cls(network, support_kv, loo_scores.new_zeros(len(views)), -size_bias(targets, weights))
        if len(targets) < MIN_EXAMPLES:
            return combiner

        balanced = shares(weights, targets) * weights.sum()
        scores = loo_scores[:MAX_EXAMPLES]
        batch = Batch(scores, targets[:MAX_EXAMPLES], balanced[:MAX_EXAMPLES], offsets=combiner(scores))
        return replace(combiner, coef=fit_logistic([batch], combiner.coef, CORRECTION_L2))

    def __call__(self, scores: Tensor) -> Tensor:
        """Return logits [texts, classes] from the views' scores [texts, classes, views]."""
        by_regression = scores @ self.coef + self.intercepts
        if self.support_kv is None:
            return by_regression
        by_network = torch.cat([self.network(self.support_kv, part) for part in _in_passes(scores)])
        return by_network + by_regression

    def weights(self, scores: Tensor) -> Tensor:
        """Return the weights [texts, views] by which a call sums these scores, before it adds the `intercepts`."""
        if self.support_kv is None:
            return self.coef.expand(len(scores), -1)
        by_network = torch.cat([self.network.query_weights(self.support_kv, part) for part in _in_passes(scores)])
        return by_network + self.coef

    def fixed(self, scores: Tensor) -> Tensor:
        """Return logits [texts, classes] under the fixed weights alone, whose scale is the same for every task."""
        return scores @ self.network.fixed_weights


def _in_passes(scores: Tensor) -> Sequence[Tensor]:
    """Split scores [texts, classes, views] into as many texts at a time as the transformer takes."""
    return scores.split(CELLS_PER_PASS // scores.shape[1])


def size_bias(targets: Tensor, weights: Tensor) -> Tensor:
    """Return the class-size bias [classes]: how much the views favour a class merely for having more examples.

    Left in, it nearly halves the recall of a class with one or two examples beside classes with dozens.
    """
    sizes = weights @ torch.nn.functional.one_hot(targets).to(weights)
    return SIZE_BIAS_SLOPE * (sizes / (sizes + SIZE_BIAS_EXAMPLES)).log()


def best_threshold(probabilities: Tensor, truth: Tensor, counts: Tensor) -> float:
    """Return the threshold for the best micro-F1. Each argument has an entry for every pair of a text and a label.

    For calibrated probabilities, that threshold is half of the best F1 itself (Lipton et al., 2014). This is far
    steadier than the place of the peak among a few examples.
    """
    order = probabilities.argsort(descending=True, stable=True)
    right = (counts * truth)[order].cumsum(0)
    given = counts[order].cumsum(0)
    half_f1 = right / (given + right[-1])
    return float(half_f1.max().clamp(LOWEST_THRESHOLD, HIGHEST_THRESHOLD))


def _fit_multilabel(
    views: Sequence[View], loo_scores: Tensor, label_sets: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, float]:
    """Return the views' weights, each label's intercept, and the threshold, from one regression for all labels."""
    truth = label_sets.to(weights)  # [examples, labels]
    total = weights.sum()
    counts = weights @ truth
    # A label's frequency is an input. It is smoothed, and like the scores it leaves the example out.
    own_weights = weights[:, None]
    loo_frequency = ((counts - own_weights * truth + 0.5) / (total - own_weights + 1)).logit()
    inputs = torch.cat([loo_scores, torch.stack([loo_frequency, torch.ones_like(loo_frequency)], -1)], -1)

    # The regression has a row for each pair of an example and a label.
    pair_inputs = inputs[:MAX_EXAMPLES].flatten(0, 1)
    pair_truth = truth[:MAX_EXAMPLES].flatten()
    pair_weights = own_weights.expand_as(truth)[:MAX_EXAMPLES].flatten()
    view_starts = [VIEW_WEIGHT if view.absolute else RELATIVE_VIEW_WEIGHT for view in views]
    start = torch.tensor([*view_starts, FREQUENCY_WEIGHT, INTERCEPT - math.log(len(counts))])
    l2 = torch.tensor([VIEW_L2] * len(views) + [FREQUENCY_L2, INTERCEPT_L2])
    coef = fit_logistic([Batch.binary(pair_inputs, pair_truth, pair_weights)], start, l2).detach()

    frequency_weight, intercept = coef[-2:]
    frequency = ((counts + 0.5) / (total + 1)).logit()
    threshold = best_threshold((pair_inputs @ coef).sigmoid(), pair_truth, pair_weights)
    return coef[:-2], frequency_weight * frequency + intercept, threshold
