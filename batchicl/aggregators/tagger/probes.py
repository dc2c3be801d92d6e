"""Ridge regressions on words: where spans start and end, and apart from that, which class a span has.

Sharing the boundaries between the classes is what lets a few examples of each do. Both are linear in each word's
latents, so a query keeps only a few numbers for each word, however long it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from scipy.sparse import csr_matrix
from sklearn.feature_extraction.text import CountVectorizer
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from batchicl.aggregators.probes import Scaler, fit_folds
from batchicl.aggregators.tagger.windows import Window
from batchicl.task.spans import Span

FOLDS = 10
# Shares of the kernels, chosen on tuning tasks. A causal LM has no right context, so the next word counts much.
WORD_SHARES = {-1: 0.14, 0: 0.29, 1: 0.29}
WORD_TERMS = 0.029
WORD_PENALTY = 0.1
SPAN_SHARES = {"before": 0.17, "mean": 0.33, "last": 0.33, "after": 0.17}
SPAN_TERMS = 0.04
SPAN_PENALTY = 0.05
# A span's sum of latents is divided by this power of its length, which keeps it near unit length.
LENGTH_POWER = 0.75
TERMS_PENALTY = 0.3
SCORES = 6


class LabelledWindow(NamedTuple):
    window: Window
    spans: list[Span]
    """In the window's own words, with the end left out. They may reach beyond it."""
    fold: int


class WordScores(NamedTuple):
    """What the probes make of a text's words."""

    scores: Tensor
    """[words, SCORES] Whether each starts a span, ends one and is within one: by all features, and by terms alone."""
    shapes: Tensor  # [words, SHAPES]
    votes: Tensor
    """[words, 4, classes] What each adds to the classes as a span's first word, as any, and as its last, twice."""
    words: list[str]
    """With the two before and the two after."""

    @staticmethod
    def join(parts: Sequence["WordScores"]) -> "WordScores":
        words = [*parts[0].words[:2], *(word for part in parts for word in part.words[2:-2]), *parts[-1].words[-2:]]
        scores, shapes, votes = (torch.cat([part[at] for part in parts]) for at in range(3))  # type: ignore[misc]
        return WordScores(scores, shapes, votes, words)


@dataclass(frozen=True)
class WordProbes:
    """Each coefficient has a first axis for the folds that were left out, whose last entry has all examples."""

    scaler: Scaler
    word_terms: CountVectorizer
    span_terms: CountVectorizer
    word_coef: Tensor  # [folds + 1, width, 3 steps, 3]
    word_terms_coef: Tensor  # [folds + 1, terms + 1, SCORES], on the host
    span_coef: Tensor  # [folds + 1, width, 4, classes]
    span_terms_coef: Tensor  # [folds + 1, terms + 1, classes], on the host

    @classmethod
    def fit(cls, examples: Sequence[LabelledWindow], latents: Tensor, classes: int) -> "WordProbes":
        """`latents` are the windows', as `latents_of` gives them."""
        starts = [1, *(1 + end for end in torch.tensor([len(each.window) + 2 for each in examples]).cumsum(0).tolist())]
        rows = torch.tensor(
            [start + at for start, each in zip(starts, examples, strict=False) for at in range(len(each.window))]
        )
        scaler = Scaler.fit(latents[rows], latents.new_full((len(rows),), 1 / len(rows)))
        points = _points(scaler, latents)
        of_words, of_spans = _term_rows(examples)
        word_terms, word_coef, word_terms_coef = _fit_boundaries(examples, of_words, points, rows)
        span_terms, span_coef, span_terms_coef = _fit_classes(examples, of_spans, points, starts, classes)
        return cls(scaler, word_terms, span_terms, word_coef, word_terms_coef, span_coef, span_terms_coef)

    def tensors(self) -> list[Tensor]:
        """What `restore` takes. The folds are left out."""
        coefs = self.word_coef, self.word_terms_coef, self.span_coef, self.span_terms_coef
        return [*self.scaler, *(coef[-1:].clone() for coef in coefs)]

    @classmethod
    def restore(cls, examples: Sequence[LabelledWindow], tensors: Sequence[Tensor]) -> "WordProbes":
        centre, scale, word_coef, word_terms_coef, span_coef, span_terms_coef = tensors
        word_terms, span_terms = (_vocabulary().fit(rows) for rows in _term_rows(examples))
        scaler = Scaler(centre, scale)
        return cls(scaler, word_terms, span_terms, word_coef, word_terms_coef.cpu(), span_coef, span_terms_coef.cpu())

    def read(self, windows: Sequence[Window], latents: Tensor, fold: int = -1) -> list[WordScores]:
        points = _points(self.scaler, latents)
        sizes = list(map(len, windows))
        of_words, of_spans = (
            torch.tensordot(points, coef[fold], 1).cpu().split([size + 2 for size in sizes])
            for coef in (self.word_coef, self.span_coef)
        )
        terms = self.word_terms.transform([each for window in windows for each in window.terms])
        readings = []
        for window, by_word, by_span, scores in zip(
            windows, of_words, of_spans, _times(terms, self.word_terms_coef[fold]).split(sizes), strict=True
        ):
            joint = scores[:, :3] + by_word[:-2, 0] + by_word[1:-1, 1] + by_word[2:, 2]
            votes = torch.stack([by_span[:-2, 0], by_span[1:-1, 1], by_span[1:-1, 2], by_span[2:, 3]], 1)
            readings.append(WordScores(torch.cat([joint, scores[:, 3:]], 1), window.shapes, votes, window.words))
        return readings

    def class_scores(self, reading: WordScores, spans: Sequence[tuple[int, int]], fold: int = -1) -> Tensor:
        """[spans, classes]"""
        votes = reading.votes
        by_latents = [
            votes[start, 0] + votes[start:end, 1].sum(0) / (end - start) ** LENGTH_POWER + votes[end - 1, 2:].sum(0)
            for start, end in spans
        ]
        terms = self.span_terms.transform([_span_terms(reading.words, *span) for span in spans])
        return torch.stack(by_latents) + _times(terms, self.span_terms_coef[fold])


def _fit_boundaries(
    examples: Sequence[LabelledWindow], lexical: list[list[str]], points: Tensor, rows: Tensor
) -> tuple[CountVectorizer, Tensor, Tensor]:
    targets = torch.cat([tags_of(len(window), spans) for window, spans, _ in examples]).to(points)
    folds = torch.tensor([fold for window, _, fold in examples for _ in range(len(window))])
    vocabulary, terms, by_terms = _terms(lexical)
    gram = points @ points.T
    by_terms = by_terms.to(points)
    kernel = WORD_TERMS * by_terms + 1
    for step, share in WORD_SHARES.items():
        kernel = kernel + share * gram[rows + step][:, rows + step]
    joint = fit_folds(kernel, targets, WORD_PENALTY, folds, FOLDS)
    alone = fit_folds(by_terms / 10 + 1, targets, TERMS_PENALTY, folds, FOLDS)
    coef = torch.stack([share * points[rows + step].T @ joint for step, share in WORD_SHARES.items()], 2)
    return vocabulary, coef, torch.cat([_terms_coef(terms, joint, WORD_TERMS), _terms_coef(terms, alone, 0.1)], -1)


def _fit_classes(
    examples: Sequence[LabelledWindow], lexical: list[list[str]], points: Tensor, starts: list[int], classes: int
) -> tuple[CountVectorizer, Tensor, Tensor]:
    features, labels, folds = [], [], []
    for offset, (window, spans, fold) in zip(starts, examples, strict=False):
        for start, end, label in (span for span in spans if span.start >= 0):
            end = min(end, len(window))
            part = points[offset + start - 1 : offset + end + 1]
            features.append(
                torch.stack([part[0], part[1:-1].sum(0) / (end - start) ** LENGTH_POWER, part[-2], part[-1]])
            )
            labels.append(label)
            folds.append(fold)
    stacked = torch.stack(features)
    (vocabulary, terms, by_terms) = _terms(lexical)  # [spans, 4, width]
    weighted = stacked * stacked.new_tensor(list(SPAN_SHARES.values()))[:, None]
    kernel = weighted.flatten(1) @ stacked.flatten(1).T + SPAN_TERMS * by_terms.to(points) + 1
    targets = one_hot(torch.tensor(labels), classes).to(points)
    dual_coef = fit_folds(kernel, targets, SPAN_PENALTY, torch.tensor(folds), FOLDS)
    return vocabulary, torch.einsum("npw,fnc->fwpc", weighted, dual_coef), _terms_coef(terms, dual_coef, SPAN_TERMS)


def tags_of(count: int, spans: Sequence[Span]) -> Tensor:
    """[words, 3] Whether each starts a span, ends one, and is within one."""
    tags = torch.zeros(count, 3)
    for start, end, _ in spans:
        tags[start : start + (start >= 0), 0] = tags[end - 1 : end, 1] = tags[max(start, 0) : end, 2] = 1
    return tags


def _span_terms(words: list[str], start: int, end: int) -> list[str]:
    before, *inside, after = (word.lower() for word in words[start + 1 : end + 3])
    return [
        f"b {before}",
        f"a {after}",
        f"l {inside[-1]}",
        f"t {' '.join(inside)}",
        *(f"w {word}" for word in inside[:3]),
    ]


def _points(scaler: Scaler, latents: Tensor) -> Tensor:
    """[rows, width] Of unit length, except the zeros that stand before a text."""
    points = normalize(scaler(latents), dim=-1) * (latents[:, :, :8] != 0).any(-1, keepdim=True)
    return points.flatten(1) / latents.shape[1] ** 0.5


def _term_rows(examples: Sequence[LabelledWindow]) -> tuple[list[list[str]], list[list[str]]]:
    """The terms of each word, and of each span."""
    of_spans = [
        _span_terms(window.words, start, min(end, len(window)))
        for window, spans, _ in examples
        for start, end, _ in spans
        if start >= 0
    ]
    return [terms for window, *_ in examples for terms in window.terms], of_spans


def _vocabulary() -> CountVectorizer:
    return CountVectorizer(analyzer=list, dtype="float32")


def _terms(rows: list[list[str]]) -> tuple[CountVectorizer, csr_matrix, Tensor]:
    """Their vocabulary, their counts, and their kernel."""
    vocabulary = _vocabulary()
    counts = vocabulary.fit_transform(rows)
    return vocabulary, counts, torch.from_numpy((counts @ counts.T).toarray())


def _terms_coef(terms: csr_matrix, dual_coef: Tensor, share: float) -> Tensor:
    """[folds + 1, terms + 1, outputs] The last row is the intercept."""
    dual_coef = dual_coef.cpu()
    coef = torch.stack([share * torch.from_numpy(terms.T @ part.detach().numpy()) for part in dual_coef])
    return torch.cat([coef, dual_coef.detach().sum(1, keepdim=True)], 1)


def _times(terms: csr_matrix, coef: Tensor) -> Tensor:
    return torch.from_numpy(terms @ coef[:-1].numpy()) + coef[-1]
