"""Linear discriminant analysis with soft labels, which scikit-learn's does not take. It is the mixture's M step."""

from typing import NamedTuple

import torch
from torch import Tensor

# The share of the mean variance that is added to each one. It was chosen on tuning tasks.
SHRINKAGE = 0.25


class Discriminant(NamedTuple):
    """A linear rule that scores the classes as if they were equally common, or each label by its log-odds."""

    coef: Tensor  # [components, classes]
    intercepts: Tensor  # [classes]
    own_scores: Tensor
    """[rows, classes] The scores of the rows that it was fitted on."""


def fit_classes(points: Tensor, members: Tensor) -> Discriminant:
    """Fit Gaussians with a shared covariance to `points` [rows, components], by the weights `members` [rows, classes].

    A row's own scores leave it out of the classes' means, so that a wrong guess at its class cannot confirm itself.
    """
    sizes = members.sum(0).clamp_min(1e-9)
    means = points.T @ members / sizes  # [components, classes]
    covariance = ((points.T * members.sum(1)) @ points - (means * sizes) @ means.T) / sizes.sum()
    precision = _shrunk_inverse(covariance)
    coef = precision @ means
    intercepts = -(coef * means).sum(0) / 2

    # The mean of a few rows is noisy, so every text seems further from it, and a rare class would lose its recall.
    # This is the squared Mahalanobis distance that the noise adds.
    noise = (precision * covariance).sum() * members.square().sum(0) / sizes.square()

    squared_lengths = ((points @ precision) * points).sum(1, keepdim=True)  # [rows, 1]
    squared_distances = squared_lengths - 2 * (points @ coef + intercepts)
    stretch = sizes / (sizes - members).clamp_min(sizes.clamp_max(0.5))  # of a distance, when the row is left out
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
    weighted = (points - centre).T * weights  # [components, rows]
    gaps = weighted @ members / variances  # [components, labels] between the two means
    coef = _shrunk_inverse(weighted @ (points - centre)) @ gaps
    coef = coef / (1 - variances * (coef * gaps).sum(0))
    midpoints = centre[:, None] + (0.5 - shares) * gaps
    intercepts = shares.logit() - (coef * midpoints).sum(0)
    return Discriminant(coef, intercepts, points @ coef + intercepts)


def _shrunk_inverse(covariance: Tensor) -> Tensor:
    ridge = SHRINKAGE * covariance.diagonal().mean() + 1e-6
    return torch.cholesky_inverse(torch.linalg.cholesky(covariance + ridge * torch.eye(len(covariance)).to(covariance)))
