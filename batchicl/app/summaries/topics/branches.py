"""The candidates for a topic, which are the branches of Ward's tree over a sample, and what is measured of each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import expit, xlogy

# Before the tree is built, each point is replaced by the mean of its nearest ones, which makes loose topics purer.
SMOOTHING_TEXTS = 10
# In a small sample, that mean is of one in this many texts, but of no fewer than the minimum.
SMOOTHING_ONE_IN = 40
FEWEST_SMOOTHING_TEXTS = 3
# Closure is measured on this share of the sample, and on at least so many neighbours.
NEIGHBOUR_SHARE = 0.02
FEWEST_NEIGHBOURS = 8
# A part of a known class may grow by this factor from one period to the next, and still not be new.
USUAL_GROWTH = 2.0
# The regression that allows for changed shares of the classes has this penalty, and is fitted in so many steps.
PENALTY = 5.0
NEWTON_STEPS = 4


@dataclass(frozen=True)
class Branches:
    """Sets of texts, any two of which are disjoint or nested."""

    inside: np.ndarray
    """A matrix [branches, texts] with 1 for a branch's own texts, and otherwise 0."""
    neighbours: np.ndarray
    """Each text's nearest other texts [texts, neighbours]."""

    @classmethod
    def grow(cls, points: np.ndarray, rows: np.ndarray, fewest_rows: int, largest_share: float) -> "Branches":
        """Cluster the unit `points` [texts, width]. `rows` [texts] has each text's number of copies."""
        from scipy.cluster.hierarchy import linkage

        count = len(points)
        cosines = points @ points.T
        np.fill_diagonal(cosines, np.inf)
        width = max(int(NEIGHBOUR_SHARE * count), FEWEST_NEIGHBOURS)
        nearest = np.argsort(-cosines, 1, kind="stable")[:, : max(width + 1, SMOOTHING_TEXTS)]
        smoothing = int(np.clip(count // SMOOTHING_ONE_IN, FEWEST_SMOOTHING_TEXTS, SMOOTHING_TEXTS))
        smoothed = unit_length(points[nearest[:, :smoothing]].mean(1))
        members = [[text] for text in range(count)]
        for first, second, *_ in linkage(smoothed, "ward"):
            members.append(members[int(first)] + members[int(second)])
        members = [own for own in members if len(own) <= largest_share * count and rows[own].sum() >= fewest_rows]
        inside = np.zeros((len(members), count), np.float32)
        for branch, own in enumerate(members):
            inside[branch, own] = 1
        return cls(inside, nearest[:, 1 : width + 1])

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of distinct texts in each branch [branches]."""
        return self.inside.sum(1)

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Sum [texts, ...] over each branch."""
        return self.inside @ values.astype(np.float32)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Average [texts] over each branch."""
        return self.sum(values) / self.sizes

    def lead(self, values: np.ndarray) -> np.ndarray:
        """Return the chance [branches] that a branch's text has a higher value than another text, less a half."""
        from scipy.stats import rankdata

        ranks = (rankdata(values) - 0.5) / len(values)
        return (self.mean(ranks) - 0.5) / (1 - self.sizes / len(values))

    def closure(self) -> np.ndarray:
        """Return the share [branches] of a branch's texts' neighbours that are in the branch too."""
        count, width = self.neighbours.shape
        starts = np.arange(count + 1) * width
        links = csr_matrix((np.ones(count * width, np.float32), self.neighbours.ravel(), starts), (count, count))
        return ((links @ self.inside.T).T * self.inside).sum(1) / self.sizes / width

    def separation(self, points: np.ndarray) -> np.ndarray:
        """Return how far each branch lies from the other texts [branches].

        Along the line between the two centres, that is the gap over the sum of both spreads.
        """
        points = unit_length(points - points.mean(0))
        own = self.inside / self.sizes[:, None]
        others = (1 - self.inside) / (len(points) - self.sizes[:, None])
        # A text's own part in the centres is taken off, or any set of texts would stand apart in so many dimensions.
        along = (own - others) @ points @ points.T - (own - others)  # [branches, texts]
        means = [(weights * along).sum(1) for weights in (own, others)]
        spreads = [
            np.sqrt((weights * np.square(along - mean[:, None])).sum(1))
            for weights, mean in zip((own, others), means, strict=True)
        ]
        return ((means[0] - means[1]) / (spreads[0] + spreads[1] + 1e-6)).clip(0.01)

    def growth(self, earlier: np.ndarray, later: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Return the log-likelihood ratio [branches] that a branch has more later texts than usual growth explains.

        `earlier` and `later` are [texts], and count each text's rows. A text counts once however many copies it has.
        """
        weights = 1.0 * (earlier + later > 0)
        is_later = later / (earlier + later).clip(1)
        texts = self.sum(weights).clip(1)
        expected = self.sum(weights * _expect_later(probabilities, is_later, weights)) / texts
        expected = (USUAL_GROWTH * expected / (USUAL_GROWTH * expected + 1 - expected)).clip(1e-6, 1 - 1e-6)
        seen = (self.sum(is_later) / texts).clip(0, 1)
        ratio = texts * (xlogy(seen, seen / expected) + xlogy(1 - seen, (1 - seen) / (1 - expected)))
        return np.where(seen > expected, ratio, 0)


def _expect_later(probabilities: np.ndarray, is_later: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the chance [texts] that a text is a later one, if only the known classes' shares have changed.

    It is a logistic regression on the classes' probabilities.
    """
    features = np.column_stack([probabilities, np.ones(len(probabilities))])
    penalty = np.diag([PENALTY] * probabilities.shape[1] + [1e-3])
    coef = np.zeros(features.shape[1])
    for _ in range(NEWTON_STEPS):
        rates = expit(features @ coef)
        curvature = (features.T * weights * rates * (1 - rates)) @ features + penalty
        coef += np.linalg.solve(curvature, features.T @ (weights * (is_later - rates)) - penalty @ coef)
    return expit(features @ coef)


def unit_length(points: np.ndarray) -> np.ndarray:
    """Scale each point to unit length. A point at the origin stays there."""
    return points / np.linalg.norm(points, axis=-1, keepdims=True).clip(1e-9)
