"""The gate: a small trained network that weighs the views for a task, by how well each labels the left-out examples.

The constants only bring the network's inputs and outputs to about unit size. They are rough choices, not tuned, and
saved weights depend on them.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, one_hot

from batchicl.aggregators.holdout import shares

# The gate revises the weights this many times.
ROUNDS = 2
# The networks are told two sizes: the examples per class, and the number of classes. Both are clipped to this value,
# so that they stay within what training met.
LARGEST_SIZE = 20
# The two sizes' logarithms are centred on this value.
USUAL_LOG_SIZE = 1.5
# Some inputs are scaled by `evidence = sqrt(examples / USUAL_EXAMPLES)`, as a z-score grows with the sample's size.
USUAL_EXAMPLES = 16
# A view whose scores have less spread than this is silent, and is left out of the mean over the views.
SILENT_SPREAD = 1e-3
# A floor is added to a spread or a variance before dividing by it.
SPREAD_FLOOR = 0.05
# Inputs that tend to be small are multiplied by this.
INPUT_GAIN = 3
# Each round may scale a weight by up to e, and then shifts it by this multiple of an output.
SHIFT_SCALE = 0.1
# A view's identity vector starts with this standard deviation.
IDENTITY_SCALE = 0.1

# A view's token is made of this many inputs: about the view alone, about it beside the others, and about the task.
MERIT_INPUTS = 6
JOINT_INPUTS = 3
TASK_INPUTS = 5


class ViewGate(nn.Module):
    """The gate has a token for each view, which in each round sees what the view would add to the weighting so far."""

    def __init__(self, views: int, width: int) -> None:
        super().__init__()
        self.identities = nn.Parameter(IDENTITY_SCALE * torch.randn(views, width))
        self.embed = nn.Linear(MERIT_INPUTS + JOINT_INPUTS + TASK_INPUTS, width)
        self.across_views = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 2))
        for weight in self.mlp[-1].parameters():
            nn.init.zeros_(weight)  # so that the untrained gate changes nothing

    def forward(self, start: Tensor, scores: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Revise the views' weights `start` [views] by leave-one-out scores [examples, classes, views]."""
        classes = scores.shape[1]
        truth = one_hot(targets, classes).to(scores)
        # A class's only example says nothing: left out, it has no class to be given.
        has_peer = truth.sum(0)[targets] > 1
        counted = has_peer * shares(weights, targets)
        counted = counted / counted.sum().clamp_min(1e-9)  # [examples]
        sizes = torch.stack([weights.sum() / classes, weights.new_tensor(classes)]).clamp_max(LARGEST_SIZE)
        evidence = (sizes.prod() / USUAL_EXAMPLES).sqrt()

        spread = scores.square().mean((0, 1)).add(1e-8).sqrt()  # [views]
        is_present = (spread > SILENT_SPREAD).to(scores)
        units = scores / (spread + SPREAD_FLOOR)
        merit_inputs = _merit_inputs(units, truth, counted, evidence, spread)

        current = start
        for _ in range(ROUNDS):
            log_probabilities = (scores @ current).log_softmax(-1)
            probabilities = log_probabilities.exp()
            # The slope says how fast the log-likelihood would rise with more of each view.
            slope = INPUT_GAIN * torch.einsum("n,nc,ncv->v", counted, truth - probabilities, units)
            contribution = INPUT_GAIN * current * spread
            # asinh is a soft clip. The slopes pass through it twice, which saved weights depend on.
            joint_inputs = torch.stack([slope.asinh(), (slope * evidence).asinh(), contribution], -1).asinh()

            right_probability = counted @ (truth * probabilities).sum(1)
            log_loss = counted @ -(truth * log_probabilities).sum(1)
            fit = torch.stack([right_probability, log_loss]).asinh()
            task_inputs = torch.cat([sizes.log() - USUAL_LOG_SIZE, fit, counted.sum()[None]]).expand(len(start), -1)

            tokens = self.identities + self.embed(torch.cat([merit_inputs, joint_inputs, task_inputs], -1))
            mean_token = is_present @ gelu(tokens) / is_present.sum().clamp_min(1)
            factor, shift = self.mlp(tokens + self.across_views(mean_token)).unbind(-1)
            current = current * factor.tanh().exp() + SHIFT_SCALE * shift
        return current


def _merit_inputs(units: Tensor, truth: Tensor, counted: Tensor, evidence: Tensor, spread: Tensor) -> Tensor:
    """Measure how well each view does alone, as [views, MERIT_INPUTS], from its scores `units` at unit spread."""
    right = torch.einsum("nc,ncv->nv", truth, units)  # [examples, views] the right class's score
    best_wrong = units.masked_fill(truth[..., None] > 0, -torch.inf).amax(1)
    lead = right - best_wrong
    mean_right = counted @ right
    signal_to_noise = mean_right / (counted @ (right - mean_right).square() + SPREAD_FLOOR).sqrt()
    soft_accuracy = counted @ (INPUT_GAIN * lead).tanh()
    measures = [mean_right, signal_to_noise, signal_to_noise * evidence, counted @ lead, soft_accuracy, spread]
    return torch.stack(measures, -1).asinh()
