"""Which views to trust in this task, inferred from how well each of them labels the left-out examples."""

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from batchicl.aggregators.holdout import shares

ROUNDS = 2
# More examples a class, or classes, than were met in training are shown to the network as this.
LARGEST_SIZE = 20
_OWN, _JOINT, _TASK = 6, 3, 5


class ViewGate(nn.Module):
    """A token for each view. In each round it sees what the view would add to the weighting so far, and revises it."""

    def __init__(self, views: int, width: int) -> None:
        super().__init__()
        self.identities = nn.Parameter(0.1 * torch.randn(views, width))
        self.embed = nn.Linear(_OWN + _JOINT + _TASK, width)
        self.across_views = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 2))
        for weight in self.mlp[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, start: Tensor, scores: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """[views] Their weights, from those at the `start` and leave-one-out scores [examples, classes, views]."""
        truth = one_hot(targets, scores.shape[1]).to(scores)
        # A class's only example says nothing: left out, it has no class to be given.
        counted = (truth.sum(0)[targets] > 1) * shares(weights, targets)
        counted = counted / counted.sum().clamp_min(1e-9)
        sizes = torch.stack([weights.sum() / scores.shape[1], weights.new_tensor(scores.shape[1])])
        sizes = sizes.clamp_max(LARGEST_SIZE)
        evidence = (sizes.prod() / 16).sqrt()
        spread = scores.square().mean((0, 1)).add(1e-8).sqrt()  # [views]
        present, units = (spread > 1e-3).to(scores), scores / (spread + 0.05)
        own = _merits(units, truth, counted, evidence, spread)
        current = start
        for _ in range(ROUNDS):
            log_probabilities = (scores @ current).log_softmax(-1)
            probabilities = log_probabilities.exp()
            slope = torch.einsum("n,nc,ncv->v", counted, truth - probabilities, units)
            joint = torch.stack([(3 * slope).asinh(), (3 * slope * evidence).asinh(), 3 * current * spread], -1)
            fit = torch.stack([counted @ (truth * probabilities).sum(1), counted @ -(truth * log_probabilities).sum(1)])
            task = torch.cat([sizes.log() - 1.5, fit.asinh(), counted.sum()[None]]).expand(len(start), -1)
            tokens = self.identities + self.embed(torch.cat([own, joint.asinh(), task], -1))
            pooled = present @ nn.functional.gelu(tokens) / present.sum().clamp_min(1)
            factor, shift = self.mlp(tokens + self.across_views(pooled)).unbind(-1)
            current = current * factor.tanh().exp() + 0.1 * shift
        return current


def _merits(units: Tensor, truth: Tensor, counted: Tensor, evidence: Tensor, spread: Tensor) -> Tensor:
    """[views, measures] How well each view does alone."""
    right = torch.einsum("nc,ncv->nv", truth, units)
    lead = right - units.masked_fill(truth[..., None] > 0, -torch.inf).amax(1)
    mean = counted @ right
    clarity = mean / (counted @ (right - mean).square() + 0.05).sqrt()
    measures = [mean, clarity, clarity * evidence, counted @ lead, counted @ (3 * lead).tanh(), spread]
    return torch.stack(measures, -1).asinh()
