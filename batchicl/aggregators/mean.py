"""Batch-ICL (Zhang et al., 2024): the mean 1-shot latent, written into the zero-shot pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from batchicl.aggregators.base import Aggregator, Reweighted, register
from batchicl.aggregators.holdout import Holdout, example_shares
from batchicl.protocol import LM, Examples, Query, Read, Site, Write

# As shares of the model's depth. Around half depth, the write does more harm than good.
USUAL_DEPTH = 0.8
CANDIDATE_DEPTHS = (0.65, 0.72, USUAL_DEPTH, 0.88, 0.95)
# Nats of leave-one-out loss that a layer must gain, for each share of depth that it lies from the usual one,
# when one example is held out. More examples are trusted more.
PULL = 2.0


@dataclass(frozen=True)
class MeanConfig:
    """The options of `mean`."""

    layer: int | Literal["auto"] = "auto"
    """The block, counted from 0, at which latents are averaged. "auto" chooses by leave-one-out loss."""
    last_tokens: int = 2
    """How many of the prompt's final tokens are averaged."""
    site: Site = "block"
    """A block's output, or the point between its attention and its MLP."""
    epochs: int = 1
    """Each further epoch runs the 1-shot prompts again with the last epoch's means written in."""
    calibrate: bool = True
    """In classification, give all classes equal weight and remove the label bias."""
    every_step: bool = True
    """In generation, also average at each generated token."""

    def __post_init__(self) -> None:
        if self.layer != "auto" and not (isinstance(self.layer, Integral) and self.layer >= 0):
            raise ValueError(f"layer={self.layer!r} is out of range: pass 'auto' or a block's index, from 0.")
        if self.site not in get_args(Site):
            raise ValueError(f"site must be one of {get_args(Site)}, not {self.site!r}.")
        for name in ("last_tokens", "epochs"):
            if not isinstance(value := getattr(self, name), Integral) or value < 1:
                raise ValueError(f"{name} must be a whole number from 1, not {value!r}.")


@dataclass(frozen=True)
class MeanState:
    """What `fit` settled."""

    layer: int
    shares: Tensor  # [examples]
    bias: Tensor | float  # [classes]
    stats: Any = None  # what a subclass made of the examples at this layer


@register("mean")
class MeanAggregator(Aggregator):
    """Averages the examples' 1-shot latents and lets the zero-shot pass finish from there."""

    config_class = MeanConfig
    config: MeanConfig

    def fit(self, lm: LM, examples: Examples) -> MeanState:
        states, losses = self.fit_layers(lm, examples, self._candidate_layers(lm.depth))
        return states[losses.index(min(losses))]

    def fit_layers(
        self, lm: LM, examples: Examples, layers: tuple[int, ...], stats: Sequence[Any] = ()
    ) -> tuple[list[MeanState], list[float]]:
        """Each layer's state and its leave-one-out loss, pulled towards the first layer."""
        calibrate = self.config.calibrate and examples.num_classes is not None
        shares = example_shares(examples, balance=calibrate)
        lm.encode("one_shot")
        stats = stats or [None] * len(layers)
        holdout = Holdout.of(examples, balance=calibrate) if calibrate or len(layers) > 1 else None
        if holdout is None:
            # One short run makes a site that the model lacks an error now, rather than at the first query.
            lm.run(examples.queries[:1], context="zero_shot", read=self._read(layers[:1]))
            states = [
                MeanState(layer, shares, 0.0, layer_stats) for layer, layer_stats in zip(layers, stats, strict=True)
            ]
            return states, [0.0] * len(layers)

        means = self._means(lm, holdout.queries, layers, stats, holdout.partner_shares, holdout.partners)
        states, losses = [], []
        for index, layer in enumerate(layers):
            logits = self._finish(lm, holdout.queries, layer, means[:, index : index + 1])
            bias = holdout.label_bias(logits) if calibrate else 0.0
            pull = PULL * abs(layer - layers[0]) / lm.depth / len(holdout.queries) ** 0.5
            states.append(MeanState(layer, shares, bias, stats[index]))
            losses.append(holdout.loss(logits - bias) + pull)
        return states, losses

    def forward(self, lm: LM, state: MeanState, queries: Sequence[Query]) -> Tensor:
        return self.forward_layers(lm, [state], queries)[:, 0]

    def forward_layers(self, lm: LM, states: Sequence[MeanState], queries: Sequence[Query]) -> Tensor:
        """Logits [queries, states, candidates], from one run of the 1-shot prompts."""
        layers = tuple(state.layer for state in states)
        stats = [state.stats for state in states]
        means = self._means(lm, queries, layers, stats, states[0].shares.expand(len(queries), -1)).split(1, dim=1)
        pairs = zip(states, means, strict=True)
        return torch.stack([self._finish(lm, queries, state.layer, mean) - state.bias for state, mean in pairs], 1)

    def reweighted(self, lm: LM, state: MeanState, examples: Examples, weights: Tensor) -> Reweighted:
        """With the fit's layer and label bias. Each weighting costs a zero-shot pass; with more epochs, all passes."""
        all_shares = example_shares(examples, self.config.calibrate, weights)
        layers = (state.layer,)

        def logits(queries: Sequence[Query]) -> Tensor:
            if self.config.epochs > 1:
                return torch.stack([self(lm, replace(state, shares=row), queries) for row in all_shares], 1)
            latents = lm.run(queries, context="one_shot", read=self._read(layers)).latents
            results = []
            for row in all_shares:
                shares = row.expand(len(queries), -1)
                means = torch.einsum("qe,qelth->qlth", shares, latents)
                means = means + self._correction(lm, queries, layers, [state.stats], shares, None, latents)
                results.append(self._finish(lm, queries, state.layer, means) - state.bias)
            return torch.stack(results, 1)

        return logits

    def choices(self, state: MeanState) -> dict[str, Any]:
        return {"layer": state.layer}

    def passes_per_query(self, state: MeanState, examples: int) -> int:
        # Decoding needs many rows to be fast. Without `every_step`, a 1-shot prompt leaves only its latents behind.
        return examples if self.config.every_step else -(-examples // 8)

    def _correction(
        self,
        lm: LM,
        queries: Sequence[Query],
        layers: tuple[int, ...],
        stats: Sequence[Any],
        shares: Tensor,
        examples: Sequence[int] | None,
        latents: Tensor,
    ) -> Tensor | float:
        """What is added to the mean of the 1-shot latents [queries, examples, layers, tokens, hidden]."""
        return 0.0

    def _candidate_layers(self, depth: int) -> tuple[int, ...]:
        """The usual layer comes first."""
        if self.config.layer == "auto":
            layers = (max(round(share * depth) - 1, 0) for share in (USUAL_DEPTH, *CANDIDATE_DEPTHS))
            return tuple(dict.fromkeys(layers))
        if self.config.layer >= depth:
            raise ValueError(f"layer={self.config.layer} is out of range: this model's blocks count 0 to {depth - 1}.")
        return (int(self.config.layer),)

    def _read(self, layers: tuple[int, ...]) -> Read:
        return Read(layers, self.config.last_tokens, self.config.site, generated=self.config.every_step)

    def _write(self, layers: tuple[int, ...], values: Tensor) -> Write:
        return Write(layers, values, self.config.last_tokens, self.config.site)

    def _means(
        self,
        lm: LM,
        queries: Sequence[Query],
        layers: tuple[int, ...],
        stats: Sequence[Any],
        shares: Tensor,
        examples: Sequence[int] | None = None,
    ) -> Tensor:
        """[queries, layers, tokens, hidden], from shares [queries, examples]."""
        write = None
        for epoch in range(1, self.config.epochs + 1):
            read = self._read(layers if epoch == self.config.epochs else tuple(range(max(layers) + 1)))
            output = lm.run(queries, context="one_shot", examples=examples, exclude=shares == 0, read=read, write=write)
            means = torch.einsum("qe,qelth->qlth", shares, output.latents)
            write = self._write(read.layers, means)
        return means + self._correction(lm, queries, layers, stats, shares, examples, output.latents)

    def _finish(self, lm: LM, queries: Sequence[Query], layer: int, means: Tensor) -> Tensor:
        return lm.run(queries, context="zero_shot", write=self._write((layer,), means), score=True).scores
