"""Bayesian logistic regression with one random effect for each observation's cluster, by Laplace's approximation.

It is written out because the libraries that fit such models are heavy, and invert a matrix as wide as there are
clusters. Here each effect is one number, so they are eliminated by a Schur complement.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.sparse import csr_matrix
from scipy.special import expit, log_expit

# Newton's method stops after this many steps, or once a step gains less than so many nats. Both are rough choices.
MAX_STEPS = 50
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Observations:
    """Binomial counts. Their log-odds are `offsets + features @ coef + effects[clusters]`.

    Every coefficient has a standard normal prior, so the features are scaled to say how far each may move.
    """

    features: csr_matrix  # [observations, coefficients]
    offsets: np.ndarray
    clusters: np.ndarray
    trials: np.ndarray
    hits: np.ndarray


@dataclass(frozen=True)
class Posterior:
    """The normal approximation at the posterior's mode."""

    coef: np.ndarray  # [coefficients]
    cholesky: np.ndarray
    """The upper factor [coefficients, coefficients] of the coefficients' precision, with the effects integrated out."""
    effects: np.ndarray  # [clusters]
    effect_precision: np.ndarray  # [clusters]
    coupling: csr_matrix
    """The amount [clusters, coefficients] by which each effect falls as each coefficient rises."""
    log_evidence: float

    def draw_coef(self, count: int, chance: np.random.Generator) -> np.ndarray:
        """Draw the coefficients, as [coefficients, draws]."""
        noise = chance.standard_normal((len(self.coef), count))
        return self.coef[:, None] + solve_triangular(self.cholesky, noise)

    def draw_effects(self, clusters: slice, coef: np.ndarray, chance: np.random.Generator) -> np.ndarray:
        """Draw the effects of some clusters, as [clusters, draws], given the draws of the coefficients."""
        means = self.effects[clusters, None] - self.coupling[clusters] @ (coef - self.coef[:, None])
        return means + chance.standard_normal(means.shape) / np.sqrt(self.effect_precision[clusters, None])


def fit(data: Observations, spreads: np.ndarray) -> Posterior:
    """Find the posterior by Newton's method. `spreads` [clusters] has the effects' prior standard deviations."""
    features, count = data.features, len(data.clusters)
    membership = csr_matrix((np.ones(count), (data.clusters, np.arange(count))), (len(spreads), count))
    coef, effects = np.zeros(features.shape[1]), np.zeros(len(spreads))

    def logits_at(coef: np.ndarray, effects: np.ndarray) -> np.ndarray:
        return data.offsets + features @ coef + effects[data.clusters]

    def log_joint(coef: np.ndarray, effects: np.ndarray) -> float:
        logits = logits_at(coef, effects)
        likelihood = data.hits @ log_expit(logits) + (data.trials - data.hits) @ log_expit(-logits)
        return float(likelihood - (coef @ coef + np.square(effects / spreads).sum()) / 2)

    reached = log_joint(coef, effects)
    for _ in range(MAX_STEPS):
        rates = expit(logits_at(coef, effects))
        residuals, weights = data.hits - data.trials * rates, data.trials * rates * (1 - rates)
        weighted = csr_matrix(features.multiply(weights[:, None]))
        effect_precision = membership @ weights + spreads**-2
        cross = membership @ weighted  # [clusters, coefficients]
        coupling = csr_matrix(cross.multiply(1 / effect_precision[:, None]))
        factor = cho_factor(np.eye(len(coef)) + (features.T @ weighted - cross.T @ coupling).toarray())

        effect_gradient = membership @ residuals - effects / spreads**2
        coef_step = cho_solve(factor, features.T @ residuals - coef - coupling.T @ effect_gradient)
        effect_step = effect_gradient / effect_precision - coupling @ coef_step
        size = 1.0
        value = log_joint(coef + coef_step, effects + effect_step)
        while value < reached - TOLERANCE:  # a whole step overshoots where the checks contradict a sure model
            size /= 2
            value = log_joint(coef + size * coef_step, effects + size * effect_step)
        coef, effects = coef + size * coef_step, effects + size * effect_step
        gain, reached = value - reached, value
        if gain < TOLERANCE:
            break

    cholesky = np.triu(factor[0])
    log_volume = -np.log(cholesky.diagonal()).sum() - np.log(effect_precision * spreads**2).sum() / 2
    return Posterior(coef, cholesky, effects, effect_precision, coupling, reached + float(log_volume))
