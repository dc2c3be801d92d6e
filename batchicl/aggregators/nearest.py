"""The `nearest` aggregator for generation, which gives each query a prompt with the examples that suit it best.

Similarity is the sum of three cosines: of character n-grams, of the LM's mean latents, and of any sentence embeddings.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from batchicl.aggregators.base import Aggregator
from batchicl.aggregators.lm_helpers import layer_at
from batchicl.aggregators.probes import Scaler
from batchicl.aggregators.registry import register
from batchicl.protocol import LM, Examples, Query, Read
from batchicl.utils import ngrams
from batchicl.utils.chunks import chunks

# The constants are rough choices, not tuned.
# Latents are compared at this share of the LM's depth. The pass stops there.
USUAL_DEPTH = 0.4
# The cosine of the latents counts this much, beside that of the characters, which counts 1.
LATENTS_WEIGHT = 1.0
# The cosine of the sentence encoder's embeddings counts this much.
ENCODER_WEIGHT = 1.0
# A centred vector that is shorter than this is not stretched to unit length, since it may be only rounding noise.
MIN_LENGTH = 0.1
# Only this many of the most similar examples are considered for what they would add to a prompt.
CANDIDATES = 32


@dataclass(frozen=True)
class NearestConfig:
    """`nearest` takes these options."""

    shots: int = 6
    """A query's prompt has at most this many examples."""
    coverage: float = 1.0
    """An example gains by this weight for having parts of the query that the examples already chosen lack."""
    layer: int | Literal["auto"] = "auto"
    """Latents are compared at this block, counted from 0."""
    copy_fields: bool = True
    """If true, a field of JSON answers that the examples copy from their texts is also copied from a query's text."""

    def __post_init__(self) -> None:
        if not isinstance(self.shots, Integral) or self.shots < 1:
            raise ValueError(f"shots must be a whole number from 1, not {self.shots!r}.")
        if not self.coverage >= 0:
            raise ValueError(f"coverage must not be negative, but is {self.coverage!r}.")
        if self.layer != "auto" and not (isinstance(self.layer, Integral) and self.layer >= 0):
            raise ValueError(f"layer={self.layer!r} is out of range: pass 'auto' or a block's index, from 0.")


@dataclass(frozen=True)
class NearestState:
    """The state holds the examples, indexed for search."""

    layer: int
    examples: list[int]
    """The distinct examples' indices are in an order that depends on content alone and settles ties."""
    characters: ngrams.TfidfIndex
    scaler: Scaler  # for a latent and an embedding side by side
    hidden: int  # the width of the latent
    points: Tensor  # [examples, hidden + the encoder's width]


@register("nearest")
class NearestAggregator(Aggregator):
    """The `nearest` aggregator prompts the LM with a few examples, chosen for each query, the most useful one last."""

    config_class = NearestConfig
    config: NearestConfig
    kinds = ("generation",)
    contexts = ("sequential",)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.copies_fields = self.config.copy_fields

    def fit(self, lm: LM, examples: Examples) -> NearestState:
        """Index the distinct examples by their characters, latents and embeddings."""
        layer = layer_at(USUAL_DEPTH, lm.depth) if self.config.layer == "auto" else int(self.config.layer)
        distinct = _distinct_examples(examples)
        queries = [examples.queries[index] for index in distinct]
        lm.encode("zero_shot")
        latents, embeddings = _features(lm, queries, layer)
        scaler = _fit_scaler(latents, embeddings)
        hidden = latents.shape[1]
        characters = ngrams.TfidfIndex([query.fields for query in queries], ngrams.characters)
        points = _points(scaler(torch.cat([latents, embeddings], 1)), hidden)
        return NearestState(layer, distinct, characters, scaler, hidden, points)

    def forward(self, lm: LM, state: NearestState, queries: Sequence[Query]) -> Tensor:
        # A query's examples are chosen at its first token, and kept for the later ones.
        new_queries = [query for query in queries if query.shots is None]
        if new_queries:
            for query, shots in zip(new_queries, self.choose(lm, state, new_queries), strict=True):
                query.shots = shots
        return lm.run(queries, context="sequential", score=True).scores

    @torch.no_grad()
    def choose(
        self, lm: LM, state: NearestState, queries: Sequence[Query], exclude: Tensor | None = None
    ) -> list[tuple[int, ...]]:
        """Return each query's examples, in its prompt's order. `exclude` [queries, all examples] rules some out."""
        similarity = _similarity(lm, state, queries)
        if exclude is not None:
            similarity = similarity.masked_fill(exclude.cpu()[:, state.examples], -torch.inf)
        ranked = similarity.sort(descending=True, stable=True)
        count = max(CANDIDATES, self.config.shots)
        all_cosines = ranked.values[:, :count].numpy()
        all_candidates = ranked.indices[:, :count].numpy()
        all_terms = state.characters.terms_in([query.fields for query in queries], all_candidates)

        chosen = []
        for cosines, candidates, (term_shares, has_term) in zip(all_cosines, all_candidates, all_terms, strict=True):
            picks = covering(cosines, self.config.coverage * term_shares, has_term, self.config.shots)
            chosen.append(tuple(state.examples[candidates[pick]] for pick in reversed(picks)))
        return chosen

    def choices(self, state: NearestState) -> dict[str, Any]:
        return {"layer": state.layer}

    def passes_per_query(self, state: NearestState, examples: int) -> int:
        return 2  # a query has only one prompt, but that prompt is long


def covering(similarity: np.ndarray, worth: np.ndarray, has: np.ndarray, count: int) -> list[int]:
    """Pick up to `count` candidates greedily, so that together they cover the query's terms.

    The first is the most similar. Each later one is the best by its `similarity` [candidates] plus the `worth` [terms]
    of the terms that it adds. `has` [candidates, terms] tells which of the query's terms each candidate has.
    """
    picks: list[int] = []
    merit = similarity.copy()
    while len(picks) < count and np.isfinite(merit).any():
        pick = int(merit.argmax())
        picks.append(pick)
        worth = worth * ~has[pick]
        merit = similarity + has @ worth
        merit[picks] = -np.inf
    return picks


def _distinct_examples(examples: Examples) -> list[int]:
    """Return the index of one example with weight for each distinct pair of a text and an answer."""
    weights = examples.weights.tolist()
    by_content = {}
    for index in examples.ranks.argsort().tolist():
        if weights[index] > 0:
            by_content[examples.queries[index].fields, examples.answers[index]] = index
    return list(by_content.values())


def _similarity(lm: LM, state: NearestState, queries: Sequence[Query]) -> Tensor:
    """Return the similarity [queries, distinct examples], on the CPU."""
    features = torch.cat(_features(lm, queries, state.layer), 1)
    by_vectors = _points(state.scaler(features), state.hidden) @ state.points.T
    by_characters = state.characters.cosines([query.fields for query in queries])
    return by_vectors.cpu() + torch.from_numpy(by_characters)


def _features(lm: LM, queries: Sequence[Query], layer: int) -> tuple[Tensor, Tensor]:
    """Return each text's mean latent [texts, hidden], and its sentence embedding [texts, width]."""

    def compute(rows: list[int]) -> tuple[Tensor, Tensor]:
        fresh = [Query(queries[row].fields) for row in rows]  # these copies are not being decoded
        read = Read((layer,), pooled=True)
        latents = [lm.run(fresh[at], context="zero_shot", read=read).latents[:, 0, -1] for at in chunks(len(fresh))]
        return torch.cat(latents), lm.embed(["\n".join(query.fields) for query in fresh])

    latents, embeddings = lm.cached([["nearest", layer, query.fields] for query in queries], compute)
    return latents, embeddings


def _fit_scaler(latents: Tensor, embeddings: Tensor) -> Scaler:
    """Return a scaler for both side by side, which standardises the latents and only centres the embeddings."""
    equal_weights = torch.full_like(latents[:, 0], 1 / len(latents))
    of_latents = Scaler.fit(latents, equal_weights)
    centre = torch.cat([of_latents.centre, embeddings.mean(0)])
    scale = pad(of_latents.scale, (0, embeddings.shape[1]), value=1)
    return Scaler(centre, scale)


def _points(standardised: Tensor, hidden: int) -> Tensor:
    """Return points whose dot product is the weighted sum of the latents' cosine and the embeddings' cosine."""
    latents = normalize(standardised[:, :hidden], eps=MIN_LENGTH)
    embeddings = normalize(standardised[:, hidden:], eps=MIN_LENGTH)
    return torch.cat([LATENTS_WEIGHT**0.5 * latents, ENCODER_WEIGHT**0.5 * embeddings], 1)
