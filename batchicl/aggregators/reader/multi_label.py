"""Several labels: one logistic regression on the views' leave-one-out scores serves every label."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from batchicl.aggregators.reader.views.base import View
from batchicl.probes.logistic import fit_logistic

MAX_EXAMPLES = 1_000
# Where the regression starts, and how firmly: the views' weights, the pull of a label's frequency, and the intercept.
# Equal weights did better as a start than those that the network has for one label.
VIEW_WEIGHT, RELATIVE_VIEW_WEIGHT, FREQUENCY, INTERCEPT = 0.05, 0.1, 0.2, -1.0
FIRMNESS, FREQUENCY_FIRMNESS, INTERCEPT_FIRMNESS = 4.0, 10.0, 1.0
LOWEST_THRESHOLD, HIGHEST_THRESHOLD = 0.1, 0.5


def weigh(views: Sequence[View], scores: Tensor, label_sets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, float]:
    """The views' weights, each label's intercept, and the probability from which a label is given."""
    truth, total = label_sets.to(weights), weights.sum()
    counts, own = weights @ truth, weights[:, None]
    left_out = ((counts - own * truth + 0.5) / (total - own + 1)).logit()  # [examples, classes]
    inputs = torch.cat([scores, torch.stack([left_out, torch.ones_like(left_out)], -1)], -1)
    inputs, truth, own = (part[:MAX_EXAMPLES].flatten(0, 1) for part in (inputs, truth, own.expand_as(truth)))
    of_views = [VIEW_WEIGHT if view.absolute else RELATIVE_VIEW_WEIGHT for view in views]
    start = torch.tensor([*of_views, FREQUENCY, INTERCEPT - math.log(len(counts))])
    l2 = torch.tensor([*[FIRMNESS] * len(views), FREQUENCY_FIRMNESS, INTERCEPT_FIRMNESS])
    found = fit_logistic(inputs, truth, own, start, l2)
    intercepts = found[-2] * ((counts + 0.5) / (total + 1)).logit() + found[-1]
    return found[:-2], intercepts, best_threshold((inputs @ found).sigmoid(), truth, own)


def best_threshold(probabilities: Tensor, truth: Tensor, counts: Tensor) -> float:
    """For calibrated probabilities, micro-F1 peaks at half of its own best value (Lipton et al., 2014).

    That is far steadier than the place of the peak among a few examples.
    """
    order = probabilities.argsort(descending=True, stable=True)
    right, given = (counts * truth)[order].cumsum(0), counts[order].cumsum(0)
    return float((right / (given + right[-1])).max().clamp(LOWEST_THRESHOLD, HIGHEST_THRESHOLD))
