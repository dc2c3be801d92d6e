"""Expectation-maximisation (EM) for a Gaussian mixture over unlabelled texts, started from the reader's answers.

The classes share a covariance, so the result is a linear rule. Each subspace has Gaussians of its own, but all share
one guess at each text's class. In a multi-label task, each label has a mixture of two classes. The constants were
chosen on tuning tasks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from batchicl.aggregators.reader.discriminants import Discriminant, fit_classes, fit_labels
from batchicl.aggregators.reader.features import LabelledFeatures
from batchicl.aggregators.reader.subspaces import Subspaces

# At most this many examples join the texts, which bounds the time.
MAX_EXAMPLES = 1_000
# EM runs this many rounds.
ROUNDS = 9
# In the E step, the mixture's scores have this weight against the reader's logits.
EM_WEIGHT = 0.35
# Additive smoothing: `SMOOTHING / classes` is added to each class's share, so that none can reach 0.
SMOOTHING = 0.05
# In the M step, a text's weight is its top probability to this power, so doubtful and off-topic texts count little.
CONFIDENCE_POWER = 3
# A subspace's spread is the standard deviation of a text's scores over the classes, in nats. This is a usual one.
USUAL_SPREAD = 4.5
# Levelling keeps the mixture from drowning out the reader on tasks whose classes lie far apart. It multiplies the
# summed scores by `(mean spread / USUAL_SPREAD) ** LEVELLING_POWER`. A power of -1 would give every task the same
# spread, and 0 would change nothing. With this one, classes twice as far apart get scores 1.6 times as large.
LEVELLING_POWER = -0.3


class SubspaceRule(NamedTuple):
    """The rule holds the subspaces' discriminants, weighted so that their scores add up."""

    coef: Tensor  # [subspaces, components, classes]
    intercepts: Tensor  # [classes]


@dataclass(frozen=True)
class MixtureProblem:
    """The problem holds what EM runs on. The examples join the unlabelled texts, with their labels held fixed."""

    points: Tensor  # [subspaces, texts + examples, components]
    counts: Tensor  # [texts] how much each text counts
    logits: Tensor  # [texts, classes] the reader's logits, without the mixture
    known: Tensor  # [examples, classes] 1 at each of an example's labels
    multilabel: bool

    @classmethod
    def of(cls, subspaces: Subspaces, logits: Tensor, labelled: LabelledFeatures) -> "MixtureProblem":
        """Set up the problem, given the reader's `logits` for the texts that the subspaces were fitted on."""
        points = torch.cat([subspaces.texts, subspaces.project(labelled.features[:MAX_EXAMPLES])], 1)
        known = labelled.truth[:MAX_EXAMPLES].cpu().double()
        return cls(points, subspaces.counts, logits.cpu().double(), known, labelled.multilabel)

    def estimate_shares(self) -> Tensor:
        """Estimate each class's share of the texts, by EM in which the shares are free."""
        classes = self.logits.shape[1]
        scores = torch.zeros_like(self.logits)
        shares = scores.new_full((classes,), 1 / classes)
        for _ in range(ROUNDS):
            log_prior = (shares + SMOOTHING / classes).log()
            members = (self.logits + EM_WEIGHT * scores + log_prior).softmax(1)
            shares = self.counts @ members / self.counts.sum()
            _, scores = self._maximise(members)
        return shares

    def fit_rule(self) -> SubspaceRule:
        """Fit the rule by EM. Here the classes' shares stay equal, since free ones would amplify the reader's bias."""
        # The first scores leave the reader's answers as they are.
        scores = self.logits if self.multilabel else torch.zeros_like(self.logits)
        for _ in range(ROUNDS):
            rule, scores = self._maximise(self._expect(scores))
        if self.multilabel:
            return rule._replace(intercepts=rule.intercepts + _find_offset(self.logits, scores))
        return rule

    def _expect(self, scores: Tensor) -> Tensor:
        """Run the E step: return probabilities [texts, classes] from the reader's logits and the mixture's scores."""
        logits = self.logits + EM_WEIGHT * scores
        if self.multilabel:
            return (logits / (1 + EM_WEIGHT)).sigmoid()
        return logits.softmax(1)

    def _maximise(self, members: Tensor) -> tuple[SubspaceRule, Tensor]:
        """Run the M step on the probabilities `members` [texts, classes]. Return the rule, and the texts' scores."""
        fits = self._fit_subspaces(members)
        coef = torch.stack([fit.coef for fit in fits])
        intercepts = torch.stack([fit.intercepts for fit in fits])
        own_scores = torch.stack([fit.own_scores for fit in fits])[:, : len(members)]
        weights = self._weigh_subspaces(coef, intercepts)
        rule = SubspaceRule(weights[:, None, None] * coef, weights @ intercepts)
        return rule, torch.einsum("s,stc->tc", weights, own_scores)

    def _fit_subspaces(self, members: Tensor) -> list[Discriminant]:
        """Fit a discriminant in each subspace, to the texts and the examples together."""
        if self.multilabel:
            all_members = torch.cat([members, self.known])
            counts = torch.cat([self.counts, self.counts.new_ones(len(self.known))])
            return [fit_labels(points, all_members, counts) for points in self.points]
        counts = self.counts * members.amax(1) ** CONFIDENCE_POWER
        counts = counts * self.counts.sum() / counts.sum()  # the texts keep their total weight against the examples
        all_members = torch.cat([members * counts[:, None], self.known])
        return [fit_classes(points, all_members) for points in self.points]

    def _weigh_subspaces(self, coef: Tensor, intercepts: Tensor) -> Tensor:
        """Return the weights [subspaces] by which the subspaces' scores are summed. They are near a plain mean."""
        texts = self.points[:, : len(self.counts)]
        scores = texts @ coef + intercepts[:, None]  # [subspaces, texts, classes]
        variance = scores.var(2, correction=0) @ self.counts / self.counts.sum()
        spread = variance.sqrt() / USUAL_SPREAD + 1e-3  # [subspaces] how far apart each one puts the classes
        mean_spread = spread.mean()
        # A subspace that parts the classes better counts more. Only by a root, as its scores are larger already.
        preference = (spread / mean_spread).sqrt()
        # The sum is brought part of the way to the usual spread, since it has a fixed weight against the reader.
        levelling = mean_spread**LEVELLING_POWER
        return preference * levelling / len(spread)


def _find_offset(logits: Tensor, scores: Tensor) -> Tensor:
    """Return the shift that aligns multi-label scores with the reader's logits, at the number of labels it expects.

    Without the shift, the scores would give too few labels.
    """
    expected_labels = int(logits.sigmoid().sum().clamp_min(1))
    logit_cutoff = logits.flatten().topk(expected_labels).values[-1]
    score_cutoff = scores.flatten().topk(expected_labels).values[-1]
    return logit_cutoff - score_cutoff
