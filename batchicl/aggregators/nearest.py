"""For generation: each query gets a prompt with the examples that are most use to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from batchicl.aggregators.base import Aggregator, register
from batchicl.aggregators.probes import Scaler
from batchicl.protocol import LM, Examples, Query, Read
from batchicl.utils import ngrams
from batchicl.utils.chunks import chunks

# As a share of the model's depth.
USUAL_DEPTH = 0.4
# Beside the cosine of the characters, which counts 1.
LATENTS_WEIGHT, ENCODER_WEIGHT = 1.0, 1.0
# Only this many of the most similar examples are considered for what they would add.
CANDIDATES = 32


@dataclass(frozen=True)
class NearestConfig:
    """The options of `nearest`."""

    shots: int = 6
    """The most examples in a query's prompt."""
    coverage: float = 1.0
    """How much it counts that an example has parts of the query which those already chosen lack."""
    layer: int | Literal["auto"] = "auto"
    """The block, counted from 0, whose latents are compared."""
    copy_fields: bool = True
    """Whether a field of JSON answers that the examples take from their texts is taken from a query's, too."""

    def __post_init__(self) -> None:
        if not isinstance(self.shots, Integral) or self.shots < 1:
            raise ValueError(f"shots must be a whole number from 1, not {self.shots!r}.")
        if not self.coverage >= 0:
            raise ValueError(f"coverage must not be negative, but is {self.coverage!r}.")
        if self.layer != "auto" and not (isinstance(self.layer, Integral) and self.layer >= 0):
            raise ValueError(f"layer={self.layer!r} is out of range: pass 'auto' or a block's index, from 0.")


@dataclass(frozen=True)
class NearestState:
    """The examples, indexed for search."""

    layer: int
    examples: list[int]
    """The distinct ones, in an order that depends on content alone. It settles ties."""
    characters: ngrams.TfidfIndex
    scaler: Scaler  # of the latents, and then of the embeddings
    hidden: int
    points: Tensor  # [examples, hidden + the encoder's width]


@register("nearest")
class NearestAggregator(Aggregator):
    """Prompts the LM with a few of the examples, chosen for each query, the most useful one last."""

    config_class = NearestConfig
    config: NearestConfig
    kinds = ("generation",)
    contexts = ("sequential",)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.copies_fields = self.config.copy_fields

    def fit(self, lm: LM, examples: Examples) -> NearestState:
        layer = max(round(USUAL_DEPTH * lm.depth) - 1, 0) if self.config.layer == "auto" else int(self.config.layer)
        weights = examples.weights.tolist()
        order = examples.ranks.argsort().tolist()
        keys = {(examples.queries[at].fields, examples.answers[at]): at for at in order if weights[at] > 0}
        queries = [examples.queries[at] for at in keys.values()]
        lm.encode("zero_shot")
        states, embeddings = _features(lm, queries, layer)
        scaler = Scaler.fit(states, torch.full_like(states[:, 0], 1 / len(states)))
        hidden = states.shape[1]
        scaler = Scaler(
            torch.cat([scaler.centre, embeddings.mean(0)]), pad(scaler.scale, (0, embeddings.shape[1]), value=1)
        )
        characters = ngrams.TfidfIndex([query.fields for query in queries], ngrams.characters)
        points = _points(scaler(torch.cat([states, embeddings], 1)), hidden)
        return NearestState(layer, list(keys.values()), characters, scaler, hidden, points)

    def forward(self, lm: LM, state: NearestState, queries: Sequence[Query]) -> Tensor:
        if new := [query for query in queries if query.shots is None]:
            for query, shots in zip(new, self.choose(lm, state, new), strict=True):
                query.shots = shots
        return lm.run(queries, context="sequential", score=True).scores

    @torch.no_grad()
    def choose(
        self, lm: LM, state: NearestState, queries: Sequence[Query], exclude: Tensor | None = None
    ) -> list[tuple[int, ...]]:
        """Each query's examples, in the order of its prompt. `exclude` [queries, all examples] rules some out."""
        texts = [query.fields for query in queries]
        features = torch.cat(_features(lm, queries, state.layer), 1)
        similarity = (_points(state.scaler(features), state.hidden) @ state.points.T).cpu()
        similarity = similarity + torch.from_numpy(state.characters.cosines(texts))
        if exclude is not None:
            similarity = similarity.masked_fill(exclude.cpu()[:, state.examples], -torch.inf)
        ranked = similarity.sort(descending=True, stable=True)
        values, rows = (part[:, : max(CANDIDATES, self.config.shots)].numpy() for part in ranked)
        chosen = []
        for cosines, candidates, (shares, has) in zip(
            values, rows, state.characters.terms_in(texts, rows), strict=True
        ):
            picks = covering(cosines, self.config.coverage * shares, has, self.config.shots)
            chosen.append(tuple(state.examples[candidates[pick]] for pick in reversed(picks)))
        return chosen

    def choices(self, state: NearestState) -> dict[str, Any]:
        return {"layer": state.layer}

    def passes_per_query(self, state: NearestState, examples: int) -> int:
        return 2  # its one prompt is long


def covering(similarity: np.ndarray, worth: np.ndarray, has: np.ndarray, count: int) -> list[int]:
    """The most similar candidate, and then each time the best by similarity and by the `worth` of the terms it adds.

    `has` [candidates, terms] tells which of the query's terms each candidate has.
    """
    picks: list[int] = []
    merit = similarity.copy()
    while len(picks) < count and np.isfinite(merit).any():
        picks.append(int(merit.argmax()))
        worth = worth * ~has[picks[-1]]
        merit = similarity + has @ worth
        merit[picks] = -np.inf
    return picks


def _features(lm: LM, queries: Sequence[Query], layer: int) -> tuple[Tensor, Tensor]:
    """Each text's mean latent, and its embedding."""

    def compute(rows: list[int]) -> tuple[Tensor, Tensor]:
        fresh = [Query(queries[row].fields) for row in rows]
        read = Read((layer,), pooled=True)  # not being decoded
        states = [lm.run(fresh[at], context="zero_shot", read=read).latents[:, 0, -1] for at in chunks(len(fresh))]
        return torch.cat(states), lm.embed(["\n".join(query.fields) for query in fresh])

    states, embeddings = lm.cached([["nearest", layer, query.fields] for query in queries], compute)
    return states, embeddings


def _points(standardised: Tensor, hidden: int) -> Tensor:
    states, embeddings = (normalize(part, eps=0.1) for part in (standardised[:, :hidden], standardised[:, hidden:]))
    return torch.cat([LATENTS_WEIGHT**0.5 * states, ENCODER_WEIGHT**0.5 * embeddings], 1)
