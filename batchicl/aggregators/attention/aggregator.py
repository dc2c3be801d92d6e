"""The `attention` aggregator, with its options and the network that weighs the examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import layer_norm, normalize

from batchicl.aggregators.attention.steering import steer, support_for_labels
from batchicl.aggregators.holdout import example_shares, held_out_limit
from batchicl.aggregators.lm_helpers import log_probabilities
from batchicl.aggregators.mean import MeanAggregator, MeanConfig, MeanState
from batchicl.aggregators.probes import Scaler
from batchicl.aggregators.registry import register
from batchicl.protocol import LM, Examples, Output, Query, Read, Score
from batchicl.utils.chunks import chunks

SHIPPED = Path(__file__).with_name("weights.safetensors")
# The network is told this many signals about one example, for one query. `_extra_weights` lists them.
SIGNALS = 8
# With steering, "auto" takes this share of the correction that training learned. All of it has the least log loss on
# tuning tasks, but it overrules the LM on tasks that the LM knows, and is 1.2 points less accurate.
STEERING_STRENGTH = 0.5
# The remaining constants are rough choices, not tuned.
# Signals are clipped at this many standard deviations, so that no outlier rules.
SIGNAL_LIMIT = 3
# An example's label counts as reliable by the sigmoid of this multiple of its `label_fit`.
RELIABILITY_SLOPE = 2
# Without steering, "auto" compares the plain mean with these shares of the learned correction.
STRENGTHS = (0.5, 1.0)
# A strength's leave-one-out loss, in nats, is penalised by `REQUIRED_GAIN * strength / sqrt(held out)`.
REQUIRED_GAIN = 0.4


@dataclass(frozen=True)
class AttentionConfig(MeanConfig):
    """`attention` takes these options, beside those of `mean`."""

    steer: bool = True
    """If true, classification mixes the meta-gradients so that each label gains what its examples' weights say. If
    false, and always in generation, an example's weight multiplies its own meta-gradient."""
    rank: int = 0
    """From 1 up, training adds query and key projections of this width. They bind the weights to one LM."""
    hidden_size: int | None = None
    """Training sets this to the LM's width, if there are to be projections."""
    width: int = 16
    """The network that turns an example's signals into its weight has this width."""
    strength: float | Literal["auto"] = "auto"
    """The strength scales the learned correction to the mean. "auto" is 0.5 with steering, and otherwise chooses 0,
    0.5 or 1 by leave-one-out loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strength != "auto" and not (isinstance(self.strength, Real) and 0 <= self.strength <= 1):
            raise ValueError(f"strength must be 'auto' or from 0 to 1, not {self.strength!r}.")


@dataclass(frozen=True)
class ExampleStats:
    """The stats describe the examples at one layer, each read zero-shot."""

    scaler: Scaler  # [2, hidden] at the cue, and averaged over the text
    points: Tensor  # [examples, 2 * hidden]
    targets: Tensor  # [examples]
    label_fit: Tensor  # [examples, 2] how well a label suits its text: by the LM, and by the other examples
    logit_spread: Tensor  # how far the LM's label scores vary between texts, which is the unit of steering
    steers: bool
    strength: float = 1.0


@register("attention")
class AttentionAggregator(MeanAggregator):
    """The `attention` aggregator is `mean` with a learned weight for each example. Its weights ship."""

    config_class = AttentionConfig
    config: AttentionConfig

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        hidden = self.config.hidden_size if self.config.rank else None
        self.query = nn.Linear(hidden, self.config.rank, bias=False) if hidden else None
        self.key = nn.Linear(hidden, self.config.rank, bias=False) if hidden else None
        self.mix = nn.Linear(SIGNALS, self.config.width)
        self.output = nn.Linear(SIGNALS + self.config.width, 1)
        self.portable = self.query is None
        if self.config.steer and not self.config.rank and self.config.width == AttentionConfig.width:
            self.load_state_dict(load_file(SHIPPED))
        else:
            self._start_as_the_mean()

    @classmethod
    def untrained(cls, **options: Any) -> Self:
        aggregator = cls(**options)
        aggregator.mix.reset_parameters()
        aggregator._start_as_the_mean()
        return aggregator

    def fit(self, lm: LM, examples: Examples) -> MeanState:
        """Describe the examples to the network, and measure the label bias of the weighted mean."""
        if not (self.config.steer and examples.num_classes):
            return self._fit_without_steering(lm, examples)
        # Steering is most exact at the last block, and a choice by leave-one-out gained nothing on tuning tasks.
        layers = (lm.depth - 1,) if self.config.layer == "auto" else self._candidate_layers(lm.depth)
        strength = self.config.strength
        if strength == "auto":
            strength = 1.0 if self.training else STEERING_STRENGTH
        stats = replace(self._example_stats(lm, examples, layers[0], steers=True), strength=strength)
        (state,), _ = self.fit_layers(lm, examples, layers, [stats])
        return state

    def _fit_without_steering(self, lm: LM, examples: Examples) -> MeanState:
        """Choose between the plain mean at each candidate layer, and the learned weights at the first of those."""
        layers = self._candidate_layers(lm.depth)
        tries_plain_mean, strengths = self._candidate_strengths()
        plain_layers = layers if tries_plain_mean else ()
        example_stats = self._example_stats(lm, examples, layers[0], steers=False)

        # Each candidate is a layer with its stats, which are None for the plain mean. The first layer is listed again
        # for each strength, so that one run of the 1-shot prompts tries them all.
        all_layers = plain_layers + layers[:1] * len(strengths)
        all_stats: list[ExampleStats | None] = [None] * len(plain_layers)
        all_stats += [replace(example_stats, strength=strength) for strength in strengths]
        states, losses = self.fit_layers(lm, examples, all_layers, all_stats)

        held_out = min(len(examples), held_out_limit(examples))
        penalised = [
            loss + REQUIRED_GAIN * _strength_of(state) / held_out**0.5
            for state, loss in zip(states, losses, strict=True)
        ]
        return states[penalised.index(min(penalised))]

    def choices(self, state: MeanState) -> dict[str, Any]:
        choices = super().choices(state)
        if self.config.strength == "auto":
            choices["strength"] = _strength_of(state)
        return choices

    @property
    def is_trained(self) -> bool:
        return bool(self.output.weight.any() or self.output.bias.any())

    def options_for_training(self, depth: int, hidden_size: int) -> dict[str, Any]:
        return {"hidden_size": hidden_size} if self.config.rank else {}

    def _start_as_the_mean(self) -> None:
        """Give every example an extra weight of zero."""
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def _candidate_strengths(self) -> tuple[bool, Sequence[float]]:
        """Return whether the plain mean is a candidate, and the strengths above 0 that are."""
        if self.training:
            return False, [1.0]
        if self.config.strength == "auto":
            return True, STRENGTHS
        if self.config.strength == 0:
            return True, []
        return False, [self.config.strength]

    def _example_stats(self, lm: LM, examples: Examples, layer: int, steers: bool) -> ExampleStats:
        """Read each example zero-shot, and measure how well its label suits its text."""
        shares = example_shares(examples, balance=examples.num_classes is not None)
        candidates, targets = examples.targets.unique(return_inverse=True)
        read = Read((layer,), site=self.config.site, pooled=True)
        latent_chunks = []
        score_chunks = []
        for chunk in chunks(len(examples)):
            output = lm.run(examples.queries[chunk], context="zero_shot", read=read, score=True)
            latent_chunks.append(normalize(output.latents, dim=-1))
            score_chunks.append(log_probabilities(output.scores)[:, candidates])
        latents = torch.cat(latent_chunks)[:, 0]  # [examples, 2, hidden]
        scores = torch.cat(score_chunks)  # [examples, candidates]

        # By the LM, a label fits if it is likelier for this text than for the examples at large.
        deviations = scores - shares @ scores
        own_deviations = deviations.gather(1, targets[:, None])[:, 0]
        by_lm = _standardise(own_deviations, shares, centred=False)

        # By the other examples, a label fits if the text is more like those with the label than like the rest.
        scaler = Scaler.fit(latents, shares)
        points = _points(latents, scaler)
        others = shares * (examples.text_ids[:, None] != examples.text_ids)  # [examples, examples]
        same_label = targets[:, None] == targets
        likeness = _standardise(points @ points.T, others)
        by_peers = _weighted_mean(likeness, others * same_label) - _weighted_mean(likeness, others * ~same_label)

        variance = shares @ (deviations - deviations.mean(-1, keepdim=True)).square().mean(-1)
        label_fit = torch.stack([by_lm, by_peers], -1)
        return ExampleStats(scaler, points, examples.targets, label_fit, (variance + 1e-8).sqrt(), steers)

    def _one_shot_score(self, stats: Sequence[ExampleStats | None]) -> Score:
        return "at_cue" if any(own and own.steers for own in stats) else False

    def _correction(
        self,
        lm: LM,
        queries: Sequence[Query],
        layers: tuple[int, ...],
        stats: Sequence[ExampleStats | None],
        shares: Tensor,
        examples: Sequence[int] | None,
        one_shot: Output,
    ) -> Tensor | float:
        """Return the weighted sum of the meta-gradients, or zeros for a layer without stats."""
        latents = one_shot.latents
        if self.config.hidden_size not in (None, latents.shape[-1]):
            raise ValueError(
                f"This aggregator is for an LM of width {self.config.hidden_size}, not {latents.shape[-1]}."
            )
        if not any(stats):
            return 0.0
        read = replace(self._read(layers), pooled=True)
        with_pooled = lm.run(queries, context="zero_shot", read=read).latents
        zero_shot = with_pooled[:, :, :-1]  # [queries, layers, tokens, hidden]
        cue = self.config.last_tokens - 1
        cue_and_pooled = normalize(with_pooled[:, :, [cue, -1]], dim=-1)
        used = slice(None) if examples is None else list(examples)

        corrections = []
        for index, own in enumerate(stats):
            if own is None:
                corrections.append(torch.zeros_like(zero_shot[:, index]))
                continue
            gradients = latents[:, :, index] - zero_shot[:, None, index]
            gradients = gradients.transpose(1, 2)  # [queries, tokens, examples, hidden]
            likeness = _points(cue_and_pooled[:, index], own.scaler) @ own.points[used].T  # [queries, examples]
            weights = self._extra_weights(
                zero_shot[:, index], gradients, likeness, own.targets[used], own.label_fit[used], shares
            )
            if own.steers:
                scores = log_probabilities(one_shot.scores[:, :, 0])  # of each label's first token
                support = support_for_labels(weights[:, cue], own.targets[used], shares, scores.shape[-1])
                weights = steer(own.logit_spread * support, scores, shares)[:, None].expand_as(weights)
            corrections.append(own.strength * torch.einsum("qte,qteh->qth", weights * shares[:, None], gradients))
        return torch.stack(corrections, 1)

    def _extra_weights(
        self, zero_shot: Tensor, gradients: Tensor, likeness: Tensor, targets: Tensor, label_fit: Tensor, shares: Tensor
    ) -> Tensor:
        """Return how many more times than in the mean each meta-gradient counts, as [queries, tokens, examples]."""
        same_label = (targets[:, None] == targets).to(shares)

        def mean_within_label(values: Tensor, weights: Tensor) -> Tensor:
            return (values * weights) @ same_label / (weights @ same_label).clamp_min(1e-9)

        # Both get an axis for the tokens.
        likeness = _standardise(likeness, shares)[:, None]
        shares = shares[:, None]
        reliable_shares = shares * (RELIABILITY_SLOPE * label_fit.sum(-1)).sigmoid()
        mean_gradient = torch.einsum("qte,qteh->qth", shares.expand(gradients.shape[:3]), gradients)[:, :, None]
        cosine_with_mean = (normalize(gradients, dim=-1) * normalize(mean_gradient, dim=-1)).sum(-1)
        log_length = (gradients.norm(dim=-1) + 1e-6).log()
        fit_by_lm, fit_by_peers = label_fit.unbind(-1)

        # Saved weights depend on this order.
        signals = [
            likeness,
            mean_within_label(likeness, shares),
            mean_within_label(likeness, reliable_shares),
            fit_by_lm,
            fit_by_peers,
            _standardise(cosine_with_mean, shares),
            _standardise(log_length, shares),
            self._attention(zero_shot, gradients),
        ]
        inputs = torch.stack(torch.broadcast_tensors(*signals), -1).clamp(-SIGNAL_LIMIT, SIGNAL_LIMIT)
        hidden = self.mix(inputs).tanh()
        return self.output(torch.cat([inputs, hidden], -1))[..., 0]

    def _attention(self, zero_shot: Tensor, gradients: Tensor) -> Tensor:
        """Return the zero-shot latent's attention [queries, tokens, examples] to each meta-gradient, from -1 to 1."""
        if self.query is None or self.key is None:
            return gradients.new_zeros(gradients.shape[:3])
        width = zero_shot.shape[-1:]
        query = self.query(layer_norm(zero_shot, width))
        keys = self.key(layer_norm(gradients, width))
        return (torch.einsum("qtr,qter->qte", query, keys) / self.config.rank).tanh()


def _strength_of(state: MeanState) -> float:
    return state.stats.strength if state.stats else 0.0


def _points(latents: Tensor, scaler: Scaler) -> Tensor:
    """Turn latents [texts, 2, hidden] into points [texts, 2 * hidden], whose dot product is a sum of two cosines."""
    return normalize(scaler(latents), dim=-1, eps=1e-2).flatten(1)


def _weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum(-1) / weights.sum(-1).clamp_min(1e-9)


def _standardise(values: Tensor, weights: Tensor, centred: bool = True) -> Tensor:
    """Scale values to a spread of about 1 over the examples, which are the last axis."""
    if centred:
        values = values - _weighted_mean(values, weights)[..., None]
    mean_square = _weighted_mean(values.square(), weights)[..., None]
    return values * (mean_square + 1e-4).rsqrt()
