"""Semi-supervised learning: a Gaussian mixture over the latents of unlabelled texts, started from the reader's answers.

The classes share a covariance, so the result is a linear rule. Where a text has several labels, each label has a
mixture of two classes. The constants were chosen on tuning tasks.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize

from batchicl.aggregators.probes import Scaler
from batchicl.aggregators.reader.features import Features, LabelledFeatures, at_cue, over_text

# One mixture is fitted in each of these, and one on any embeddings. They share their memberships.
SUBSPACES = at_cue(3, 4, 5), at_cue(6, 7, 8), over_text(4, 5, 6, 7)
# With fewer texts, some tasks lose, and the rule would be a statistic of too few of them.
MIN_TEXTS = 100
MAX_EXAMPLES, FOLDS = 1_000, 4
COMPONENTS, TEXTS_PER_COMPONENT, SHRINKAGE, ROUNDS = 96, 4, 0.4, 10
# Against the reader's logits: the mixture's weight during EM; and the most afterwards, with four examples a class.
EM_WEIGHT, MAX_WEIGHT = 0.35, 0.6
USUAL_SPREAD = 4.5
# Summed logits are far too sure. Of the confidence that they add to the reader's, this share is real.
REAL_CONFIDENCE = 0.15
WEIGHTS = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)

FitRule = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Mixture(NamedTuple):
    """The linear rule. It is all that is kept of the texts."""

    centre: Tensor  # [width]
    scale: Tensor  # [width]
    coef: Tensor  # [width, classes]
    intercepts: Tensor  # [classes]
    sharpness: Tensor
    """For each of `WEIGHTS`, the inverse temperature that keeps the sum with the reader's logits calibrated."""
    max_weight: Tensor
    """What the examples bore out when they were left out of the rule."""

    @classmethod
    @torch.no_grad()
    def fit(cls, texts: Features, logits: Tensor, labelled: LabelledFeatures, loo_logits: Tensor) -> "Mixture":
        """`logits` [texts, classes] are the reader's. The examples join the texts, with their labels held fixed."""
        examples = labelled.features[:MAX_EXAMPLES]
        known = labelled.truth[:MAX_EXAMPLES].cpu().double()
        logits = logits.cpu().double()
        count = min(COMPONENTS, len(texts) // TEXTS_PER_COMPONENT)
        scalers = [Scaler.fit(part, part.new_full((len(part),), 1 / len(part))) for part in _parts(texts)]
        scaler = Scaler(*(torch.cat([each.flatten() for each in parts]) for parts in zip(*scalers, strict=True)))
        pairs = zip(_standardise(texts, scaler), _standardise(examples, scaler), strict=True)
        subspaces = [_Subspace.fit(own.cpu().double(), others.cpu().double(), count) for own, others in pairs]
        several = labelled.multilabel
        fit_rule = _fit_binary_discriminants if several else _fit_discriminant
        scores = logits if several else torch.zeros_like(logits)
        for _ in range(ROUNDS):
            members = torch.cat([_estimate_members(logits + EM_WEIGHT * scores, several), known])
            rules = [fit_rule(subspace.points, members) for subspace in subspaces]
            # [subspaces, texts, classes]
            each = torch.stack([s.points[: len(texts)] @ w + b for s, (w, b) in zip(subspaces, rules, strict=True)])
            shares = _weigh_subspaces(each)
            scores = torch.einsum("s,stc->tc", shares, each)
        coef = torch.cat([share * s.basis @ w for share, s, (w, _) in zip(shares, subspaces, rules, strict=True)])
        if several:
            offset = _find_offset(logits, scores)
            sharpness = 1 / (1 + torch.tensor(WEIGHTS))  # both are log-odds, so they are averaged
        else:
            offset = scores.new_zeros(())
            sharpness = torch.stack([_find_sharpness(logits, logits + weight * scores) for weight in WEIGHTS])
        intercepts = shares @ torch.stack([b for _, b in rules]) + offset
        parts = coef, intercepts, sharpness, torch.tensor(WEIGHTS[-1:])
        mixture = cls(*scaler, *(part.to(scaler.centre) for part in parts))
        held_out = torch.stack([_cross_fit(fit_rule, s.points, members, len(texts)) for s in subspaces])
        held_out = (torch.einsum("s,sec->ec", shares, held_out) + offset).to(loo_logits)
        weight = mixture.choose_weight(labelled, loo_logits, held_out)
        return mixture._replace(max_weight=scaler.centre.new_tensor([weight]))

    def scores(self, texts: Features) -> Tensor:
        """[texts, classes]"""
        return torch.cat(_standardise(texts, Scaler(self.centre, self.scale)), 1) @ self.coef + self.intercepts

    def serves(self, texts: Features) -> bool:
        """A saved one does not, if an encoder has since come or gone."""
        return sum(part[0].numel() for part in _parts(texts[:1])) == len(self.coef)

    def blend(self, logits: Tensor, scores: Tensor, weight: float) -> Tensor:
        return float(np.interp(weight, WEIGHTS, self.sharpness.tolist())) * (logits + weight * scores)

    @torch.no_grad()
    def choose_weight(self, labelled: LabelledFeatures, loo_logits: Tensor, scores: Tensor) -> float:
        """The posterior mean, given how well each weight labels the examples that have `scores`, the first ones.

        Where the clusters follow something other than the labels, that is near 0. More examples need the texts less.
        """
        truth = labelled.truth
        most = min(MAX_WEIGHT * (max(float(truth.sum()), 1) / truth.shape[1] / 4) ** -0.7, WEIGHTS[-1])
        weights = [0.0, most / 4, most / 2, most]
        blends = (self.blend(loo_logits[: len(scores)], scores, weight) for weight in weights)
        loss = binary_cross_entropy_with_logits if labelled.multilabel else cross_entropy
        losses = torch.stack([loss(logits, truth[: len(scores)], reduction="sum") for logits in blends])
        return min(float((-losses).softmax(0) @ losses.new_tensor(weights)), float(self.max_weight))


class _Subspace(NamedTuple):
    """The leading principal components of the standardised texts."""

    basis: Tensor  # [width, components]
    points: Tensor  # [texts + examples, components]

    @classmethod
    def fit(cls, texts: Tensor, examples: Tensor, count: int) -> "_Subspace":
        basis = normalize(texts.T @ torch.linalg.eigh(texts @ texts.T).eigenvectors[:, -count:], dim=0, eps=1e-3)
        return cls(basis, torch.cat([texts, examples]) @ basis)


def _standardise(texts: Features, scaler: Scaler) -> list[Tensor]:
    """For each subspace, [texts, width] of unit length."""
    parts = [part.flatten(1) for part in _parts(texts)]
    return [normalize(part) for part in scaler(torch.cat(parts, 1)).split([part.shape[1] for part in parts], 1)]


def _parts(texts: Features) -> list[Tensor]:
    """Each is [texts, states, hidden]."""
    states = texts.states.flatten(1, 2)
    return [states[:, chosen] for chosen in SUBSPACES] + [texts.embeddings[:, :1]] * texts.has_embeddings


def _estimate_members(logits: Tensor, several: bool) -> Tensor:
    """[texts, classes] The E step."""
    if several:
        return (logits / (1 + EM_WEIGHT)).sigmoid()
    members = logits.softmax(1)
    weights = members.amax(1, keepdim=True) ** 3  # so that doubtful and off-topic texts count little
    return members * weights / weights.mean()


def _fit_discriminant(points: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """Linear discriminant analysis. scikit-learn's takes no soft `members` [rows, classes]."""
    sizes = members.sum(0).clamp_min(1e-9)
    means = points.T @ members / sizes  # [components, classes]
    covariance = ((points.T * members.sum(1)) @ points - (means * sizes) @ means.T) / sizes.sum()
    coef = _solve_shrunk(covariance, means)
    return coef, -(coef * means).sum(0) / 2


def _fit_binary_discriminants(points: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """That for each label against its absence, as log-odds.

    A label's covariance is the total one less a matrix of rank one, so one solve serves all (Sherman-Morrison).
    """
    shares = members.mean(0).clamp(1e-4, 1 - 1e-4)
    variances = shares * (1 - shares)
    centre = points.mean(0)
    gaps = (points - centre).T @ members / len(points) / variances  # [components, labels] between the two means
    coef = _solve_shrunk(points.T.cov(correction=0), gaps)
    coef = coef / (1 - variances * (coef * gaps).sum(0))
    midpoints = centre[:, None] + (0.5 - shares) * gaps
    return coef, shares.logit() - (coef * midpoints).sum(0)


def _cross_fit(fit_rule: FitRule, points: Tensor, members: Tensor, texts: int) -> Tensor:
    """[examples, classes] Each one's scores from a rule without its fold. The rows after the `texts` are examples."""
    by_class = texts + members[texts:].argmax(1).argsort(stable=True)
    scores = torch.empty_like(members)
    for held in (by_class[fold::FOLDS] for fold in range(FOLDS)):
        kept = torch.ones(len(points), dtype=torch.bool).index_fill(0, held, False)
        coef, intercepts = fit_rule(points[kept], members[kept])
        scores[held] = points[held] @ coef + intercepts
    return scores[texts:]


def _solve_shrunk(covariance: Tensor, right_side: Tensor) -> Tensor:
    covariance.diagonal().add_(SHRINKAGE * covariance.diagonal().mean() + 1e-6)
    return torch.cholesky_solve(right_side, torch.linalg.cholesky(covariance))


def _weigh_subspaces(scores: Tensor) -> Tensor:
    """[subspaces] One whose classes lie further apart counts more."""
    spread = scores.var(2, correction=0).mean(1).sqrt() / USUAL_SPREAD + 1e-3
    return (spread / spread.mean()).sqrt() * spread.mean() ** -0.3 / len(scores)


def _find_sharpness(before: Tensor, after: Tensor) -> Tensor:
    def confidence(logits: Tensor) -> Tensor:
        return logits.softmax(1).amax(1).mean()

    scales = torch.logspace(-2, 0, 41, dtype=after.dtype)
    reached = [confidence(scale * after) for scale in scales]
    wanted = confidence(before).lerp(reached[-1], REAL_CONFIDENCE)
    return after.new_tensor(np.interp(wanted, reached, scales))


def _find_offset(logits: Tensor, scores: Tensor) -> Tensor:
    """Levels the scores with the reader's logits at the number of labels that it expects. They would give too few."""
    expected = int(logits.sigmoid().sum().clamp_min(1))
    return logits.flatten().topk(expected).values[-1] - scores.flatten().topk(expected).values[-1]
