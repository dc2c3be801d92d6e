"""Synthetic tasks for the reader, whose features are made up and so need no data and no LM."""

import random

import torch
from torch import Tensor
from torch.nn.functional import normalize

from batchicl.aggregators.reader.features import STATE_SHAPE, Features
from batchicl.train.on_latents.banks import FeatureSet

# The constants are rough choices, not tuned.
# A row's hidden concept vector, and each state that shows the vector, have this many dimensions.
CONCEPTS = 16
HIDDEN = 64
ROWS_PER_CLASS = 24
# The number of classes is log-uniform from 2 up to this many times as many.
CLASS_COUNT_RANGE = 8
# The classes' means lie between 1 and 1 plus this many standard deviations from the origin.
SEPARATION_RANGE = 3
# A class's wording lies up to this many standard deviations along the direction of its class.
MAX_WORDING_STRENGTH = 3
# The states and the LM's label scores have noise with these standard deviations.
STATE_NOISE = 0.5
LABEL_SCORE_NOISE = 0.1
# The LM's opinion of a row is scaled by this to give its label scores.
LABEL_SCORE_SCALE = 0.5


def synthetic_bank(seed: str) -> FeatureSet:
    """Make a task whose labels are a noisy linear function of a hidden concept vector.

    Each of the made-up LM's states shows that vector more or less clearly.
    """
    generator = torch.Generator().manual_seed(random.Random(seed).getrandbits(32))

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    # The classes are Gaussians of equal covariance, for which the true posterior is a logistic regression.
    class_count = int(2 * CLASS_COUNT_RANGE ** uniform())
    directions = normalize(normal(class_count, CONCEPTS), dim=-1)
    targets = torch.arange(class_count).repeat(ROWS_PER_CLASS)
    separation = 1 + SEPARATION_RANGE * uniform()
    concepts = separation * directions[targets] + normal(len(targets), CONCEPTS)

    # Each pooling has a clarity, and each band of depth has its own within that.
    clarity = uniform(STATE_SHAPE[0], 1, 1) * uniform(*STATE_SHAPE, 1)
    mixing = normal(*STATE_SHAPE, HIDDEN, CONCEPTS) / CONCEPTS**0.5

    def states_of(vectors: Tensor) -> Tensor:
        signal = torch.einsum("pbhc,rc->rpbh", mixing, vectors)  # [rows, poolings, bands + 1, hidden]
        return clarity * signal + STATE_NOISE * normal(len(vectors), *STATE_SHAPE, HIDDEN)

    # The LM's opinion has some knowledge of the concepts, noise for each row, and a bias for each label.
    knowledge = uniform() * concepts @ directions.T
    opinion = knowledge + normal(len(targets), class_count) + normal(class_count)
    label_scores = LABEL_SCORE_SCALE * opinion[:, None] + LABEL_SCORE_NOISE * normal(len(targets), 2, class_count)

    wording_concepts = MAX_WORDING_STRENGTH * uniform() * directions + normal(class_count, CONCEPTS)
    wordings = _features(states_of(wording_concepts), label_scores[:class_count])
    features = _features(states_of(concepts), label_scores)
    return FeatureSet(features, targets, shown=torch.zeros_like(targets, dtype=torch.bool), wordings=wordings)


def _features(states: Tensor, label_scores: Tensor) -> Features:
    """Return the features of empty texts of one field, with no sentence encoder."""
    texts = [("",)] * len(states)
    return Features(texts, states, label_scores, states[:, :0], torch.empty(len(states), 1, 0))
