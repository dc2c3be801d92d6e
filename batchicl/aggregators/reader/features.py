"""A text's features, and the `Featuriser` that runs the LM to get them. All later stages work on features alone.

The constants are rough choices, except `USUAL_TOKENS`. The shipped weights depend on the bands and the sets of states.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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

# The LM's blocks are averaged in this many bands, so that a state's number means the same depth in any LM.
BANDS = 8
# A text has states at the cue and over the text, each for every band and then for the last block.
STATE_SHAPE = (2, BANDS + 1)
# The parallel context has this budget of tokens once it holds `ENOUGH_EXAMPLES`. On tuning tasks, more tokens gain
# nothing, and attending to them takes time.
USUAL_TOKENS = 1_024
# The parallel context has this larger budget while it holds fewer than `ENOUGH_EXAMPLES`, as when examples are long.
MOST_TOKENS = 2_048
# A context should show this many examples. The parallel one may show more, and the one_shot one stops here.
ENOUGH_EXAMPLES = 16
# With fewer classes than this, hiding one example unbalances the context, which `_from_every_class` makes up for.
MANY_CLASSES = 8


def at_cue(*bands: int) -> list[int]:
    """Return the numbers of the states at the cue in these bands. Band 8 stands for the last block."""
    return list(bands)


def over_text(*bands: int) -> list[int]:
    """Return the numbers of the states that are averaged over the text in these bands."""
    return [BANDS + 1 + band for band in bands]


# Several views share two sets of states, the broad and the lower. A repeated band counts twice.
# The broad set stands for a text's meaning. It also measures how alike two texts are.
BROAD_AT_CUE = at_cue(5, 6, 6, 7, 7)
BROAD_OVER_TEXT = over_text(2, 4, 6, 7)
BROAD = BROAD_AT_CUE + BROAD_OVER_TEXT
# The lower set comes from earlier blocks, for labels that are about a text's form.
LOWER = at_cue(3, 4, 5, 5) + over_text(1, 2, 3, 4)


def describe_states(states: list[int]) -> str:
    """Name a set of states for a person: "broad", "lower", or by its bands, as in "cue 3 4" or "text 2"."""
    if states == BROAD:
        return "broad"
    if states == LOWER:
        return "lower"
    bands = {
        "cue": [state for state in states if state <= BANDS],
        "text": [state - BANDS - 1 for state in states if state > BANDS],
    }
    return " and ".join(f"{place} {' '.join(map(str, numbers))}" for place, numbers in bands.items() if numbers)


@dataclass(frozen=True)
class Features:
    """Features are all that the reader keeps of some texts. Indexing them selects texts."""

    texts: Sequence[Fields]
    states: Tensor
    """The states [texts, 2, bands + 1, hidden] are taken at the cue and averaged over the text, in each band of depth
    and at the last block. `at_cue` and `over_text` number them as in `states.flatten(1, 2)`."""
    label_scores: Tensor
    """The LM's label scores [texts, 2, classes] come from its prediction at the cue. The axis of 2 holds the
    log-probability of a label's first token, and then the mean log-probability of all its tokens."""
    field_states: Tensor
    """The fields' states [texts, fields, bands + 1, hidden] are means over each field. One-field texts have none."""
    embeddings: Tensor
    """The sentence embeddings [texts, 1 + fields, width] are of the whole text, and then of those same fields. Without
    an encoder, the width is 0."""

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, rows: Tensor | slice | list[int]) -> "Features":
        numbers = torch.arange(len(self))[rows].tolist()
        return Features([self.texts[row] for row in numbers], *(tensor[rows] for tensor in self.tensors))

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The tensors are all the fields but `texts`, in the constructor's order."""
        return self.states, self.label_scores, self.field_states, self.embeddings

    @property
    def has_embeddings(self) -> bool:
        return self.embeddings.shape[-1] > 0

    @property
    def has_several_fields(self) -> bool:
        return self.field_states.shape[1] > 1

    @staticmethod
    def join(parts: Sequence["Features"]) -> "Features":
        """Concatenate the features of several groups of texts."""
        texts = [text for part in parts for text in part.texts]
        by_tensor = zip(*(part.tensors for part in parts), strict=True)
        return Features(texts, *map(torch.cat, by_tensor))


class LabelledFeatures(NamedTuple):
    """A head is fitted on these distinct examples, which are ordered so that every prefix is class-balanced."""

    features: Features
    targets: Tensor
    """The targets are classes [examples], or in a multi-label task a boolean mask [examples, classes]."""
    weights: Tensor  # [examples]
    wordings: Features
    """The wordings' features come from reading each class's name or description as if it were a text."""
    scale: OrdinalScale | None = None
    """The scale gives the classes' order, if they may have one."""
    taught: Tensor | None = None
    """If a teacher gave some of the labels, a boolean mask [examples] marks them."""

    @property
    def multilabel(self) -> bool:
        return self.targets.ndim == 2

    @property
    def truth(self) -> Tensor:
        """The truth [examples, classes] is 1 where an example has the label, and otherwise 0."""
        if self.multilabel:
            return self.targets.to(self.weights)
        return one_hot(self.targets, len(self.wordings)).to(self.weights)

    @property
    def balanced(self) -> Tensor:
        """The balanced weights [examples] sum to 1. With one label a text, each class has an equal total."""
        return shares(self.weights, None if self.multilabel else self.targets)

    def take(self, rows: Tensor | list[int]) -> "LabelledFeatures":
        """Return only these examples, with all the wordings."""
        taught = None if self.taught is None else self.taught[rows]
        return self._replace(
            features=self.features[rows], targets=self.targets[rows], weights=self.weights[rows], taught=taught
        )


@dataclass(frozen=True)
class Featuriser:
    """A featuriser runs the LM on texts, in one context and with one choice of examples shown."""

    context: Context
    shown: list[int]
    """The LM's context shows the examples with these indices. The probes still learn from all the examples."""
    classes: Tensor  # [shown]

    @classmethod
    def choose(cls, lm: LM, examples: Examples, context: Context, max_tokens: int | None = None) -> "Featuriser":
        """Make a featuriser that shows a class-balanced choice of distinct examples, whatever their order."""
        shown = [] if context == "zero_shot" else _choose_shown(lm, examples, context, max_tokens)
        if context == "one_shot" and len(examples.text_ids[shown].unique()) < 2:
            # An example would have no other example to be read after.
            context = "zero_shot"
            shown = []
        lm.encode(context, shown)
        return cls(context, shown, examples.targets[shown])

    @property
    def passes(self) -> int:
        """Reading one text takes this many passes of the LM."""
        return len(self.shown) if self.context == "one_shot" else 1

    def key(self, lm: LM) -> str:
        """Return a digest of the context and the shown examples, for the keys of cached results."""
        return digest_of(self.context, [lm.example_key(at) for at in self.shown])

    def of_texts(self, lm: LM, texts: Sequence[Fields]) -> Features:
        """Return the features of texts that see all the shown examples."""
        return self.of_queries(lm, list(map(Query, texts)))

    def of_queries(self, lm: LM, queries: Sequence[Query], exclude: Tensor | None = None) -> Features:
        """Return the queries' features. `exclude` [queries, shown] marks the examples that a query must not see."""
        if exclude is None:
            exclude = torch.zeros(len(queries), len(self.shown), dtype=torch.bool, device=lm.device)
        by_query = [lm.pieces(query) for query in queries]
        pieces = [piece for own in by_query for piece in own]
        owners = [row for row, own in enumerate(by_query) for _ in own]
        parts = [self._look_up_or_run(lm, pieces[at], exclude[owners[at]]) for at in chunks(len(pieces), self.passes)]
        features = Features.join(parts)
        if len(pieces) == len(queries):
            return features
        means = [_mean_of_pieces(tensor, by_query) for tensor in features.tensors]
        return Features([query.fields for query in queries], *means)

    def of_examples(self, lm: LM, examples: Examples, indices: list[int]) -> Features:
        """Return some examples' features. None sees itself or a copy of its text, so each looks like a new query."""
        exclude = examples.text_ids[indices, None] == examples.text_ids[self.shown]
        if self.shown and examples.label_sets is None and (examples.num_classes or 0) < MANY_CLASSES:
            exclude = self._from_every_class(exclude)
        return self.of_queries(lm, [examples.queries[index] for index in indices], exclude)

    def _from_every_class(self, exclude: Tensor) -> Tensor:
        """Widen a mask [examples, shown], so that every class loses an example whenever one class does.

        An example is hidden from its own context. If it alone were, its class would be the only one with an example
        fewer. The probes could learn the label from that imbalance, which no real query has. So each other class hides
        its example of the same round-robin index. No row is widened to hide everything.
        """
        turns = (self.classes[:, None] == self.classes).tril(-1).sum(1)  # [shown] the place within the class
        same_turn = turns[:, None] == turns
        widened = (exclude.float() @ same_turn.float()) > 0
        return torch.where(widened.all(1, keepdim=True), exclude, widened)

    def _look_up_or_run(self, lm: LM, queries: Sequence[Query], exclude: Tensor) -> Features:
        """Return the features of queries that fit the window, running only those that the LM's cache lacks."""
        context_key = self.key(lm)
        keys = [
            [context_key, query.fields, hidden.nonzero()[0].tolist()]
            for query, hidden in zip(queries, exclude.cpu().numpy(), strict=True)
        ]

        def compute(rows: list[int]) -> list[Tensor]:
            missing = [queries[row] for row in rows]
            return [*self._run(lm, missing, exclude[rows]), _embed(lm, [query.fields for query in missing])]

        return Features([query.fields for query in queries], *lm.cached(keys, compute))

    def _run(self, lm: LM, queries: Sequence[Query], exclude: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Run the LM, and return its part of the features: the states, the label scores and the fields' states."""
        read = Read(tuple(range(lm.depth)), pooled=True, fields=True)
        output = lm.run(queries, context=self.context, examples=self.shown, exclude=exclude, read=read, score="at_cue")
        latents = output.latents
        label_scores = output.scores
        if self.context == "one_shot":
            weights = shares((~exclude).float(), self.classes)  # [queries, shown], class-balanced
            latents = torch.einsum("qe,qe...->q...", weights, latents)
            label_scores = torch.einsum("qe,qe...->q...", weights, label_scores)
        states = _by_band(latents)  # its second axis has the cue, the whole text, and then any fields
        return states[:, :2], label_scores, states[:, 2:]


def read_without_task(lm: LM, texts: Sequence[Fields]) -> Tensor:
    """Return the `states` [texts, 2, bands + 1, hidden] of texts that are read with no examples and no labels."""
    by_text = [lm.pieces(Query(text)) for text in texts]
    pieces = [piece for own in by_text for piece in own]
    read = Read(tuple(range(lm.depth)), pooled=True)
    parts = [_by_band(lm.run(pieces[at], context="zero_shot", read=read).latents) for at in chunks(len(pieces))]
    return _mean_of_pieces(torch.cat(parts), by_text)


def _choose_shown(lm: LM, examples: Examples, context: Context, max_tokens: int | None) -> list[int]:
    """Take distinct examples in class-balanced order, until a parallel or one_shot context is full.

    A teacher's examples are never shown. Their labels may be wrong, and without them the context stays the same while
    a teacher adds labels, so that the LM reads each text only once.
    """
    if examples.taught is not None:
        examples = replace(examples, weights=examples.weights * ~examples.taught)
    usual_tokens = USUAL_TOKENS if max_tokens is None else max_tokens
    most_tokens = MOST_TOKENS if max_tokens is None else max_tokens
    text_ids = examples.text_ids.tolist()
    targets = examples.targets.tolist()
    shown: list[int] = []
    seen = set()
    tokens = 0
    for index in balanced_turns(examples):
        content = text_ids[index], targets[index]
        if content in seen:
            continue
        has_enough = len(shown) >= ENOUGH_EXAMPLES
        if context == "parallel":
            length = lm.example_length(index)
            if length > most_tokens // 2:
                continue  # one long example would push out all others
            tokens += length
            if tokens > (usual_tokens if has_enough else most_tokens):
                break
        elif has_enough:
            break
        seen.add(content)
        shown.append(index)
    return shown


def _mean_of_pieces(rows: Tensor, by_text: Sequence[Sequence[Query]]) -> Tensor:
    """Average rows [all pieces, ...] into [texts, ...]. A text that is longer than the window has several pieces."""
    return torch.stack([own.mean(0) for own in rows.split(list(map(len, by_text)))])


def _by_band(latents: Tensor) -> Tensor:
    """Average unit latents [queries, blocks, poolings, hidden] over each band of blocks, and append the last block's.

    The result is [queries, poolings, bands + 1, hidden].
    """
    units = normalize(latents, dim=-1)
    edges = [band * latents.shape[1] // BANDS for band in range(BANDS + 1)]
    # In an LM with fewer blocks than bands, each band still takes one block.
    bands = [units[:, start : max(end, start + 1)].mean(1) for start, end in pairwise(edges)]
    return torch.stack([*bands, units[:, -1]], 2)


def _embed(lm: LM, texts: Sequence[Fields]) -> Tensor:
    """Return the sentence encoder's part of the features, [texts, 1 + fields, width]."""
    strings = []
    for text in texts:
        if len(text) > 1:
            strings.append("\n".join(text))
        strings.extend(text)
    return lm.embed(strings).unflatten(0, (len(texts), -1))
