"""Expectation-maximisation (EM) for a Gaussian mixture over unlabelled texts, started from the reader's answers.

The classes share a covariance, so the result is a linear rule. Where a text has several labels, each label has a
mixture of two classes. The constants were chosen on tuning tasks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from batchicl.aggregators.reader.discriminants import Discriminant, fit_classes, fit_labels
from batchicl.aggregators.reader.features import LabelledFeatures
from batchicl.aggregators.reader.subspaces import Subspaces

MAX_EXAMPLES, ROUNDS = 1_000, 9
# The mixture's weight against the reader's logits during EM.
EM_WEIGHT = 0.35
# Made-up texts, as a share of the real ones, which are spread evenly so that no class's share can reach 0.
SMOOTHING = 0.05
# In the M step, a text counts by this power of its confidence, so doubtful and off-topic texts count little.
CONFIDENCE_POWER = 3
# A subspace counts by the root of how far its classes lie apart, and their sum is partly levelled to the usual spread.
USUAL_SPREAD, LEVELLING_POWER = 4.5, -0.3


class Rule(NamedTuple):
    """The subspaces' discriminants, weighted so that their scores add up."""

    coef: Tensor  # [subspaces, components, classes]
    intercepts: Tensor  # [classes]


@dataclass(frozen=True)
class MixtureProblem:
    """What expectation-maximisation runs on. The examples join the texts, with their labels held fixed."""

    points: Tensor  # [subspaces, texts + examples, components]
    counts: Tensor  # [texts]
    logits: Tensor  # [texts, classes] the reader's
    known: Tensor  # [examples, classes]
    multilabel: bool

    @classmethod
    def of(cls, subspaces: Subspaces, logits: Tensor, labelled: LabelledFeatures) -> "MixtureProblem":
        points = torch.cat([subspaces.texts, subspaces.project(labelled.features[:MAX_EXAMPLES])], 1)
        known = labelled.truth[:MAX_EXAMPLES].cpu().double()
        return cls(points, subspaces.counts, logits.cpu().double(), known, labelled.multilabel)

    def estimate_shares(self) -> Tensor:
        """Estimate each class's share of the texts, by EM in which the shares are free."""
        classes = self.logits.shape[1]
        scores = torch.zeros_like(self.logits)
        shares = scores.new_full((classes,), 1 / classes)
        for _ in range(ROUNDS):
            members = (self.logits + EM_WEIGHT * scores + (shares + SMOOTHING / classes).log()).softmax(1)
            shares = self.counts @ members / self.counts.sum()
            scores = self._maximise(members)[1]
        return shares

    def fit_rule(self) -> Rule:
        """Fit the rule by EM. Here the classes' shares stay equal, since free ones would amplify the reader's bias."""
        scores = self.logits if self.multilabel else torch.zeros_like(self.logits)
        for _ in range(ROUNDS):
            logits = self.logits + EM_WEIGHT * scores
            members = (logits / (1 + EM_WEIGHT)).sigmoid() if self.multilabel else logits.softmax(1)
            rule, scores = self._maximise(members)
        if self.multilabel:
            return rule._replace(intercepts=rule.intercepts + _find_offset(self.logits, scores))
        return rule

    def _maximise(self, members: Tensor) -> tuple[Rule, Tensor]:
        """The M step, from the probabilities `members` [texts, classes]. It gives the rule, and the texts' scores."""
        if self.multilabel:
            counts = torch.cat([self.counts, self.counts.new_ones(len(self.known))])
            fits = [fit_labels(points, torch.cat([members, self.known]), counts) for points in self.points]
        else:
            counts = self.counts * members.amax(1) ** CONFIDENCE_POWER
            counts = counts * self.counts.sum() / counts.sum()
            fits = [fit_classes(points, torch.cat([members * counts[:, None], self.known])) for points in self.points]
        each = Discriminant(*map(torch.stack, zip(*fits, strict=True)))  # with an axis of subspaces first
        weights = self._weigh_subspaces(each)
        rule = Rule(weights[:, None, None] * each.coef, weights @ each.intercepts)
        return rule, torch.einsum("s,stc->tc", weights, each.own_scores[:, : len(members)])

    def _weigh_subspaces(self, each: Discriminant) -> Tensor:
        texts = self.points[:, : len(self.counts)]
        scores = texts @ each.coef + each.intercepts[:, None]  # [subspaces, texts, classes]
        spread = (scores.var(2, correction=0) @ self.counts / self.counts.sum()).sqrt() / USUAL_SPREAD + 1e-3
        return (spread / spread.mean()).sqrt() * spread.mean() ** LEVELLING_POWER / len(spread)


def _find_offset(logits: Tensor, scores: Tensor) -> Tensor:
    """Levels the scores with the reader's logits at the number of labels that it expects. They would give too few."""
    expected = int(logits.sigmoid().sum().clamp_min(1))
    return logits.flatten().topk(expected).values[-1] - scores.flatten().topk(expected).values[-1]
