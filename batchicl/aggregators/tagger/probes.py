"""The tagger's two ridge regressions: one for where spans start and end, and one for which class a span has.

Sharing the boundaries between the classes is what lets a few examples of each class do. Both regressions are linear in
each word's latents, so a query keeps only a few numbers for each word, however long it is. The constants are rough
choices, except where a comment says that they were tuned.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from scipy.sparse import csr_matrix
from sklearn.feature_extraction.text import CountVectorizer
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from batchicl.aggregators.probes import Scaler, fit_folds
from batchicl.aggregators.tagger.windows import MARGIN, Window
from batchicl.task.span_forms import Span

# A word has this many tags: whether it starts a span, ends one, and is within one.
TAGS = 3
# A word has two scores for each tag: one from all its features, and one from its terms alone.
SCORES = 2 * TAGS
# The probes are also solved without each of this many folds of the examples, for calibration.
FOLDS = 10

# Each regression's kernel is a weighted sum of smaller kernels. The four sets of weights were chosen on tuning tasks.
# The tags' kernel weighs the latents of the word before (-1), the word itself (0) and the next word (1). A causal LM
# has no right context, so the next word counts much.
WORD_SHARES = {-1: 0.14, 0: 0.29, 1: 0.29}
# The tags' kernel gains this much for each term that two words have in common.
WORD_TERMS_SHARE = 0.029
# The class kernel weighs four latents: the word before the span, the span's mean, its last word, and the word after.
SPAN_SHARES = {"before": 0.17, "mean": 0.33, "last": 0.33, "after": 0.17}
# The class kernel gains this much for each term that two spans have in common.
SPAN_TERMS_SHARE = 0.04

# The boundary network was trained on the scores that the remaining constants give.
# The regression for the tags has this ridge penalty.
WORD_PENALTY = 0.1
# The regression for the tags from the terms alone has this ridge penalty.
TERMS_PENALTY = 0.3
# The regression for a span's class has this ridge penalty.
SPAN_PENALTY = 0.05
# A span's sum of latents is divided by this power of its length, which keeps it near unit length.
LENGTH_POWER = 0.75
# A word has this many terms, so dividing by it gives the kernel of the terms alone a diagonal of 1.
TERMS_PER_WORD = 10
# Only this many of a span's first words are terms of their own.
SPAN_WORD_TERMS = 3
# A latent counts as a row of zeros if this many of its first coordinates are 0, which is quicker than checking all.
CHECKED_COORDINATES = 8


class LabelledWindow(NamedTuple):
    """A labelled window is a window of an example, with the spans that touch it, and its fold for cross-validation."""

    window: Window
    spans: list[Span]
    """The spans count the window's own words, with the end left out. They may reach beyond the window."""
    fold: int


class WordScores(NamedTuple):
    """A reading holds what the probes make of the words of a text or a window."""

    scores: Tensor
    """The scores [words, SCORES] are for the three tags by all features, and then by the terms alone."""
    shapes: Tensor  # [words, SHAPES]
    votes: Tensor
    """The votes [words, 4, classes] are the four terms of a span's class scores, in the order of `SPAN_SHARES`.

    For the span of the words `first` to `last`, the scores add up:

    - `votes[first, 0]`, which comes from the latents of the word before the span.
    - `votes[word, 1]` of every word in the span, summed and scaled down by the span's length.
    - `votes[last, 2]`, which comes from the latents of the span's last word.
    - `votes[last, 3]`, which comes from the latents of the word after the span.
    """
    words: list[str]
    """The words have two neighbours on each side, as `Window.words` does."""

    @staticmethod
    def join(parts: Sequence["WordScores"]) -> "WordScores":
        """Join the readings of a text's consecutive windows."""
        own_words = [word for part in parts for word in part.words[MARGIN:-MARGIN]]
        return WordScores(
            scores=torch.cat([part.scores for part in parts]),
            shapes=torch.cat([part.shapes for part in parts]),
            votes=torch.cat([part.votes for part in parts]),
            words=[*parts[0].words[:MARGIN], *own_words, *parts[-1].words[-MARGIN:]],
        )


@dataclass(frozen=True)
class WordProbes:
    """The probes are both regressions, fitted to one set of examples.

    Each coefficient's first axis says which fold was left out. Its last entry, fold -1, is fitted on all the examples.
    """

    scaler: Scaler
    word_terms: CountVectorizer
    span_terms: CountVectorizer
    word_coef: Tensor  # [folds + 1, width, 3 neighbouring words, TAGS]
    word_terms_coef: Tensor  # [folds + 1, terms + 1, SCORES], on the CPU
    span_coef: Tensor  # [folds + 1, width, 4 parts of a span, classes]
    span_terms_coef: Tensor  # [folds + 1, terms + 1, classes], on the CPU

    @classmethod
    def fit(cls, examples: Sequence[LabelledWindow], latents: Tensor, classes: int) -> "WordProbes":
        """Fit both regressions. `latents` are those of the examples' windows, as `latents_of` gives them."""
        # In `latents`, a window's own words follow one row for the word before them.
        first_rows = list(accumulate((each.window.latent_rows for each in examples[:-1]), initial=1))
        word_rows = torch.tensor(
            [first + at for first, each in zip(first_rows, examples, strict=True) for at in range(len(each.window))]
        )
        scaler = Scaler.fit(latents[word_rows], latents.new_full((len(word_rows),), 1 / len(word_rows)))
        points = _points(scaler, latents)
        word_terms, word_coef, word_terms_coef = _fit_tags(examples, points, word_rows)
        span_terms, span_coef, span_terms_coef = _fit_classes(examples, points, first_rows, classes)
        return cls(scaler, word_terms, span_terms, word_coef, word_terms_coef, span_coef, span_terms_coef)

    def read(self, windows: Sequence[Window], latents: Tensor, fold: int = -1) -> list[WordScores]:
        """Return a reading of each window, by the probes that were fitted without `fold`."""
        points = _points(self.scaler, latents)
        latent_rows = [window.latent_rows for window in windows]
        for_tags = torch.tensordot(points, self.word_coef[fold], 1).cpu().split(latent_rows)
        for_classes = torch.tensordot(points, self.span_coef[fold], 1).cpu().split(latent_rows)
        term_counts = self.word_terms.transform([terms for window in windows for terms in window.terms])
        from_terms = _score_terms(term_counts, self.word_terms_coef[fold]).split(list(map(len, windows)))

        # Three slices of a window's rows line up each own word with the word before it, itself, and the word after.
        before, own, after = slice(None, -2), slice(1, -1), slice(2, None)
        readings = []
        for window, tags, classes, terms in zip(windows, for_tags, for_classes, from_terms, strict=True):
            by_all_features = terms[:, :TAGS] + tags[before, 0] + tags[own, 1] + tags[after, 2]
            scores = torch.cat([by_all_features, terms[:, TAGS:]], 1)
            votes = torch.stack([classes[before, 0], classes[own, 1], classes[own, 2], classes[after, 3]], 1)
            readings.append(WordScores(scores, window.shapes, votes, window.words))
        return readings

    def class_scores(self, reading: WordScores, spans: Sequence[tuple[int, int]], fold: int = -1) -> Tensor:
        """Return the class scores [spans, classes] of some spans of a reading's words."""
        from_latents = []
        for start, end in spans:
            of_word_before = reading.votes[start, 0]
            of_mean = reading.votes[start:end, 1].sum(0) / (end - start) ** LENGTH_POWER
            of_last_and_after = reading.votes[end - 1, 2:].sum(0)
            from_latents.append(of_word_before + of_mean + of_last_and_after)
        term_counts = self.span_terms.transform([_span_terms(reading.words, start, end) for start, end in spans])
        return torch.stack(from_latents) + _score_terms(term_counts, self.span_terms_coef[fold])

    def tensors(self) -> list[Tensor]:
        """Return the tensors that `restore` takes. They hold only the solution for all the examples."""
        coefs = self.word_coef, self.word_terms_coef, self.span_coef, self.span_terms_coef
        return [*self.scaler, *(coef[-1:].clone() for coef in coefs)]

    @classmethod
    def restore(cls, examples: Sequence[LabelledWindow], tensors: Sequence[Tensor]) -> "WordProbes":
        """Rebuild the probes from their `tensors`, and their vocabularies from the same examples."""
        centre, scale, word_coef, word_terms_coef, span_coef, span_terms_coef = tensors
        word_terms = _new_vocabulary().fit(_terms_of_words(examples))
        span_terms = _new_vocabulary().fit(_terms_of_spans(examples))
        scaler = Scaler(centre, scale)
        return cls(scaler, word_terms, span_terms, word_coef, word_terms_coef.cpu(), span_coef, span_terms_coef.cpu())


def tags_of(count: int, spans: Sequence[Span]) -> Tensor:
    """Return the tags [words, 3] that some spans give to `count` words. The spans may reach beyond those words."""
    tags = torch.zeros(count, TAGS)
    for start, end, _ in spans:
        # A slice that lies past the last word is empty, so it marks nothing.
        if start >= 0:
            tags[start : start + 1, 0] = 1
        tags[end - 1 : end, 1] = 1
        tags[max(start, 0) : end, 2] = 1
    return tags


def _fit_tags(
    examples: Sequence[LabelledWindow], points: Tensor, word_rows: Tensor
) -> tuple[CountVectorizer, Tensor, Tensor]:
    """Regress each word's tags. Return the vocabulary, and the coefficients for the latents and for the terms."""
    targets = torch.cat([tags_of(len(each.window), each.spans) for each in examples]).to(points)
    folds = torch.tensor([each.fold for each in examples for _ in range(len(each.window))])
    vocabulary, term_counts, terms_kernel = _count_terms(_terms_of_words(examples))
    terms_kernel = terms_kernel.to(points)
    gram = points @ points.T
    kernel = WORD_TERMS_SHARE * terms_kernel + 1
    for step, share in WORD_SHARES.items():
        kernel = kernel + share * gram[word_rows + step][:, word_rows + step]

    by_all_features = fit_folds(kernel, targets, WORD_PENALTY, folds, FOLDS)
    by_terms_alone = fit_folds(terms_kernel / TERMS_PER_WORD + 1, targets, TERMS_PENALTY, folds, FOLDS)
    latents_coefs = [share * points[word_rows + step].T @ by_all_features for step, share in WORD_SHARES.items()]
    terms_coefs = [
        _terms_coef(term_counts, by_all_features, WORD_TERMS_SHARE),
        _terms_coef(term_counts, by_terms_alone, 1 / TERMS_PER_WORD),
    ]
    return vocabulary, torch.stack(latents_coefs, 2), torch.cat(terms_coefs, -1)


def _fit_classes(
    examples: Sequence[LabelledWindow], points: Tensor, first_rows: list[int], classes: int
) -> tuple[CountVectorizer, Tensor, Tensor]:
    """Regress each span's class. Return the vocabulary, and the coefficients for the latents and for the terms."""
    by_span = []
    labels = []
    folds = []
    for first_row, each in zip(first_rows, examples, strict=True):
        for start, end, label in _spans_starting_in(each):
            inside = points[first_row + start : first_row + end]
            mean = inside.sum(0) / (end - start) ** LENGTH_POWER
            before = points[first_row + start - 1]
            last = points[first_row + end - 1]
            after = points[first_row + end]
            by_span.append(torch.stack([before, mean, last, after]))
            labels.append(label)
            folds.append(each.fold)
    features = torch.stack(by_span)  # [spans, 4, width]
    weighted = features * features.new_tensor(list(SPAN_SHARES.values()))[:, None]
    vocabulary, term_counts, terms_kernel = _count_terms(_terms_of_spans(examples))
    kernel = weighted.flatten(1) @ features.flatten(1).T + SPAN_TERMS_SHARE * terms_kernel.to(points) + 1

    targets = one_hot(torch.tensor(labels), classes).to(points)
    dual_coef = fit_folds(kernel, targets, SPAN_PENALTY, torch.tensor(folds), FOLDS)
    latents_coef = torch.einsum("npw,fnc->fwpc", weighted, dual_coef)
    return vocabulary, latents_coef, _terms_coef(term_counts, dual_coef, SPAN_TERMS_SHARE)


def _points(scaler: Scaler, latents: Tensor) -> Tensor:
    """Turn latents [rows, depths, hidden] into unit points [rows, width]. The zeros before a text stay zeros."""
    is_word = (latents[:, :, :CHECKED_COORDINATES] != 0).any(-1, keepdim=True)
    points = normalize(scaler(latents), dim=-1) * is_word
    return points.flatten(1) / latents.shape[1] ** 0.5


def _spans_starting_in(example: LabelledWindow) -> list[Span]:
    """Return the spans that start in a window, cut off at its end. So each span is counted in just one window."""
    size = len(example.window)
    return [Span(start, min(end, size), label) for start, end, label in example.spans if start >= 0]


def _terms_of_words(examples: Sequence[LabelledWindow]) -> list[list[str]]:
    return [terms for each in examples for terms in each.window.terms]


def _terms_of_spans(examples: Sequence[LabelledWindow]) -> list[list[str]]:
    return [
        _span_terms(each.window.words, start, end) for each in examples for start, end, _ in _spans_starting_in(each)
    ]


def _span_terms(words: list[str], start: int, end: int) -> list[str]:
    """Return a span's terms: the words before (b) and after (a) it, its last word (l), its text (t) and words (w)."""
    before, *inside, after = (word.lower() for word in words[MARGIN + start - 1 : MARGIN + end + 1])
    first_words = [f"w {word}" for word in inside[:SPAN_WORD_TERMS]]
    return [f"b {before}", f"a {after}", f"l {inside[-1]}", f"t {' '.join(inside)}", *first_words]


def _new_vocabulary() -> CountVectorizer:
    return CountVectorizer(analyzer=list, dtype="float32")


def _count_terms(rows: list[list[str]]) -> tuple[CountVectorizer, csr_matrix, Tensor]:
    """Return the rows' vocabulary, their counts [rows, terms], and the kernel [rows, rows] of those counts."""
    vocabulary = _new_vocabulary()
    counts = vocabulary.fit_transform(rows)
    return vocabulary, counts, torch.from_numpy((counts @ counts.T).toarray())


def _terms_coef(term_counts: csr_matrix, dual_coef: Tensor, share: float) -> Tensor:
    """Turn dual coefficients into one for each term, as [folds + 1, terms + 1, outputs]. The last is the intercept."""
    dual_coef = dual_coef.detach().cpu()
    coef = torch.stack([share * torch.from_numpy(term_counts.T @ of_fold.numpy()) for of_fold in dual_coef])
    return torch.cat([coef, dual_coef.sum(1, keepdim=True)], 1)


def _score_terms(term_counts: csr_matrix, coef: Tensor) -> Tensor:
    """Apply one fold's result of `_terms_coef` to counts [rows, terms]."""
    return torch.from_numpy(term_counts @ coef[:-1].numpy()) + coef[-1]
