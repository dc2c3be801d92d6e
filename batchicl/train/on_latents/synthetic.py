"""Synthetic logistic tasks in the manner of TART (Bhatia et al., 2023), which need neither data nor an LM."""

import random

import torch
from torch import Tensor

from batchicl.aggregators.reader.features import STATE_SHAPE, Features
from batchicl.train.on_latents.banks import Bank

CONCEPTS, HIDDEN = 16, 64
ROWS_PER_CLASS = 24


def synthetic_bank(seed: str) -> Bank:
    """Labels are a noisy linear function of a hidden concept vector, which each state shows more or less clearly."""
    generator = torch.Generator().manual_seed(random.Random(seed).getrandbits(32))

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    classes = int(2 * 8 ** uniform())
    directions = torch.nn.functional.normalize(normal(classes, CONCEPTS), dim=-1)
    targets = torch.arange(classes).repeat(ROWS_PER_CLASS)
    # Gaussian classes of equal covariance, for which the true posterior is a logistic regression.
    concepts = (1 + 3 * uniform()) * directions[targets] + normal(len(targets), CONCEPTS)
    clarity = uniform(STATE_SHAPE[0], 1, 1) * uniform(*STATE_SHAPE, 1)
    mixing = normal(*STATE_SHAPE, HIDDEN, CONCEPTS) / CONCEPTS**0.5

    def states(vectors: Tensor) -> Tensor:
        return clarity * torch.einsum("pbhc,rc->rpbh", mixing, vectors) + 0.5 * normal(
            len(vectors), *STATE_SHAPE, HIDDEN
        )

    opinion = uniform() * concepts @ directions.T + normal(len(targets), classes) + normal(classes)
    label_scores = 0.5 * opinion[:, None] + 0.1 * normal(len(targets), 2, classes)
    wordings = states(3 * uniform() * directions + normal(classes, CONCEPTS))
    shown = torch.zeros_like(targets, dtype=torch.bool)
    return Bank(_features(states(concepts), label_scores), targets, shown, _features(wordings, label_scores[:classes]))


def _features(states: Tensor, label_scores: Tensor) -> Features:
    """Of empty texts, and with no encoder."""
    return Features([("",)] * len(states), states, label_scores, states[:, :0], torch.empty(len(states), 1, 0))
