"""The `bayes` aggregator, in which each example's evidence about a latent concept adds up (after Xie et al., 2022).

Unlike a mean, a sum lets the answers sharpen as examples arrive.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor

from batchicl.aggregators.base import Aggregator, Reweighted
from batchicl.aggregators.holdout import Holdout, example_shares
from batchicl.aggregators.lm_helpers import log_probabilities
from batchicl.aggregators.registry import register
from batchicl.protocol import LM, Examples, Query

# "auto" tries this many values of beta, evenly spaced in their logarithm. The number is untuned, and costs no passes.
CANDIDATE_BETAS = 9


@dataclass(frozen=True)
class BayesConfig:
    """`bayes` takes these options."""

    beta: float | Literal["auto"] = "auto"
    """Beta is the weight of one example's evidence. "auto" tries nine values from 1/N to 1, for N examples, and keeps
    the one with the least leave-one-out loss."""
    calibrate: bool = True
    """If true, classification gives all classes equal weight and removes the LM's bias towards some labels."""

    def __post_init__(self) -> None:
        if self.beta != "auto" and not (isinstance(self.beta, Real) and 0 <= self.beta < float("inf")):
            raise ValueError(f"beta must be 'auto' or a number from 0, not {self.beta!r}.")


@dataclass(frozen=True)
class BayesState:
    """The state holds what `BayesAggregator.fit` settled."""

    beta: float
    total_weight: float
    shares: Tensor  # [examples] each example's share of the total weight
    bias: Tensor | float  # [classes] the label bias, which is taken off the logits


@register("bayes")
class BayesAggregator(Aggregator):
    """The `bayes` aggregator adds up each example's effect on the LM's prediction.

    Its logits are `log p0 + beta * sum_i (log p_i - log p0)`, where `p0` is the zero-shot prediction and `p_i` the
    prediction after example i.
    """

    config_class = BayesConfig
    config: BayesConfig

    def fit(self, lm: LM, examples: Examples) -> BayesState:
        """Choose beta, and measure the label bias, on a few held-out examples."""
        total_weight = float(examples.weights.sum())
        betas = self._candidate_betas(total_weight)
        calibrate = self.config.calibrate and examples.num_classes is not None
        shares = example_shares(examples, balance=calibrate)
        lm.encode("one_shot")
        needs_holdout = calibrate or len(betas) > 1
        holdout = Holdout.of(examples, balance=calibrate) if needs_holdout else None
        if holdout is None:
            return BayesState(betas[0], total_weight, shares, bias=0.0)

        zero_shot, evidence = _mean_evidence(lm, holdout.queries, holdout.partner_shares, holdout.partners)
        # A few right answers do not show that the next is certain: without smoothing they would always pick beta = 1.
        smoothing = 2 / (len(holdout.queries) + 2) if examples.num_classes else 0.0
        states = []
        losses = []
        for beta in betas:
            logits = zero_shot + beta * total_weight * evidence
            bias = holdout.label_bias(logits) if calibrate else 0.0
            states.append(BayesState(beta, total_weight, shares, bias))
            losses.append(holdout.loss(logits - bias, smoothing))
        return states[losses.index(min(losses))]

    def forward(self, lm: LM, state: BayesState, queries: Sequence[Query]) -> Tensor:
        zero_shot, evidence = _mean_evidence(lm, queries, state.shares.expand(len(queries), -1))
        return zero_shot + state.beta * state.total_weight * evidence - state.bias

    def reweighted(self, lm: LM, state: BayesState, examples: Examples, weights: Tensor) -> Reweighted:
        """Score every weighting from the same passes, with the fit's beta and label bias."""
        shares = example_shares(examples, self.config.calibrate, weights)
        counts = state.beta * weights.sum(1, keepdim=True) * shares  # [weightings, examples]

        def logits(queries: Sequence[Query]) -> Tensor:
            zero_shot, evidence = _evidence_by_example(lm, queries)
            return zero_shot[:, None] + counts @ evidence - state.bias

        return logits

    def choices(self, state: BayesState) -> dict[str, Any]:
        return {"beta": state.beta}

    def _candidate_betas(self, total_weight: float) -> list[float]:
        """Return the stated beta, or else values from 1/N, which averages the evidence, to 1, which sums it."""
        if self.config.beta != "auto":
            return [float(self.config.beta)]
        return [total_weight ** (step / (CANDIDATE_BETAS - 1) - 1) for step in range(CANDIDATE_BETAS)]


def _mean_evidence(
    lm: LM, queries: Sequence[Query], shares: Tensor, examples: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """Return `log p0` and the mean of `log p_i - log p0`, both [queries, candidates].

    `shares` [queries, examples] are the weights of that mean.
    """
    zero_shot, evidence = _evidence_by_example(lm, queries, examples, exclude=shares == 0)
    return zero_shot, torch.einsum("qe,qec->qc", shares, evidence)


def _evidence_by_example(
    lm: LM, queries: Sequence[Query], examples: Sequence[int] | None = None, exclude: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return `log p0` [queries, candidates], and each `log p_i - log p0` [queries, examples, candidates]."""
    zero_shot = log_probabilities(lm.run(queries, context="zero_shot", score=True).scores)
    one_shot = lm.run(queries, context="one_shot", examples=examples, exclude=exclude, score=True).scores
    return zero_shot, log_probabilities(one_shot) - zero_shot[:, None]
