"""From texts to the features that the reader compares, in any context."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from batchicl.aggregators.holdout import balanced_turns, shares
from batchicl.aggregators.reader.ordinal import OrdinalScale
from batchicl.protocol import LM, Context, Examples, Query, Read
from batchicl.task.template import Fields
from batchicl.utils.chunks import chunks
from batchicl.utils.hashing import digest_of

BANDS = 8
STATE_SHAPE = (2, BANDS + 1)
# On tuning tasks, showing the LM more than the usual tokens gains nothing, and attending to them takes time. Long
# examples get up to the most, until there are enough of them. The one_shot context also stops at enough.
ENOUGH_EXAMPLES, USUAL_TOKENS, MOST_TOKENS = 16, 1_024, 2_048
# With this many classes or more, one example less hardly unbalances a context.
MANY_CLASSES = 8


def at_cue(*bands: int) -> list[int]:
    """The numbers of those states. Band 8 is the last block."""
    return list(bands)


def over_text(*bands: int) -> list[int]:
    return [BANDS + 1 + band for band in bands]


BROAD_AT_CUE, BROAD_OVER_TEXT = at_cue(5, 6, 6, 7, 7), over_text(2, 4, 6, 7)
BROAD = BROAD_AT_CUE + BROAD_OVER_TEXT
LOWER = at_cue(3, 4, 5, 5) + over_text(1, 2, 3, 4)


@dataclass(frozen=True)
class Features:
    """All that the reader keeps of some texts. What follows needs no LM."""

    texts: Sequence[Fields]
    states: Tensor
    """[texts, 2, bands + 1, hidden] At the cue and averaged over the text; by band of depth, and at the last block."""
    label_scores: Tensor
    """[texts, 2, classes] The LM's label scores: see `score="at_cue"`."""

    field_states: Tensor
    """[texts, fields, bands + 1, hidden] Averaged over each field. A text of one field has none."""
    embeddings: Tensor
    """[texts, 1 + fields, width] The sentence encoder's, of the whole text and of those fields. Its width may be 0."""

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, rows: Tensor | slice | list[int]) -> "Features":
        numbers = torch.arange(len(self))[rows].tolist()
        return Features([self.texts[row] for row in numbers], *(tensor[rows] for tensor in self.tensors))

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.states, self.label_scores, self.field_states, self.embeddings

    @property
    def has_embeddings(self) -> bool:
        return self.embeddings.shape[-1] > 0

    @staticmethod
    def join(parts: Sequence["Features"]) -> "Features":
        tensors = map(torch.cat, zip(*(part.tensors for part in parts), strict=True))
        return Features([text for part in parts for text in part.texts], *tensors)


class LabelledFeatures(NamedTuple):
    """What a head is fitted on: distinct examples, in an order of which every prefix is class-balanced."""

    features: Features
    targets: Tensor
    """[examples] Classes; or for multi-label tasks, boolean [examples, classes]."""
    weights: Tensor  # [examples]
    wordings: Features
    """Each class's wording, as if it were a text."""
    scale: OrdinalScale | None = None

    @property
    def multilabel(self) -> bool:
        return self.targets.ndim == 2

    @property
    def truth(self) -> Tensor:
        """[examples, classes] 1 where an example has the label, and otherwise 0."""
        return (self.targets if self.multilabel else one_hot(self.targets, len(self.wordings))).to(self.weights)

    @property
    def balanced(self) -> Tensor:
        """[examples] The weights, scaled to sum to 1. With one label a text, each class has an equal total."""
        return shares(self.weights, None if self.multilabel else self.targets)

    def take(self, rows: Tensor | list[int]) -> "LabelledFeatures":
        return self._replace(features=self.features[rows], targets=self.targets[rows], weights=self.weights[rows])


@dataclass(frozen=True)
class Featuriser:
    """Runs the LM. It is a context, with the examples that it shows to the LM."""

    context: Context
    shown: list[int]
    classes: Tensor  # [shown]

    @classmethod
    def choose(cls, lm: LM, examples: Examples, context: Context, max_tokens: int | None = None) -> "Featuriser":
        """A class-balanced choice of distinct examples, which does not depend on their order."""
        shown: list[int] = []
        seen = set()
        tokens = 0
        usual, most = (USUAL_TOKENS, MOST_TOKENS) if max_tokens is None else (max_tokens, max_tokens)
        text_ids = examples.text_ids.tolist()
        targets = examples.targets.tolist()
        for index in balanced_turns(examples) if context != "zero_shot" else ():
            if (text_ids[index], targets[index]) in seen:
                continue
            if context == "parallel" and lm.example_length(index) > most // 2:
                continue  # one long example would push out all others
            tokens += lm.example_length(index)
            enough = len(shown) >= ENOUGH_EXAMPLES
            budget = usual if enough else most
            if (tokens > budget) if context == "parallel" else enough:
                break
            seen.add((text_ids[index], targets[index]))
            shown.append(index)
        if context == "one_shot" and len({text_ids[index] for index in shown}) < 2:
            context = "zero_shot"
            shown = []  # an example would have no other to stand behind
        lm.encode(context, shown)
        return cls(context, shown, examples.targets[shown])

    @property
    def passes(self) -> int:
        return len(self.shown) if self.context == "one_shot" else 1

    def key(self, lm: LM) -> str:
        return digest_of(self.context, [lm.example_key(at) for at in self.shown])

    def of_texts(self, lm: LM, texts: Sequence[Fields]) -> Features:
        return self.of_queries(lm, list(map(Query, texts)))

    def of_queries(self, lm: LM, queries: Sequence[Query], exclude: Tensor | None = None) -> Features:
        """`exclude` [queries, shown] marks the examples that a query must not see."""
        if exclude is None:
            exclude = torch.zeros(len(queries), len(self.shown), dtype=torch.bool, device=lm.device)
        pieces = [lm.pieces(query) for query in queries]
        flat = [piece for parts in pieces for piece in parts]
        owners = [row for row, parts in enumerate(pieces) for _ in parts]
        features = Features.join(
            [self._cached_rows(lm, flat[at], exclude[owners[at]]) for at in chunks(len(flat), self.passes)]
        )
        if len(flat) == len(queries):
            return features
        # A text past the window is the mean of its pieces.
        counts = list(map(len, pieces))
        means = (torch.stack([part.mean(0) for part in tensor.split(counts)]) for tensor in features.tensors)
        return Features([query.fields for query in queries], *means)

    def of_examples(self, lm: LM, examples: Examples, indices: list[int]) -> Features:
        """Leave-one-out: an example sees neither itself nor a copy of its text, so that it looks like a query."""
        exclude = examples.text_ids[indices, None] == examples.text_ids[self.shown]
        if self.shown and examples.label_sets is None and (examples.num_classes or 0) < MANY_CLASSES:
            # The class that a context is short of would give the label away, so every class loses one example.
            turns = (self.classes[:, None] == self.classes).tril(-1).sum(1)  # [shown] the place within the class
            wider = (exclude.float() @ (turns[:, None] == turns).float()) > 0
            exclude = torch.where(wider.all(1, keepdim=True), exclude, wider)
        return self.of_queries(lm, [examples.queries[index] for index in indices], exclude)

    def _cached_rows(self, lm: LM, queries: Sequence[Query], exclude: Tensor) -> Features:
        context = self.key(lm)
        unseen = exclude.cpu().numpy()
        keys = [
            [context, query.fields, mask.nonzero()[0].tolist()] for query, mask in zip(queries, unseen, strict=True)
        ]

        def compute(rows: list[int]) -> list[Tensor]:
            missing = [queries[row] for row in rows]
            return [*self._run(lm, missing, exclude[rows]), _embed(lm, [query.fields for query in missing])]

        return Features([query.fields for query in queries], *lm.cached(keys, compute))

    def _run(self, lm: LM, queries: Sequence[Query], exclude: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The LM's part of the features: the states, the label scores and the fields' states."""
        read = Read(tuple(range(lm.depth)), pooled=True, fields=True)
        output = lm.run(queries, context=self.context, examples=self.shown, exclude=exclude, read=read, score="at_cue")
        latents, label_scores = output.latents, output.scores
        if self.context == "one_shot":
            weights = shares((~exclude).float(), self.classes)
            latents, label_scores = (torch.einsum("qe,qe...->q...", weights, part) for part in (latents, label_scores))
        states = _by_band(latents)
        return states[:, :2], label_scores, states[:, 2:]


def read_without_task(lm: LM, texts: Sequence[Fields]) -> Tensor:
    """Return the `states` [texts, 2, bands + 1, hidden] of texts that are read with no examples and no labels."""
    pieces = [lm.pieces(Query(text)) for text in texts]
    queries = [piece for parts in pieces for piece in parts]
    read = Read(tuple(range(lm.depth)), pooled=True)
    parts = [_by_band(lm.run(queries[chunk], context="zero_shot", read=read).latents) for chunk in chunks(len(queries))]
    # A text past the window is the mean of its pieces.
    return torch.stack([own.mean(0) for own in torch.cat(parts).split(list(map(len, pieces)))])


def _by_band(latents: Tensor) -> Tensor:
    """Average unit latents [queries, blocks, poolings, hidden] over each band of blocks, and append the last block's.

    The result is [queries, poolings, bands + 1, hidden].
    """
    units = normalize(latents, dim=-1)
    edges = [band * latents.shape[1] // BANDS for band in range(BANDS + 1)]
    bands = [units[:, start : max(end, start + 1)].mean(1) for start, end in pairwise(edges)]
    return torch.stack([*bands, units[:, -1]], 2)


def _embed(lm: LM, texts: Sequence[Fields]) -> Tensor:
    """The sentence encoder's part of the features, [texts, 1 + fields, width]."""
    parts = [part for text in texts for part in (("\n".join(text), *text) if len(text) > 1 else text)]
    return lm.embed(parts).unflatten(0, (len(texts), -1))
