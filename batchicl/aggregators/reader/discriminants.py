"""Linear discriminant analysis with soft labels, which scikit-learn's does not take. It is the mixture's M step."""

from typing import NamedTuple

import torch
from torch import Tensor

# Shrinkage adds this share of the mean variance to each variance. It was chosen on tuning tasks.
SHRINKAGE = 0.25
# A class keeps at least this much weight when a row is left out of it, so that no distance is stretched without bound.
# The value is not tuned.
MIN_REMAINING_SIZE = 0.5


class Discriminant(NamedTuple):
    """A discriminant is a linear rule that scores classes as if equally common, or labels by their log-odds."""

    coef: Tensor  # [components, classes]
    intercepts: Tensor  # [classes]
    own_scores: Tensor
    """The own scores [rows, classes] are those of the rows that the rule was fitted on."""


def fit_classes(points: Tensor, members: Tensor) -> Discriminant:
    """Fit Gaussians with a shared covariance to `points` [rows, components], by the weights `members` [rows, classes].

    A row's own scores leave it out of the classes' means, so that a wrong guess at its class cannot confirm itself.
    """
    sizes = members.sum(0).clamp_min(1e-9)
    means = points.T @ members / sizes  # [components, classes]
    total_scatter = (points.T * members.sum(1)) @ points
    scatter_of_means = (means * sizes) @ means.T
    covariance = (total_scatter - scatter_of_means) / sizes.sum()
    precision = _shrunk_inverse(covariance)
    coef = precision @ means
    intercepts = -(coef * means).sum(0) / 2

    # The mean of a few rows is noisy, so every text seems further from it, and a rare class would lose its recall.
    # `noise` is the squared Mahalanobis distance that this adds.
    noise = (precision * covariance).sum() * members.square().sum(0) / sizes.square()

    # Leaving a row out moves a class's mean straight away from that row, which stretches the distance between them.
    squared_lengths = ((points @ precision) * points).sum(1, keepdim=True)  # [rows, 1]
    squared_distances = squared_lengths - 2 * (points @ coef + intercepts)
    remaining_sizes = (sizes - members).clamp_min(sizes.clamp_max(MIN_REMAINING_SIZE))
    stretch = sizes / remaining_sizes
    own_scores = (squared_lengths - squared_distances * stretch.square() + noise) / 2
    return Discriminant(coef, intercepts + noise / 2, own_scores)


def fit_labels(points: Tensor, members: Tensor, counts: Tensor) -> Discriminant:
    """Fit each label against its absence. `members` [rows, labels] are probabilities, and `counts` [rows] weights.

    A label's covariance is the total one less a matrix of rank one, so one solve serves all (Sherman-Morrison).
    """
    weights = counts / counts.sum()
    shares = (weights @ members).clamp(1e-4, 1 - 1e-4)
    variances = shares * (1 - shares)
    centre = weights @ points
    centred = points - centre
    weighted = centred.T * weights  # [components, rows]
    gaps = weighted @ members / variances  # [components, labels] between the means with and without the label
    coef = _shrunk_inverse(weighted @ centred) @ gaps
    coef = coef / (1 - variances * (coef * gaps).sum(0))  # the correction of rank one
    midpoints = centre[:, None] + (0.5 - shares) * gaps
    intercepts = shares.logit() - (coef * midpoints).sum(0)
    return Discriminant(coef, intercepts, points @ coef + intercepts)


def _shrunk_inverse(covariance: Tensor) -> Tensor:
    ridge = SHRINKAGE * covariance.diagonal().mean() + 1e-6
    shrunk = covariance + ridge * torch.eye(len(covariance)).to(covariance)
    return torch.cholesky_inverse(torch.linalg.cholesky(shrunk))
