"""Learned attention over the meta-gradients, with weights that may be negative (after Hong et al., 2024)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, normalize

from batchicl.aggregators.base import register
from batchicl.aggregators.holdout import HELD_OUT, example_shares
from batchicl.aggregators.mean import MeanAggregator, MeanConfig, MeanState
from batchicl.aggregators.probes import Scaler
from batchicl.protocol import LM, Examples, Query, Read
from batchicl.utils.chunks import chunks

# What the network is told of one example, for one query: see `_weights`.
CUES = 8
STRENGTHS = (0.5, 1.0)
# Nats of leave-one-out loss that the full correction must gain over the mean, when one example is held out.
DOUBT = 0.4


@dataclass(frozen=True)
class AttentionConfig(MeanConfig):
    """The options of `attention`, beside those of `mean`."""

    hidden_size: int | None = None
    """The LM's width, which training sets. Without it there are no query and key projections."""
    rank: int = 8
    """The width of those projections."""
    width: int = 16
    """Of the network that turns an example's cues into its weight."""
    strength: float | Literal["auto"] = "auto"
    """How much of the learned correction is added to the mean. "auto" adds only what leave-one-out loss supports."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strength != "auto" and not (isinstance(self.strength, Real) and 0 <= self.strength <= 1):
            raise ValueError(f"strength must be 'auto' or from 0 to 1, not {self.strength!r}.")


@dataclass(frozen=True)
class ExampleStats:
    """The examples, each read zero-shot, at one layer."""

    scaler: Scaler  # [2, hidden]: at the cue, and averaged over the text
    points: Tensor  # [examples, 2 * hidden]
    targets: Tensor  # [examples]
    label_fit: Tensor  # [examples, 2] how well a label suits its text: by the LM, and by the other examples
    strength: float = 1.0


@register("attention")
class AttentionAggregator(MeanAggregator):
    """`mean` with a learned weight for each example. Train it for a base model with `batchicl train`."""

    config_class = AttentionConfig
    config: AttentionConfig

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        hidden, rank = self.config.hidden_size, self.config.rank
        self.query, self.key = (nn.Linear(hidden, rank, bias=False) if hidden else None for _ in range(2))
        self.mix = nn.Linear(CUES, self.config.width)
        self.output = nn.Linear(CUES + self.config.width, 1)
        nn.init.zeros_(self.output.weight)  # so that, untrained, it is the mean
        nn.init.zeros_(self.output.bias)

    @property
    def is_trained(self) -> bool:
        return bool(self.output.weight.any() or self.output.bias.any())

    def options_for_training(self, depth: int, hidden_size: int) -> dict[str, Any]:
        return {"hidden_size": hidden_size}

    def choices(self, state: MeanState) -> dict[str, Any]:
        strength = state.stats.strength if state.stats else 0.0
        return super().choices(state) | ({"strength": strength} if self.config.strength == "auto" else {})

    def fit(self, lm: LM, examples: Examples) -> MeanState:
        layers = self._candidate_layers(lm.depth)
        strength = self.config.strength
        # The weights are learned at the first layer. The mean competes with them at each of its own.
        plain = [] if self.training or (strength != "auto" and strength) else layers
        strengths = STRENGTHS if strength == "auto" else [strength]
        strengths = [1.0] if self.training else [each for each in strengths if each]
        stats = [
            replace(layer_stats, strength=each)
            for layer_stats in self._example_stats(lm, examples, layers[:1])
            for each in strengths
        ]
        states, losses = self.fit_layers(
            lm, examples, (*plain, *layers[:1] * len(stats)), [*[None] * len(plain), *stats]
        )
        held_out = min(len(examples), max(HELD_OUT, examples.num_classes or 0))
        doubts = [DOUBT * (state.stats.strength if state.stats else 0) / held_out**0.5 for state in states]
        return states[min(range(len(states)), key=lambda at: losses[at] + doubts[at])]

    def _example_stats(self, lm: LM, examples: Examples, layers: tuple[int, ...]) -> list[ExampleStats]:
        shares = example_shares(examples, balance=examples.num_classes is not None)
        latents, scores = [], []
        candidates, targets = examples.targets.unique(return_inverse=True)
        for chunk in chunks(len(examples)):
            output = lm.run(examples.queries[chunk], context="zero_shot", read=self._summary(layers), score=True)
            latents.append(normalize(output.latents, dim=-1))
            scores.append(output.scores.clamp_min(-1e4).log_softmax(-1)[:, candidates])
        deviations = torch.cat(scores) - shares @ torch.cat(scores)
        by_lm = _standard(deviations.gather(1, targets[:, None])[:, 0], shares, centred=False)
        others = shares * (examples.text_ids[:, None] != examples.text_ids)  # [examples, examples]
        alike = targets[:, None] == targets

        stats = []
        for states in torch.cat(latents).unbind(1):  # [examples, 2, hidden]
            points = _points(states, scaler := Scaler.fit(states, shares))
            likeness = _standard(points @ points.T, others)
            by_peers = _mean(likeness, others * alike) - _mean(likeness, others * ~alike)
            stats.append(ExampleStats(scaler, points, targets, torch.stack([by_lm, by_peers], -1)))
        return stats

    def _correction(
        self,
        lm: LM,
        queries: Sequence[Query],
        layers: tuple[int, ...],
        stats: Sequence[ExampleStats | None],
        shares: Tensor,
        examples: Sequence[int] | None,
        latents: Tensor,
    ) -> Tensor | float:
        if self.config.hidden_size not in (None, latents.shape[-1]):
            raise ValueError(
                f"This aggregator is for an LM of width {self.config.hidden_size}, not {latents.shape[-1]}."
            )
        if not any(stats):
            return 0.0
        last_tokens = self.config.last_tokens
        read = Read(layers, last_tokens, self.config.site, generated=self.config.every_step, pooled=True)
        states = lm.run(queries, context="zero_shot", read=read).latents
        zero_shot = states[:, :, :-1]
        summaries = normalize(states[:, :, [last_tokens - 1, -1]], dim=-1)
        chosen = slice(None) if examples is None else list(examples)
        corrections = []
        for index, layer_stats in enumerate(stats):
            if layer_stats is None:
                corrections.append(torch.zeros_like(zero_shot[:, index]))
                continue
            gradients = (latents[:, :, index] - zero_shot[:, None, index]).transpose(
                1, 2
            )  # [queries, tokens, examples, hidden]
            likeness = _points(summaries[:, index], layer_stats.scaler) @ layer_stats.points[chosen].T
            weights = self._weights(
                zero_shot[:, index],
                gradients,
                likeness,
                layer_stats.targets[chosen],
                layer_stats.label_fit[chosen],
                shares,
            )
            corrections.append(
                layer_stats.strength * torch.einsum("qte,qteh->qth", weights * shares[:, None], gradients)
            )
        return torch.stack(corrections, 1)

    def _weights(
        self, zero_shot: Tensor, gradients: Tensor, likeness: Tensor, targets: Tensor, label_fit: Tensor, shares: Tensor
    ) -> Tensor:
        """[queries, tokens, examples] How many more times than in the mean each meta-gradient counts."""
        alike = (targets[:, None] == targets).to(shares)

        def within_label(values: Tensor, weights: Tensor) -> Tensor:
            return (values * weights) @ alike / (weights @ alike).clamp_min(1e-9)

        shares, likeness = shares[:, None], _standard(likeness, shares)[:, None]
        trusted = shares * (2 * label_fit.sum(-1)).sigmoid()
        mean = torch.einsum("qte,qteh->qth", shares.expand(gradients.shape[:3]), gradients)[:, :, None]
        cues = [
            likeness,
            within_label(likeness, shares),
            within_label(likeness, trusted),
            *label_fit.unbind(-1),
            _standard((normalize(gradients, dim=-1) * normalize(mean, dim=-1)).sum(-1), shares),
            _standard((gradients.norm(dim=-1) + 1e-6).log(), shares),
        ]
        if self.query and self.key:
            width = zero_shot.shape[-1:]
            query = self.query(layer_norm(zero_shot, width))
            keys = self.key(layer_norm(gradients, width))
            cues.append((torch.einsum("qtr,qter->qte", query, keys) / self.config.rank).tanh())
        else:
            cues.append(torch.zeros_like(likeness))
        stacked = torch.stack(torch.broadcast_tensors(*cues), -1).clamp(-3, 3)
        return self.output(torch.cat([stacked, self.mix(stacked).tanh()], -1))[..., 0]

    def _summary(self, layers: tuple[int, ...]) -> Read:
        return Read(layers, site=self.config.site, pooled=True)


def _points(states: Tensor, scaler: Scaler) -> Tensor:
    return normalize(scaler(states), dim=-1, eps=1e-2).flatten(1)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum(-1) / weights.sum(-1).clamp_min(1e-9)


def _standard(values: Tensor, weights: Tensor, centred: bool = True) -> Tensor:
    """Scaled to a spread of about 1 over the examples, which are the last axis."""
    if centred:
        values = values - _mean(values, weights)[..., None]
    return values * (_mean(values.square(), weights)[..., None] + 1e-4).rsqrt()
