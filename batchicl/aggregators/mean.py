"""The `mean` aggregator, which is Batch-ICL (Zhang et al., 2024).

A query is run after each example separately. The latents of those 1-shot runs are averaged at one block, and written
into the query's zero-shot pass in place of that block's own. That pass then finishes, and scores the candidates.

The method itself is `_mean_latents` followed by `_finish_zero_shot`. The `stats` arguments, `_one_shot_score` and
`_correction` are hooks for the subclass in `attention/`. Here they do nothing, so skip them on a first reading.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from batchicl.aggregators.base import Aggregator, Reweighted
from batchicl.aggregators.holdout import Holdout, example_shares
from batchicl.aggregators.lm_helpers import layer_at
from batchicl.aggregators.registry import register
from batchicl.protocol import LM, Examples, Output, Query, Read, Score, Site, Write

# The constants are rough choices, not tuned.
# Latents are usually averaged at this share of the LM's depth. Around half depth, the write does more harm than good.
USUAL_DEPTH = 0.8
# "auto" tries these shares of the depth.
CANDIDATE_DEPTHS = (0.65, 0.72, USUAL_DEPTH, 0.88, 0.95)
# A layer's leave-one-out loss, in nats, is penalised by `PULL * |layer - usual layer| / depth / sqrt(held out)`.
# So a few held-out examples move the choice away from the usual layer only for a clear gain.
PULL = 2.0
# Without `every_step`, the 1-shot prompts' key-value caches are freed at once, so they need far less memory. When
# batches are sized, this many of them count as one prompt. That allows the large batches that make decoding fast.
SPENT_PROMPTS_PER_PASS = 8


@dataclass(frozen=True)
class MeanConfig:
    """`mean` takes these options."""

    layer: int | Literal["auto"] = "auto"
    """Latents are averaged at this block, counted from 0. "auto" chooses by leave-one-out loss."""
    last_tokens: int = 2
    """Latents are averaged at this many of the prompt's final tokens."""
    site: Site = "block"
    """The site is a block's output, or the point between its attention and its MLP."""
    epochs: int = 1
    """Each further epoch runs the 1-shot prompts again, with the last epoch's means written in."""
    calibrate: bool = True
    """If true, classification gives all classes equal weight and removes the LM's bias towards some labels."""
    every_step: bool = True
    """If true, generation also averages at each generated token."""

    def __post_init__(self) -> None:
        if self.layer != "auto" and not (isinstance(self.layer, Integral) and self.layer >= 0):
            raise ValueError(f"layer={self.layer!r} is out of range: pass 'auto' or a block's index, from 0.")
        if self.site not in get_args(Site):
            raise ValueError(f"site must be one of {get_args(Site)}, not {self.site!r}.")
        for name in ("last_tokens", "epochs"):
            value = getattr(self, name)
            if not isinstance(value, Integral) or value < 1:
                raise ValueError(f"{name} must be a whole number from 1, not {value!r}.")


@dataclass(frozen=True)
class MeanState:
    """The state holds what `MeanAggregator.fit` settled."""

    layer: int
    shares: Tensor  # [examples] each example's weight in the mean
    bias: Tensor | float  # [classes] the label bias, which is taken off the logits
    stats: Any = None  # only for `attention`: what its `_correction` knows of the examples at this layer


@register("mean")
class MeanAggregator(Aggregator):
    """The `mean` aggregator averages a query's 1-shot latents, and lets its zero-shot pass finish from that mean."""

    config_class = MeanConfig
    config: MeanConfig

    def fit(self, lm: LM, examples: Examples) -> MeanState:
        """Choose the layer, and measure the label bias, on a few held-out examples."""
        states, losses = self.fit_layers(lm, examples, self._candidate_layers(lm.depth))
        return states[losses.index(min(losses))]

    def forward(self, lm: LM, state: MeanState, queries: Sequence[Query]) -> Tensor:
        return self.forward_layers(lm, [state], queries)[:, 0]

    def fit_layers(
        self, lm: LM, examples: Examples, layers: tuple[int, ...], stats: Sequence[Any] = ()
    ) -> tuple[list[MeanState], list[float]]:
        """Return a state for each layer, and its leave-one-out loss plus a penalty for lying far from the first layer.

        Only `attention` passes `stats`, with one entry for each layer. It may list a layer twice, with other stats.
        """
        calibrate = self.config.calibrate and examples.num_classes is not None
        shares = example_shares(examples, balance=calibrate)
        lm.encode("one_shot")
        stats = stats or [None] * len(layers)
        needs_holdout = calibrate or len(layers) > 1
        holdout = Holdout.of(examples, balance=calibrate) if needs_holdout else None
        if holdout is None:
            # One short run makes a site that the model lacks an error now, rather than at the first query.
            lm.run(examples.queries[:1], context="zero_shot", read=self._read(layers[:1]))
            states = [MeanState(layer, shares, 0.0, own) for layer, own in zip(layers, stats, strict=True)]
            return states, [0.0] * len(layers)

        means = self._mean_latents(lm, holdout.queries, layers, stats, holdout.partner_shares, holdout.partners)
        states = []
        losses = []
        for index, layer in enumerate(layers):
            logits = self._finish_zero_shot(lm, holdout.queries, layer, means[:, index : index + 1])
            bias = holdout.label_bias(logits) if calibrate else 0.0
            penalty = PULL * abs(layer - layers[0]) / lm.depth / len(holdout.queries) ** 0.5
            states.append(MeanState(layer, shares, bias, stats[index]))
            losses.append(holdout.loss(logits - bias) + penalty)
        return states, losses

    def forward_layers(self, lm: LM, states: Sequence[MeanState], queries: Sequence[Query]) -> Tensor:
        """Return logits [queries, states, candidates] for several layers, from one run of the 1-shot prompts."""
        layers = tuple(state.layer for state in states)
        stats = [state.stats for state in states]
        shares = states[0].shares.expand(len(queries), -1)
        means = self._mean_latents(lm, queries, layers, stats, shares)
        logits = [
            self._finish_zero_shot(lm, queries, state.layer, mean) - state.bias
            for state, mean in zip(states, means.split(1, dim=1), strict=True)
        ]
        return torch.stack(logits, 1)

    def reweighted(self, lm: LM, state: MeanState, examples: Examples, weights: Tensor) -> Reweighted:
        """Score every weighting with the fit's layer and label bias.

        A weighting costs one zero-shot pass. With more than one epoch, it costs all the passes.
        """
        all_shares = example_shares(examples, self.config.calibrate, weights)
        layers = (state.layer,)

        def logits(queries: Sequence[Query]) -> Tensor:
            if self.config.epochs > 1:
                return torch.stack([self(lm, replace(state, shares=row), queries) for row in all_shares], 1)
            score = self._one_shot_score([state.stats])
            one_shot = lm.run(queries, context="one_shot", read=self._read(layers), score=score)
            results = []
            for row in all_shares:
                shares = row.expand(len(queries), -1)
                correction = self._correction(lm, queries, layers, [state.stats], shares, None, one_shot)
                means = _average(one_shot.latents, shares) + correction
                results.append(self._finish_zero_shot(lm, queries, state.layer, means) - state.bias)
            return torch.stack(results, 1)

        return logits

    def choices(self, state: MeanState) -> dict[str, Any]:
        return {"layer": state.layer}

    def passes_per_query(self, state: MeanState, examples: int) -> int:
        if self.config.every_step:
            return examples
        return math.ceil(examples / SPENT_PROMPTS_PER_PASS)

    def _candidate_layers(self, depth: int) -> tuple[int, ...]:
        """Return the stated layer, or else the layers that "auto" tries, with the usual one first."""
        if self.config.layer == "auto":
            layers = [layer_at(share, depth) for share in (USUAL_DEPTH, *CANDIDATE_DEPTHS)]
            return tuple(dict.fromkeys(layers))
        if self.config.layer >= depth:
            raise ValueError(f"layer={self.config.layer} is out of range: this model's blocks count 0 to {depth - 1}.")
        return (int(self.config.layer),)

    def _mean_latents(
        self,
        lm: LM,
        queries: Sequence[Query],
        layers: tuple[int, ...],
        stats: Sequence[Any],
        shares: Tensor,
        examples: Sequence[int] | None = None,
    ) -> Tensor:
        """Average the 1-shot latents by shares [queries, examples], into [queries, layers, tokens, hidden]."""
        write = None
        for epoch in range(1, self.config.epochs + 1):
            # The next epoch has this one's means written in at every block, up to the deepest layer that is wanted.
            is_last = epoch == self.config.epochs
            read = self._read(layers if is_last else tuple(range(max(layers) + 1)))
            score = self._one_shot_score(stats) if is_last else False
            output = lm.run(
                queries, context="one_shot", examples=examples, exclude=shares == 0, read=read, write=write, score=score
            )
            means = _average(output.latents, shares)
            write = self._write(read.layers, means)
        return means + self._correction(lm, queries, layers, stats, shares, examples, output)

    def _one_shot_score(self, stats: Sequence[Any]) -> Score:
        """Return how the 1-shot runs have to be scored for `_correction`."""
        return False

    def _correction(
        self,
        lm: LM,
        queries: Sequence[Query],
        layers: tuple[int, ...],
        stats: Sequence[Any],
        shares: Tensor,
        examples: Sequence[int] | None,
        one_shot: Output,
    ) -> Tensor | float:
        """Return what `attention` adds to the mean of the 1-shot runs' latents."""
        return 0.0

    def _finish_zero_shot(self, lm: LM, queries: Sequence[Query], layer: int, means: Tensor) -> Tensor:
        """Return the scores [queries, candidates] of the zero-shot pass, with the means written in at this layer."""
        return lm.run(queries, context="zero_shot", write=self._write((layer,), means), score=True).scores

    def _read(self, layers: tuple[int, ...]) -> Read:
        return Read(layers, self.config.last_tokens, self.config.site, generated=self.config.every_step)

    def _write(self, layers: tuple[int, ...], values: Tensor) -> Write:
        return Write(layers, values, self.config.last_tokens, self.config.site)


def _average(latents: Tensor, shares: Tensor) -> Tensor:
    """Average latents [queries, examples, layers, tokens, hidden] over the examples, by shares [queries, examples]."""
    return torch.einsum("qe,qelth->qlth", shares, latents)
