"""Fits a student's tables to a teacher's probabilities, by kernel logistic regression."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import minimize, minimize_scalar
from scipy.sparse import csr_matrix
from scipy.special import expit, log_expit, log_softmax, softmax
from tokenizers import Tokenizer

from batchicl.app.teaching.linear import (
    LinearModel,
    Terms,
    dense_features,
    fold,
    rarity,
    scope_signals,
    terms_of,
    unit_rows,
)
from batchicl.task.template import Fields

# Chosen by agreement on tuning tasks. In the kernel, hashed characters, hashed tokens and token vectors have these
# weights.
KERNEL_WEIGHTS = (1.0, 0.25, 2.0)
# Least squares would be quicker, but loses 8 points with 77 classes that overlap.
PENALTY, STEPS = 0.1, 60
# Outputs are calibrated on as many folds as give this many held-out rows.
FOLDS, HELD_OUT_ROWS, SLOPES = 5, 250, (0.3, 3.0)
RARITY_WEIGHT, OVERLAP_WEIGHT, JITTER = 0.1, 0.5, 1e-2
# A student must not list the users' words. So each row of a table is shared by this many of their terms, and a term
# needs this many texts to count. Token vectors are cut to fewer dimensions than there are tokens to solve for.
TERMS_A_ROW, MIN_TEXTS, TOKENS_A_DIMENSION = 4, 3, 2
# Texts of random tokens stand for the topics that the file lacks.
RANDOM_TEXTS, RANDOM_TOKENS = 150, 16
# The weights of the standardised `scope_signals`. Their sum gives a scope of 0.5 at this quantile of the texts that
# are in scope, and these log-odds at the median.
SIGNAL_WEIGHTS, UNFAMILIAR_SHARE, MEDIAN_LOG_ODDS = (0.3, 0.7), 0.03, 5.0


class Regression:
    """`embeddings` [vocabulary, width] are the LM's input embeddings. They give a token that no text had its scores."""

    def __init__(self, tokenizer: Tokenizer, embeddings: np.ndarray, multilabel: bool) -> None:
        self.tokenizer = tokenizer
        self.multilabel = multilabel
        self.vectors = embeddings - embeddings.mean(0)
        self.vectors /= self.vectors.std(0) + 1e-6
        self.vectors /= np.linalg.norm(self.vectors, axis=1, keepdims=True) + 1e-6
        self.vectors = self.vectors @ np.linalg.eigh(self.vectors.T @ self.vectors)[1][:, ::-1]  # principal axes first
        self._idfs = cache(partial(_public_idfs, tokenizer, len(self.vectors)))

    def fit(self, texts: Sequence[Fields], probabilities: np.ndarray, scope: np.ndarray) -> LinearModel:
        """`probabilities` is [texts, classes], and `scope` [texts]."""
        texts = [*texts, *self._random_texts(min(RANDOM_TEXTS, len(texts) // 2), len(texts[0]))]
        scope = np.pad(scope, (0, len(texts) - len(scope)))
        fields = terms_of(texts, self.tokenizer, len(self.vectors))
        kernel = np.zeros((len(texts),) * 2, np.float32)
        arrays = dict[str, np.ndarray]()
        parts = []
        rarities = []
        for part, counts in enumerate(chain.from_iterable(fields)):
            kind = part % len(Terms._fields)
            idf = self._idfs(len(fields))[part]
            rows = unit_rows(counts, idf)
            vectors = self._cut_vectors(counts) if Terms._fields[kind] == "tokens" else None
            points = _anonymise(rows) if vectors is None else rows @ vectors
            products = points @ points.T
            kernel += KERNEL_WEIGHTS[kind] * (products.toarray() if vectors is None else products)
            arrays[f"{part}.idf"] = idf.astype(np.float16)
            parts.append((KERNEL_WEIGHTS[kind] * points, vectors))
            rarities.append(rarity(counts, idf))
        dense = dense_features(fields, rarities)
        mean = np.append(dense[:, :-1].mean(0), 0)
        weights = np.where(np.arange(len(mean) - 1) < len(rarities), RARITY_WEIGHT, OVERLAP_WEIGHT)
        scale = np.append(weights / (dense[:, :-1].std(0) + 0.01), 1)
        dense = (dense - mean) * scale
        kernel += dense @ dense.T
        dual_coef, familiarity = self._solve(kernel, probabilities, scope)
        for part, (points, vectors) in enumerate(parts):
            coef = points.T @ dual_coef if vectors is None else vectors @ (points.T @ dual_coef)
            arrays[f"{part}.coef"] = coef.astype(np.float16)
        coef = scale[:, None] * (dense.T @ dual_coef)
        coef[-1] -= mean @ coef
        arrays |= {"dense": coef.astype(np.float32), "familiarity": familiarity}
        return LinearModel(arrays, self.tokenizer, len(self.vectors))

    def _random_texts(self, count: int, fields: int) -> list[Fields]:
        chance = np.random.default_rng(0)
        shares = _token_shares(len(self.vectors))
        tokens = chance.choice(len(shares), (count * fields, RANDOM_TOKENS), p=shares / shares.sum())
        values = self.tokenizer.decode_batch([row[: 1 + at % RANDOM_TOKENS] for at, row in enumerate(tokens.tolist())])
        return [tuple(values[at::count]) for at in range(count)]

    def _cut_vectors(self, counts: csr_matrix) -> np.ndarray:
        """[vocabulary, dimensions] Of unit length."""
        vectors = self.vectors[:, : len(np.unique(counts.indices)) // TOKENS_A_DIMENSION + 1]
        return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6)

    def _solve(self, kernel: np.ndarray, probabilities: np.ndarray, scope: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Dual coefficients [texts, classes + 1], and `familiarity`. Rows past the `probabilities` are random texts."""
        kernel[np.diag_indices(len(kernel))] += JITTER
        points = cholesky(kernel.T, lower=True, overwrite_a=True)  # their products are the kernel
        neutral = 0 if self.multilabel else 1 / probabilities.shape[1]
        padded = np.pad(probabilities, [(0, len(scope) - len(probabilities)), (0, 0)], constant_values=neutral)
        targets = np.column_stack([padded, scope]).astype(np.float32)
        folds = np.arange(len(points)) % FOLDS
        held_out = np.full(targets.shape, np.nan)
        for held in range(min(FOLDS, math.ceil(FOLDS * HELD_OUT_ROWS / len(points)))):
            held_out[folds == held] = points[folds == held] @ self._fit_logistic(points, targets, folds != held)
        judged = np.flatnonzero(~np.isnan(held_out[:, 0]))
        rows = judged[judged < len(probabilities)]
        slopes = np.full(targets.shape[1], _fit_slope(self._measure_loss, held_out[rows, :-1], probabilities[rows]))
        slopes[-1] = _fit_slope(_binary_loss, held_out[judged, -1], scope[judged])
        known = rows[scope[rows] >= min(np.median(scope[rows]), 0.5)]
        coef = slopes * self._fit_logistic(points, targets, folds >= 0)
        return solve_triangular(points, coef, trans="T", lower=True), _fit_familiarity(slopes * held_out[known])

    def _fit_logistic(self, points: np.ndarray, targets: np.ndarray, is_used: np.ndarray) -> np.ndarray:
        """[width, classes + 1] The last column is the scope's."""
        scale = (0.05 * np.einsum("ij,ij->j", points, points) + PENALTY)[:, None] ** -0.5  # about the curvature's root

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            coef = (scale * flat.reshape(len(scale), -1)).astype(np.float32)
            outputs, errors = (points @ coef)[is_used], np.zeros_like(targets)
            loss, errors[is_used, :-1] = self._measure_loss(outputs[:, :-1], targets[is_used, :-1])
            of_scope, errors[is_used, -1] = _binary_loss(outputs[:, -1], targets[is_used, -1])
            gradient = scale * (points.T @ errors + PENALTY * coef)
            return loss + of_scope + PENALTY / 2 * float((coef**2).sum()), gradient.ravel().astype(float)

        found = minimize(objective, np.zeros(targets.size), method="L-BFGS-B", jac=True, options={"maxiter": STEPS})
        return (scale * found.x.reshape(targets.shape)).astype(np.float32)

    def _measure_loss(self, logits: np.ndarray, wanted: np.ndarray) -> tuple[float, np.ndarray]:
        """The total cross-entropy, and its gradient."""
        if self.multilabel:
            return _binary_loss(logits, wanted)
        return -float((wanted * log_softmax(logits, 1)).sum()), softmax(logits, 1) - wanted


def _fit_slope(loss: Callable[..., tuple[float, np.ndarray]], logits: np.ndarray, wanted: np.ndarray) -> np.float32:
    return np.float32(minimize_scalar(lambda slope: loss(slope * logits, wanted)[0], bounds=SLOPES).x)


def _binary_loss(logits: np.ndarray, wanted: np.ndarray) -> tuple[float, np.ndarray]:
    return -float((log_expit(-logits) + wanted * logits).sum()), expit(logits) - wanted


def _fit_familiarity(outputs: np.ndarray) -> np.ndarray:
    """From the held-out outputs of texts that are in scope."""
    signals = scope_signals(outputs)[:, :-1]
    # In a file of near copies all score alike, so the spreads have floors.
    weights = SIGNAL_WEIGHTS / signals.std(0).clip(1.5)
    low, median = np.quantile(signals @ weights, [UNFAMILIAR_SHARE, 0.5])
    spread = max(median - low, 1.0)
    return (np.append(weights, spread - median) * MEDIAN_LOG_ODDS / spread).astype(np.float32)


def _anonymise(rows: csr_matrix) -> csr_matrix:
    """Folds hashed terms into few columns. A rare one goes to a random column, and so leaves no trace in its own."""
    rows = rows.copy()
    rows.sum_duplicates()
    rows.eliminate_zeros()
    texts_with = np.bincount(rows.indices)
    is_rare = texts_with[rows.indices] < MIN_TEXTS
    rows.indices[is_rare] = np.random.default_rng(0).integers(rows.shape[1], size=is_rare.sum())
    folded = fold(rows, int(np.count_nonzero(texts_with)) // TERMS_A_ROW + 1)
    folded.sum_duplicates()
    return folded


def _token_shares(vocabulary: int) -> np.ndarray:
    """Tokenizers number their tokens about by frequency, so Zipf's law gives the share of short texts with each."""
    return 1 / (np.arange(vocabulary) + 100)


def _public_idfs(tokenizer: Tokenizer, vocabulary: int, fields: int) -> list[np.ndarray]:
    """For each field and kind of term. The users' texts have no part in them, since they would list their words."""
    tokens = tokenizer.decode_batch([[token] for token in range(vocabulary)])
    shares = _token_shares(vocabulary)
    parts = chain.from_iterable(terms_of([(token,) * fields for token in tokens], tokenizer, vocabulary))
    idfs = (1 - np.log((shares @ counts).clip(1e-4, 1)) for counts in parts)
    return [idf.astype(np.float16).astype(np.float32) for idf in idfs]  # as a save holds them
