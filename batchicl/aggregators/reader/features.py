"""From texts to the features that the reader compares, in any context."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import normalize

from batchicl.aggregators.holdout import balanced_turns, shares
from batchicl.chunks import chunks
from batchicl.protocol import LM, Context, Examples, Query, Read

BANDS = 8
STATE_SHAPE = (2, BANDS + 1)
ONE_SHOT_EXAMPLES = 16
# With this many classes or more, one example less hardly unbalances a context.
MANY_CLASSES = 8


@dataclass(frozen=True)
class Features:
    states: Tensor
    """[texts, 2, bands + 1, hidden] At the cue and averaged over the text; by band of depth, and at the last block."""
    label_scores: Tensor
    """[texts, 2, classes] The LM's own opinion: see `score="at_cue"`."""

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, rows: Tensor | slice | list[int]) -> "Features":
        return Features(self.states[rows], self.label_scores[rows])

    @staticmethod
    def join(parts: Sequence["Features"]) -> "Features":
        return Features(torch.cat([part.states for part in parts]), torch.cat([part.label_scores for part in parts]))


@dataclass(frozen=True)
class Featuriser:
    """A context, with the examples that it shows to the LM."""

    context: Context
    shown: list[int]
    classes: Tensor  # [shown]

    @classmethod
    def choose(cls, lm: LM, examples: Examples, context: Context, max_tokens: int) -> "Featuriser":
        """A class-balanced choice of distinct examples, which does not depend on their order."""
        shown: list[int] = []
        seen, tokens = set(), 0
        text_ids, targets = examples.text_ids.tolist(), examples.targets.tolist()
        for index in balanced_turns(examples) if context != "zero_shot" else ():
            if (text_ids[index], targets[index]) in seen:
                continue
            if context == "parallel" and lm.example_length(index) > max_tokens // 2:
                continue  # one long example would push out all others
            tokens += lm.example_length(index)
            if tokens > max_tokens if context == "parallel" else len(shown) == ONE_SHOT_EXAMPLES:
                break
            seen.add((text_ids[index], targets[index]))
            shown.append(index)
        if context == "one_shot" and len({text_ids[index] for index in shown}) < 2:
            context, shown = "zero_shot", []  # an example would have no other to stand behind
        lm.encode(context, shown)
        return cls(context, shown, examples.targets[shown])

    @property
    def passes(self) -> int:
        return len(self.shown) if self.context == "one_shot" else 1

    def of_queries(self, lm: LM, queries: Sequence[Query], hidden: Tensor | None = None) -> Features:
        if hidden is None:
            hidden = torch.zeros(len(queries), len(self.shown), dtype=torch.bool, device=lm.device)
        return Features.join([self._run(lm, queries[at], hidden[at]) for at in chunks(len(queries), self.passes)])

    def of_examples(self, lm: LM, examples: Examples, indices: list[int]) -> Features:
        """Leave-one-out: an example sees neither itself nor a copy of its text, so that it looks like a query."""
        hidden = examples.text_ids[indices, None] == examples.text_ids[self.shown]
        if self.shown and (examples.num_classes or 0) < MANY_CLASSES:
            # The class that a context is short of would give the label away, so every class loses one example.
            turns = (self.classes[:, None] == self.classes).tril(-1).sum(1)  # [shown] the place within the class
            wider = (hidden.float() @ (turns[:, None] == turns).float()) > 0
            hidden = torch.where(wider.all(1, keepdim=True), hidden, wider)
        return self.of_queries(lm, [examples.queries[index] for index in indices], hidden)

    def _run(self, lm: LM, queries: Sequence[Query], hidden: Tensor) -> Features:
        read = Read(tuple(range(lm.depth)), pooled=True)
        output = lm.run(queries, context=self.context, examples=self.shown, exclude=hidden, read=read, score="at_cue")
        latents, label_scores = output.latents, output.scores
        if self.context == "one_shot":
            weights = shares((~hidden).float(), self.classes)
            latents, label_scores = (torch.einsum("qe,qe...->q...", weights, part) for part in (latents, label_scores))
        units = normalize(latents, dim=-1)  # [queries, blocks, poolings, hidden]
        edges = [band * lm.depth // BANDS for band in range(BANDS + 1)]
        bands = [units[:, start : max(end, start + 1)].mean(1) for start, end in pairwise(edges)]
        return Features(torch.stack([*bands, units[:, -1]], 2), label_scores)
