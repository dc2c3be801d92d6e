"""Weighing a teacher's labels: one that the other examples clearly contradict counts for almost nothing.

`benchmarks/noisy_labels.py` compares this rule with fixed weights, and with a network that is trained for the job.
"""

import torch
from torch import Tensor

from batchicl.aggregators.reader.ensemble import ProbeEnsemble
from batchicl.aggregators.reader.features import BROAD, LabelledFeatures
from batchicl.aggregators.reader.views import LexicalView

# One probe judges the labels: the ridge regression on characters and latents, which has the largest fixed weight.
JUDGE = LexicalView("characters", BROAD, penalty=1.0, wording_weight=2.0)
# A teacher's label that is in no doubt counts as this much of a person's. On tuning tasks, 0.5 and 1 did equally well.
TAUGHT_WEIGHT = 0.7
# A label has half of that weight if the judge's score for it trails the best other class's by this much. On tuning
# tasks, this did a little better than 0.3.
DOUBTFUL_LAG = 1.0
# The weight falls along a sigmoid of this slope. Unlike a step, that lets no rounding error tip an answer.
STEEPNESS = 4.0
# No weight falls under this share, since ridge regression divides by it.
LEAST_SHARE = 0.01


def weigh_taught(examples: LabelledFeatures) -> LabelledFeatures:
    """Return the examples with the weights of a teacher's labels lowered. A person's labels keep their weights."""
    if examples.taught is None or not examples.taught.any():
        return examples
    factors = torch.full_like(examples.weights, TAUGHT_WEIGHT)
    if not examples.multilabel:
        belief = (STEEPNESS * (label_leads(examples) + DOUBTFUL_LAG)).sigmoid()
        factors = factors * belief.clamp_min(LEAST_SHARE)
    weights = torch.where(examples.taught, examples.weights * factors, examples.weights)
    return examples._replace(weights=weights, taught=None)


@torch.no_grad()
def label_leads(examples: LabelledFeatures) -> Tensor:
    """Return how far each example's label leads the best other class [examples], when the example is left out."""
    _, loo_scores = ProbeEnsemble.fit([JUDGE], examples)
    return lead_of_labels(loo_scores[..., 0], examples.targets)


def lead_of_labels(scores: Tensor, targets: Tensor) -> Tensor:
    """Return the lead [examples] of each target's score over the best other one, from scores [examples, classes]."""
    own = scores.gather(1, targets[:, None])[:, 0]
    return own - scores.scatter(1, targets[:, None], -torch.inf).amax(1)
