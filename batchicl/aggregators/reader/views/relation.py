"""How a text's fields relate: regression on a few measures of how alike they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from batchicl.aggregators.reader.features import Features
from batchicl.aggregators.reader.views.base import ScaledFeatures, SupportSet, View
from batchicl.probes import ngrams
from batchicl.task.template import Fields

# Of more fields, the first this many are compared, each with each.
MAX_FIELDS = 6
# Standard deviations, beyond which a measure says nothing more.
LIMIT = 3.0


class Line(NamedTuple):
    origin: Tensor  # [fields, bands + 1, hidden]
    scale: Tensor  # [bands + 1, hidden]
    mean: Tensor  # [measures]
    spread: Tensor  # [measures]
    coef: Tensor  # [measures, classes]


@dataclass(frozen=True)
class RelationView(View):
    name, rank = "relation", 4
    measure: Literal["overlap", "coverage", "encoder"] | list[int]
    """The cosine of their characters; how much of each the other has, and their lengths; the encoder's cosine; or
    the cosine of their latents in these bands."""
    penalty: float = 4.0

    @classmethod
    def standard(cls) -> list[Self]:
        return [cls("overlap"), cls("coverage"), cls("encoder"), cls([0, 1, 2]), cls([3, 4, 5, 6])]

    def applies(self, features: Features) -> bool:
        return features.field_states.shape[1] > 1 and (self.measure != "encoder" or features.has_embeddings)

    def fit(self, support: SupportSet) -> tuple[Line, Tensor]:
        features, balanced = support.examples.features, support.balanced
        origin = torch.einsum("n,nfbh->fbh", balanced, features.field_states)
        variance = torch.einsum("n,nfbh->bh", balanced, (features.field_states - origin).square())
        scale = (variance + variance.mean(-1, keepdim=True) + 1e-8).rsqrt()
        measures = self._measures(features, origin, scale)
        mean = balanced @ measures
        spread = (balanced @ (measures - mean).square() + 1e-3).sqrt()
        points = ((measures - mean) / spread).clamp(-LIMIT, LIMIT)
        wanted = support.gain * (support.truth - 1 / support.classes)
        # There are few measures, so this solves for their slopes, and not for a coefficient for each example.
        weighted = points.T * balanced * support.weights.sum()
        solved = torch.linalg.solve((weighted @ points).cpu() + self.penalty * torch.eye(len(mean)), weighted.cpu()).to(
            points
        )
        coef, leverage = solved @ wanted, (points * solved.T).sum(1, keepdim=True)
        return Line(origin, scale, mean, spread, coef), (points @ coef - leverage * wanted) / (1 - leverage)

    def score(self, state: Line, texts: ScaledFeatures) -> Tensor:
        measures = self._measures(texts.features, state.origin, state.scale)
        return ((measures - state.mean) / state.spread).clamp(-LIMIT, LIMIT) @ state.coef

    def _measures(self, features: Features, origin: Tensor, scale: Tensor) -> Tensor:
        """[texts, measures]"""
        pairs = list(combinations(range(min(len(origin), MAX_FIELDS)), 2))
        if self.measure in ("overlap", "coverage"):
            columns = [column for pair in pairs for column in self._of_characters(features.texts, *pair)]
            return torch.from_numpy(np.stack(columns, 1)).to(origin)
        if isinstance(self.measure, list):
            vectors = ((features.field_states - origin) * scale)[:, :, self.measure].flatten(2)
        else:
            vectors = features.embeddings[:, 1:]
        return torch.stack([cosine_similarity(vectors[:, a], vectors[:, b], eps=0.1) for a, b in pairs], 1)

    def _of_characters(self, texts: Sequence[Fields], *pair: int) -> list[np.ndarray]:
        first, second = (ngrams.counts((text[at] for text in texts), ngrams.characters) for at in pair)
        if self.measure == "overlap":
            return [ngrams.unit_rows(first).multiply(ngrams.unit_rows(second)).sum(1).A1]
        shared, *sizes = (part.sum(1).A1 for part in (first.minimum(second), first, second))
        return [shared / sizes[0], shared / sizes[1], np.log(sizes[0] / sizes[1])]
