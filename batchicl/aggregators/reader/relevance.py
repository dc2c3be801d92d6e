"""Which of a text's passages bear on the task, as against greetings, signatures, footers and quoted replies.

Two small networks tell, from signs that are measured against the examples' own and so mean the same for any LM and
task, and from a regression on the words of English boilerplate. `benchmarks/fit_relevance.py` trains them.
"""

import math
import re
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from scipy.sparse import csr_matrix
from torch import Tensor
from torch.nn.functional import linear, pad

from batchicl.aggregators.reader.features import Features
from batchicl.aggregators.reader.panel import ProbeEnsemble
from batchicl.aggregators.reader.views.base import at_cue, averaged
from batchicl.prediction.splitting import Split
from batchicl.probes import ngrams
from batchicl.task.sentences import sentences

WEIGHTS = Path(__file__).with_name("weights") / "relevance.safetensors"
# A passage's likeness to these is one of its signs. They are read in the task's own prompt.
BOILERPLATE = (
    "Hi,",
    "Dear colleagues, good day to you.",
    "I trust this note finds you well.",
    "Thank you very much.",
    "Warm regards,",
    "Maria Gonzalez",
    "John Miller, Sales Manager, Acme Inc.",
    "Tel: 555-0134 | info@example.com",
    "Sent using the mail app on my tablet",
    "This communication is private and intended for the named recipient.",
    "If you got this by mistake, notify the sender and destroy all copies.",
    "Subscribe to our newsletter and visit our website for great deals!",
    "On Friday, 12 June, Support wrote:",
    "This message was generated automatically.",
    "Looking forward to hearing from you.",
    "Enjoy the rest of your day!",
)
# Of many examples, this many in balanced order show what is usual.
MAX_EXAMPLES = 500
HASHED_TERMS = 2**15

# Mail programs mark each quoted line, or put a heading above all the rest.
_QUOTE = re.compile(
    r"(?m)^>.*|^(?:-{2,} ?\w[^\n]{0,40}-{2,}|From: [^\n]*\n\w+: [^\n]*|On [^\n]{0,200}:)$(?!\s*>)[\s\S]*"
)
_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class Relevance:
    probes: ProbeEnsemble
    logits: Callable[[Features], Tensor]
    examples: Tensor  # [examples, width]
    boilerplate: Tensor  # [phrases, width]
    characters: ngrams.Index
    words: Counter[str]
    """How many examples have each."""
    sentences: frozenset[str]
    lines: int
    """The examples' median."""
    usual: Tensor | float = 0.0  # [signs]
    spread: Tensor | float = 1.0  # [signs]

    @classmethod
    def fit(
        cls, probes: ProbeEnsemble, logits: Callable[[Features], Tensor], examples: Features, boilerplate: Features
    ) -> "Relevance":
        examples = examples[:MAX_EXAMPLES]
        texts = ["\n".join(text) for text in examples.texts]
        relevance = cls(
            probes,
            logits,
            probes.points(examples),
            probes.points(boilerplate),
            ngrams.Index(examples.texts, ngrams.characters),
            Counter(word for text in texts for word in set(_WORD.findall(text.casefold()))),
            frozenset(text[start:end] for text in texts for start, end in sentences(text)),
            statistics.median_high(text.count("\n") + 1 for text in texts),
        )
        signs = relevance.signs(examples, are_examples=True)
        spread = torch.ones_like(signs[0])
        spread[-1] = signs[:, -1].std(correction=0) + 0.2
        return replace(relevance, usual=signs.mean(0), spread=spread)

    def signs(self, texts: Features, are_examples: bool = False) -> Tensor:
        """[texts, 7] The cosine with the nearest examples; how far the latents stand out, at the cue and on average;
        the cosine with boilerplate; that of the characters; the share of the words that examples have; the length."""
        points, count = self.probes.points(texts), len(self.examples)
        cosines = torch.stack([points @ self.examples.T, self.characters.cosines(texts.texts).to(points)])
        distances = self.probes.standardised(texts).square().mean(-1).add(1e-6)
        if are_examples:
            cosines.diagonal(dim1=1, dim2=2).fill_(-1)
            distances = distances * (count + 1) / max(count - 1, 1)  # they drew the centre towards themselves
        plain = []
        for text in map("\n".join, texts.texts):
            words = _WORD.findall(text.casefold())
            known = sum(self.words[word] > are_examples for word in words)
            plain.append([known / (len(words) + 1), math.log(len(text) + 5)])
        columns = [
            cosines[0].topk(min(2, max(count - 1, 1))).values.mean(1),
            *(distances[:, states].mean(1).log() for states in (at_cue(5, 6, 7, 8), averaged(2, 3, 4, 5, 6))),
            (points @ self.boilerplate.T).topk(2).values.mean(1),
            cosines[1].amax(1),
        ]
        return (torch.cat([torch.stack(columns, 1), points.new_tensor(plain)], 1) - self.usual) / self.spread

    def of_wholes(self, splits: list[Split], wholes: Features) -> Tensor:
        """[texts, inputs] on the CPU, for the network that tells whether a text has anything beside the point."""
        layout = [
            [
                math.log(len(split) - len(split.guessed)),
                bool(split.guessed),
                max(math.log(("\n".join(split.text).count("\n") + 1) / self.lines), 0),
                *_edges(by_words(split)),
            ]
            for split in splits
        ]
        return torch.cat([self.signs(wholes).cpu(), torch.tensor(layout)], 1)

    def of_passages(self, splits: list[Split], passages: Features) -> list[Tensor]:
        """For each text [passages that are read alone, inputs] on the CPU, for the network that judges those."""
        logits = self.logits(passages)
        lead = (logits.amax(1) - logits.mean(1)).log1p() - math.log(math.log(logits.shape[1] + 1))
        signs = torch.cat([self.signs(passages), lead[:, None]], 1).cpu()
        inputs, length = [], float(torch.as_tensor(self.usual)[-1]) - 4.5  # about 0 for examples of one sentence
        for split, own in zip(splits, signs.split([len(split.read_alone) for split in splits]), strict=True):
            layout = _layout(split)
            share = layout[:, -1].softmax(0)  # by length
            words, ones = by_words(split), torch.ones_like(share)
            others = [
                share,
                layout[:, -1] - 3.5,
                length * ones,
                words,
                words.max() * ones,
                (words - 9 * layout[:, 0]).max() * ones,
            ]
            marks = torch.stack([words, own[:, 3]], 1)  # of boilerplate, by words and by latents
            neighbours = [pad(marks[:-1], (0, 0, 1, 0)), pad(marks[1:], (0, 0, 0, 1))]
            inputs.append(torch.cat([own, own - share @ own, layout[:, :-1], torch.stack(others, 1), *neighbours], 1))
        return inputs

    def is_certain(self, split: Split) -> Tensor:
        """[passages] For those that must be kept: the examples' own sentences, any that was not read alone, and
        ordinary ones that are all in the examples' words. In a long text, where one sentence may be all that matters,
        so must any ordinary one."""
        certain = torch.ones(len(split), dtype=torch.bool)
        is_ordinary = (by_words(split) > 0) & (_layout(split)[:, 0] == 0)
        for at, may_be in zip(split.read_alone, is_ordinary.tolist(), strict=True):
            words = _WORD.findall((text := split[at][split.field]).casefold())
            is_familiar = bool(words) and all(map(self.words.get, words))
            certain[at] = text in self.sentences or (may_be and (split.is_long or is_familiar))
        return certain


def network(name: str, inputs: Tensor) -> Tensor:
    """ "whole" gives [texts, 1]: the log-odds that a text has passages beside the point. "passage" gives [passages, 3]:
    the nats for a passage's being within the message, for its being the first of it, and for its being the last."""
    weights = _weights()
    hidden = linear(inputs.asinh(), weights[f"{name}.0.weight"], weights[f"{name}.0.bias"]).tanh()
    return linear(hidden, weights[f"{name}.2.weight"], weights[f"{name}.2.bias"])


def log_within(scores: Tensor) -> Tensor:
    """[..., passages] The log-probability that each is within the message, from the scores [..., passages, 3].

    The message is one stretch of consecutive passages. This sums over all of those, as a conditional random field does.
    """
    within, first, last = scores.double().unbind(-1)
    totals = within.cumsum(-1)
    starts, ends = (first - totals + within).logcumsumexp(-1), last + totals
    return starts + ends.flip(-1).logcumsumexp(-1).flip(-1) - (starts + ends).logsumexp(-1, keepdim=True)


def term_rows(texts: list[str]) -> csr_matrix:
    """[texts, hashed terms] Of words and of characters."""
    rows = ngrams.unit_rows(ngrams.counts(texts, ngrams.words)) + ngrams.unit_rows(
        ngrams.counts(texts, ngrams.characters)
    )
    return csr_matrix((rows.data, rows.indices % HASHED_TERMS, rows.indptr), (len(texts), HASHED_TERMS))


def by_words(split: Split) -> Tensor:
    """[passages that are read alone] The log-odds that each is no boilerplate, by its words alone."""
    weights, texts = _weights(), [split[at][split.field] for at in split.read_alone]
    return (
        torch.from_numpy(np.asarray(term_rows(texts) @ weights["words.weight"].numpy())).float() + weights["words.bias"]
    )


def _edges(odds: Tensor) -> list[float]:
    return [float(odds.min()), float(min(odds[0], odds[-1])), float(odds.max())]


@cache
def _weights() -> dict[str, Tensor]:
    return load_file(WEIGHTS)


def _layout(split: Split) -> Tensor:
    """[passages that are read alone, 12] Where each stands in its text, and last the logarithm of its length."""
    text, quotes = split.value, [match.span() for match in _QUOTE.finditer(split.value)]
    quoted = bytearray(len(text) + 1)
    for start, end in quotes:
        quoted[start:end] = b"\1" * (end - start)
    first_break, last_break, rows = text.find("\n"), text.rfind("\n"), []
    for at in split.read_alone:
        start, end = split.spans[at]
        place = at == 0, at == len(split) - 1, at in split.guessed, at + 1 in split.guessed
        breaks = [split.gap(at).count("\n"), split.gap(at + 1).count("\n")]
        lines = [*(min(count, 2) for count in breaks), 0 <= first_break < start, last_break >= end]
        rows.append(
            [quoted[start], bool(quotes), *place, *lines, text[end - 1 : end] == "?", math.log(end - start + 5)]
        )
    return torch.tensor(rows)
