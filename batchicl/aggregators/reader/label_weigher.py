"""Which of a teacher's labels to believe: a small trained network gives each of them a weight.

The network sees only how each label fares under three probes when its example is left out, so its weights serve any LM
and any task. It adjusts a plain rule, by which a label that the first probe clearly contradicts counts for almost
nothing. That rule does most of the work. `benchmarks/noisy_labels.py` trains the network, and compares the two.
"""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import one_hot

from batchicl.aggregators.reader.ensemble import ProbeEnsemble
from batchicl.aggregators.reader.features import BROAD, LabelledFeatures
from batchicl.aggregators.reader.views import LabelLogProbView, LexicalView, RidgeView

WEIGHTS_FILE = Path(__file__).with_name("weights") / "label_weigher.safetensors"

# The shipped weights depend on all the constants here.
# The judges are the probe with the largest fixed weight, a smoother probe, and the LM's own opinion.
JUDGES = (
    LexicalView("characters", BROAD, penalty=1.0, wording_weight=2.0),
    RidgeView(BROAD, penalty=10.0),
    LabelLogProbView(all_tokens=True),
)
# Each judge gives two inputs for a label and two for the task. The class's size and the task's two sizes follow.
INPUTS = 4 * len(JUDGES) + 3
WIDTH = 16

# Under the rule, an undoubted label counts as this much of a person's. On tuning tasks, 0.5 and 1 did equally well.
TAUGHT_WEIGHT = 0.7
# It has half of that weight if the first judge's score for it trails the best other class's by this much. On tuning
# tasks, this did a little better than 0.3.
DOUBTFUL_LAG = 1.0
# The weight falls along a sigmoid of this slope. Unlike a step, that lets no rounding error tip an answer.
STEEPNESS = 4.0
# Every label keeps this share of the weight, since ridge regression divides by weights.
LEAST_SHARE = 0.01

# The remaining constants bring the network's inputs and outputs to about unit size. They are rough choices.
USUAL_AGREEMENT = 0.6
AGREEMENT_SCALE = 3.0
USUAL_LOG_CLASSES = 1.5
USUAL_LOG_CLASS_SIZE = 3.0
# Sizes are clipped to about the range that training had.
SIZE_LIMIT = 2.5
SHIFT_SCALE = 3.0


class Evidence(NamedTuple):
    """The evidence is all that the network knows of a fit's labels."""

    inputs: Tensor  # [examples, inputs]
    leads: Tensor
    """A lead [examples] is the first judge's score for a label, less its score for the best other class."""

    @classmethod
    @torch.no_grad()
    def of(cls, examples: LabelledFeatures) -> "Evidence":
        """Judge each label of a task with one label a text, by probes that are fitted on all the other examples."""
        assert examples.taught is not None
        _, scores = ProbeEnsemble.fit(JUDGES, examples)  # [examples, classes, judges]
        count, classes, _ = scores.shape
        is_label = one_hot(examples.targets, classes).bool()
        label_scores = (scores * is_label[..., None]).sum(1)  # [examples, judges]
        leads = label_scores - scores.masked_fill(is_label[..., None], -torch.inf).amax(1)
        relative_class_sizes = (classes * is_label.float().mean(0))[examples.targets]
        of_labels = torch.column_stack([leads, label_scores, relative_class_sizes.log()]).asinh()

        # For the task as a whole: how far each judge agrees with the teacher's labels, and with the person's.
        agrees = (STEEPNESS * leads).sigmoid()
        groups = torch.stack([examples.taught, ~examples.taught]).float()  # [2, examples]
        agreement = (groups @ agrees + USUAL_AGREEMENT) / (groups.sum(1, keepdim=True) + 1)
        log_sizes = [math.log(classes) - USUAL_LOG_CLASSES, math.log(count / classes) - USUAL_LOG_CLASS_SIZE]
        sizes = scores.new_tensor(log_sizes).clamp(-SIZE_LIMIT, SIZE_LIMIT)
        of_task = torch.cat([AGREEMENT_SCALE * (agreement.flatten() - USUAL_AGREEMENT), sizes])
        return cls(torch.cat([of_labels, of_task.expand(count, -1)], 1), leads[:, 0])


class LabelWeigher(nn.Module):
    """The network shifts the rule's belief in each label, and the weight of a label that is believed.

    Untrained, it is the plain rule.
    """

    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(INPUTS, WIDTH)
        self.output = nn.Linear(WIDTH, 2)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, evidence: Evidence) -> Tensor:
        """Return a weight [examples] for each label, which lies between 0 and 1."""
        belief_shift, weight_shift = self.output(self.hidden(evidence.inputs).tanh()).T
        belief = (STEEPNESS * (evidence.leads + DOUBTFUL_LAG) + SHIFT_SCALE * belief_shift).sigmoid()
        full_weight = (math.log(TAUGHT_WEIGHT / (1 - TAUGHT_WEIGHT)) + weight_shift).sigmoid()
        return full_weight * (LEAST_SHARE + (1 - LEAST_SHARE) * belief)


def weigh_taught(examples: LabelledFeatures) -> LabelledFeatures:
    """Return the examples with the weights of a teacher's labels lowered. A person's labels keep their weights."""
    if examples.taught is None or not examples.taught.any():
        return examples
    if examples.multilabel:  # the network was trained only on tasks with one label a text
        factors = torch.full_like(examples.weights, TAUGHT_WEIGHT)
    else:
        factors = shipped_weigher(examples.weights.device)(Evidence.of(examples))
    weights = torch.where(examples.taught, examples.weights * factors, examples.weights)
    return examples._replace(weights=weights, taught=None)


@cache
def shipped_weigher(device: torch.device) -> LabelWeigher:
    """Return the network with its shipped weights, which no training of a reader changes."""
    with torch.random.fork_rng(devices=[]):  # initial weights must not use up the caller's random numbers
        weigher = LabelWeigher()
    weigher.load_state_dict(load_file(WEIGHTS_FILE))
    return weigher.requires_grad_(False).to(device)
