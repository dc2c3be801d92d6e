"""Evidence about a latent concept adds up (after Xie et al., 2022), so answers sharpen as examples arrive."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor

from batchicl.aggregators.base import Aggregator, Reweighted, register
from batchicl.aggregators.holdout import Holdout, example_shares
from batchicl.protocol import LM, Examples, Query

CANDIDATE_BETAS = 9
# Keeps a token that the model rules out from giving infinity minus infinity.
MIN_LOG_PROBABILITY = -1e4


@dataclass(frozen=True)
class BayesConfig:
    """The options of `bayes`."""

    beta: float | Literal["auto"] = "auto"
    """The weight of one example's evidence. "auto" chooses between 1/N and 1 by leave-one-out loss."""
    calibrate: bool = True
    """In classification, give all classes equal weight and remove the label bias."""

    def __post_init__(self) -> None:
        if self.beta != "auto" and not (isinstance(self.beta, Real) and 0 <= self.beta < float("inf")):
            raise ValueError(f"beta must be 'auto' or a number from 0, not {self.beta!r}.")


@dataclass(frozen=True)
class BayesState:
    """What `fit` settled."""

    beta: float
    total_weight: float
    shares: Tensor  # [examples]
    bias: Tensor | float  # [classes]


@register("bayes")
class BayesAggregator(Aggregator):
    """`log p0 + beta * sum_i (log p_i - log p0)`, with `p0` the zero-shot and `p_i` the 1-shot prediction."""

    config_class = BayesConfig
    config: BayesConfig

    def fit(self, lm: LM, examples: Examples) -> BayesState:
        total = float(examples.weights.sum())
        if self.config.beta == "auto":
            betas = [total ** (step / (CANDIDATE_BETAS - 1) - 1) for step in range(CANDIDATE_BETAS)]
        else:
            betas = [float(self.config.beta)]
        calibrate = self.config.calibrate and examples.num_classes is not None
        shares = example_shares(examples, balance=calibrate)
        lm.encode("one_shot")
        holdout = Holdout.of(examples, balance=calibrate) if calibrate or len(betas) > 1 else None
        if holdout is None:
            return BayesState(betas[0], total, shares, 0.0)

        prior, evidence = _evidence(lm, holdout.queries, holdout.partner_shares, holdout.partners)
        # A few right answers do not show that the next is certain: without smoothing they would always pick beta = 1.
        smoothing = 2 / (len(holdout.queries) + 2) if examples.num_classes else 0.0
        states, losses = [], []
        for beta in betas:
            logits = prior + beta * total * evidence
            bias = holdout.label_bias(logits) if calibrate else 0.0
            states.append(BayesState(beta, total, shares, bias))
            losses.append(holdout.loss(logits - bias, smoothing))
        return states[losses.index(min(losses))]

    def forward(self, lm: LM, state: BayesState, queries: Sequence[Query]) -> Tensor:
        prior, evidence = _evidence(lm, queries, state.shares.expand(len(queries), -1))
        return prior + state.beta * state.total_weight * evidence - state.bias

    def reweighted(self, lm: LM, state: BayesState, examples: Examples, weights: Tensor) -> Reweighted:
        """With the fit's beta and label bias."""
        counts = state.beta * weights.sum(1, keepdim=True) * example_shares(examples, self.config.calibrate, weights)

        def logits(queries: Sequence[Query]) -> Tensor:
            prior, each = _each_evidence(lm, queries)
            return prior[:, None] + counts @ each - state.bias

        return logits

    def choices(self, state: BayesState) -> dict[str, Any]:
        return {"beta": state.beta}


def _evidence(
    lm: LM, queries: Sequence[Query], shares: Tensor, examples: Sequence[int] | None = None
) -> tuple[Tensor, Tensor]:
    """`log p0` and the mean of `log p_i - log p0`, both [queries, candidates], from shares [queries, examples]."""
    prior, each = _each_evidence(lm, queries, examples, shares == 0)
    return prior, torch.einsum("qe,qec->qc", shares, each)


def _each_evidence(
    lm: LM, queries: Sequence[Query], examples: Sequence[int] | None = None, exclude: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    zero_shot = lm.run(queries, context="zero_shot", score=True).scores
    one_shot = lm.run(queries, context="one_shot", examples=examples, exclude=exclude, score=True).scores
    prior, one_shot = (scores.clamp_min(MIN_LOG_PROBABILITY).log_softmax(-1) for scores in (zero_shot, one_shot))
    return prior, one_shot - prior[:, None]
