"""Kernel logistic regression, which fits a student's tables to a teacher's probabilities."""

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

# Where a comment does not say how a value was chosen, it is a rough choice.

# In the kernel, hashed characters, hashed tokens and token vectors have these weights. They were chosen by agreement on
# tuning tasks.
KERNEL_WEIGHTS = (1.0, 0.25, 2.0)
# The standardised rarities and overlaps have these weights in the kernel.
RARITY_WEIGHT = 0.1
OVERLAP_WEIGHT = 0.5
# This is added to their standard deviations, so that a feature that hardly varies is not blown up.
DENSE_SPREAD_FLOOR = 0.01
# This is added to the kernel's diagonal, so that it has a Cholesky factor in float32.
JITTER = 1e-2
# The logistic loss has this L2 penalty, and is minimised in so many steps of L-BFGS. Least squares would be quicker,
# but loses 8 points with 77 classes that overlap.
PENALTY = 0.1
STEPS = 60
# This stands for the usual p(1 - p) of a row, in the estimate of the curvature that preconditions those steps.
USUAL_VARIANCE = 0.05
# The rows are split into this many folds. Outputs are calibrated on as many of them as give so many held-out rows.
FOLDS = 5
HELD_OUT_ROWS = 250
# Calibration multiplies the logits by a slope within these bounds.
SLOPES = (0.3, 3.0)

# A student must not list the users' words. So each row of a table is shared by this many of their terms.
TERMS_A_ROW = 4
# For the same reason, a term must be in this many texts to be learned in its own row.
MIN_TEXTS = 3
# And token vectors are cut to one dimension for this many of the users' tokens, which is too few to solve for them.
TOKENS_A_DIMENSION = 2
# Tokens are taken to follow Zipf's law from this rank on, so that the commonest is in one short text of a hundred.
ZIPF_OFFSET = 100
# For its idf, no term counts as being in a smaller share of the texts than this.
MIN_TERM_SHARE = 1e-4

# Up to this many texts of random tokens, each of up to so many tokens, stand for the topics that the file lacks.
RANDOM_TEXTS = 150
RANDOM_TOKENS = 16
# The two standardised `scope_signals` have these weights.
SIGNAL_WEIGHTS = (0.3, 0.7)
# Their sum gives a scope of 0.5 at this quantile of the texts that are in scope, and these log-odds at the median.
UNFAMILIAR_SHARE = 0.03
MEDIAN_LOG_ODDS = 5.0
# In a file of near copies all texts score alike, so the spreads of each signal and of their sum have these floors.
MIN_SIGNAL_SPREAD = 1.5
MIN_SUM_SPREAD = 1.0


class Regression:
    """A regression fits a `LinearModel` to the probabilities of some texts.

    `embeddings` [vocabulary, width] are the LM's input embeddings. Through them, a token that no text had gets its
    scores.
    """

    def __init__(self, tokenizer: Tokenizer, embeddings: np.ndarray, multilabel: bool) -> None:
        self.tokenizer = tokenizer
        self.multilabel = multilabel
        vectors = embeddings - embeddings.mean(0)
        vectors /= vectors.std(0) + 1e-6
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6
        _, axes = np.linalg.eigh(vectors.T @ vectors)
        self.vectors = vectors @ axes[:, ::-1]  # the principal axes come first, so that cutting loses the least
        self._idfs = cache(partial(_public_idfs, tokenizer, len(self.vectors)))

    def fit(self, texts: Sequence[Fields], probabilities: np.ndarray, scope: np.ndarray) -> LinearModel:
        """Return a model that is fitted to the texts' `probabilities` [texts, classes] and their `scope` [texts]."""
        random_texts = self._random_texts(min(RANDOM_TEXTS, len(texts) // 2), fields=len(texts[0]))
        texts = [*texts, *random_texts]
        scope = np.pad(scope, (0, len(random_texts)))  # random texts are out of scope
        fields = terms_of(texts, self.tokenizer, len(self.vectors))

        # Each part, which is one kind of term in one field, adds its products to the kernel.
        kernel = np.zeros((len(texts), len(texts)), np.float32)
        arrays = dict[str, np.ndarray]()
        parts = []
        rarities = []
        for part, counts in enumerate(chain.from_iterable(fields)):
            kind = part % len(Terms._fields)
            idf = self._idfs(len(fields))[part]
            rows = unit_rows(counts, idf)
            if Terms._fields[kind] == "tokens":
                vectors = self._cut_vectors(counts)
                points = rows @ vectors
                products = points @ points.T
            else:
                vectors = None
                points = _anonymise(rows)
                products = (points @ points.T).toarray()
            kernel += KERNEL_WEIGHTS[kind] * products
            arrays[f"{part}.idf"] = idf.astype(np.float16)
            parts.append((KERNEL_WEIGHTS[kind] * points, vectors))
            rarities.append(rarity(counts, idf))
        dense, mean, scale = _standardise_dense(dense_features(fields, rarities), len(rarities))
        kernel += dense @ dense.T

        dual_coef, arrays["familiarity"] = self._solve(kernel, probabilities, scope)

        # The dual coefficients become a table for each part, so that the model keeps no training text.
        for part, (points, vectors) in enumerate(parts):
            coef = points.T @ dual_coef
            if vectors is not None:
                coef = vectors @ coef
            arrays[f"{part}.coef"] = coef.astype(np.float16)
        dense_coef = scale[:, None] * (dense.T @ dual_coef)
        dense_coef[-1] -= mean @ dense_coef  # the constant takes over the centring
        arrays["dense"] = dense_coef.astype(np.float32)
        return LinearModel(arrays, self.tokenizer, len(self.vectors))

    def _random_texts(self, count: int, fields: int) -> list[Fields]:
        """Return texts of random tokens, whose lengths take turns from 1 to `RANDOM_TOKENS`."""
        chance = np.random.default_rng(0)
        shares = _token_shares(len(self.vectors))
        tokens = chance.choice(len(shares), (count * fields, RANDOM_TOKENS), p=shares / shares.sum())
        shortened = [row[: 1 + at % RANDOM_TOKENS] for at, row in enumerate(tokens.tolist())]
        values = self.tokenizer.decode_batch(shortened)
        return [tuple(values[at::count]) for at in range(count)]

    def _cut_vectors(self, counts: csr_matrix) -> np.ndarray:
        """Return unit token vectors [vocabulary, dimensions], with fewer dimensions than `counts` has tokens."""
        distinct_tokens = len(np.unique(counts.indices))
        vectors = self.vectors[:, : distinct_tokens // TOKENS_A_DIMENSION + 1]
        return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6)

    def _solve(self, kernel: np.ndarray, probabilities: np.ndarray, scope: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return calibrated dual coefficients [texts, classes + 1], and the coefficients of `scope_signals`.

        The `kernel` is overwritten. Its rows past the `probabilities` are random texts.
        """
        kernel[np.diag_indices(len(kernel))] += JITTER
        points = cholesky(kernel.T, lower=True, overwrite_a=True)  # their products are the kernel
        neutral = 0 if self.multilabel else 1 / probabilities.shape[1]
        padded = np.pad(probabilities, [(0, len(scope) - len(probabilities)), (0, 0)], constant_values=neutral)
        targets = np.column_stack([padded, scope]).astype(np.float32)

        # The classes share one slope, which is fitted on real texts. The scope has its own.
        held_out = self._cross_validate(points, targets)
        judged = np.flatnonzero(~np.isnan(held_out[:, 0]))
        real = judged[judged < len(probabilities)]
        class_slope = _fit_slope(self._measure_loss, held_out[real, :-1], probabilities[real])
        slopes = np.full(targets.shape[1], class_slope)
        slopes[-1] = _fit_slope(_binary_loss, held_out[judged, -1], scope[judged])

        coef = slopes * self._fit_logistic(points, targets, is_used=np.ones(len(points), bool))
        dual_coef = solve_triangular(points, coef, trans="T", lower=True)
        least_scope = min(np.median(scope[real]), 0.5)  # so that at least half of the texts count as in scope
        in_scope = real[scope[real] >= least_scope]
        return dual_coef, _fit_familiarity(slopes * held_out[in_scope])

    def _cross_validate(self, points: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return held-out outputs [texts, classes + 1] for about `HELD_OUT_ROWS` texts, and NaN for the others."""
        folds = np.arange(len(points)) % FOLDS
        folds_needed = math.ceil(FOLDS * HELD_OUT_ROWS / len(points))
        outputs = np.full(targets.shape, np.nan)
        for fold_number in range(min(FOLDS, folds_needed)):
            is_held_out = folds == fold_number
            outputs[is_held_out] = points[is_held_out] @ self._fit_logistic(points, targets, ~is_held_out)
        return outputs

    def _fit_logistic(self, points: np.ndarray, targets: np.ndarray, is_used: np.ndarray) -> np.ndarray:
        """Return coefficients [width, classes + 1] that are fitted to the used rows. The last column is the scope's."""
        # L-BFGS needs fewer steps if each coefficient is scaled by about the root of its curvature.
        curvature = USUAL_VARIANCE * np.einsum("ij,ij->j", points, points) + PENALTY
        scale = curvature[:, None] ** -0.5

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            coef = (scale * flat.reshape(len(scale), -1)).astype(np.float32)
            outputs = (points @ coef)[is_used]
            errors = np.zeros_like(targets)
            class_loss, errors[is_used, :-1] = self._measure_loss(outputs[:, :-1], targets[is_used, :-1])
            scope_loss, errors[is_used, -1] = _binary_loss(outputs[:, -1], targets[is_used, -1])
            penalty = PENALTY / 2 * float((coef**2).sum())
            gradient = scale * (points.T @ errors + PENALTY * coef)
            return class_loss + scope_loss + penalty, gradient.ravel().astype(float)

        found = minimize(objective, np.zeros(targets.size), method="L-BFGS-B", jac=True, options={"maxiter": STEPS})
        return (scale * found.x.reshape(targets.shape)).astype(np.float32)

    def _measure_loss(self, logits: np.ndarray, wanted: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the total cross-entropy of the classes' logits, and its gradient."""
        if self.multilabel:
            return _binary_loss(logits, wanted)
        return -float((wanted * log_softmax(logits, 1)).sum()), softmax(logits, 1) - wanted


def _standardise_dense(dense: np.ndarray, rarity_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `dense_features` centred and weighted, with the means and scales. The constant stays as it is."""
    varying = dense[:, :-1]
    is_rarity = np.arange(varying.shape[1]) < rarity_count
    weights = np.where(is_rarity, RARITY_WEIGHT, OVERLAP_WEIGHT)
    mean = np.append(varying.mean(0), 0)
    scale = np.append(weights / (varying.std(0) + DENSE_SPREAD_FLOOR), 1)
    return (dense - mean) * scale, mean, scale


def _fit_slope(loss: Callable[..., tuple[float, np.ndarray]], logits: np.ndarray, wanted: np.ndarray) -> np.float32:
    """Return the factor on held-out logits that gives the lowest loss, as in temperature scaling."""
    return np.float32(minimize_scalar(lambda slope: loss(slope * logits, wanted)[0], bounds=SLOPES).x)


def _binary_loss(logits: np.ndarray, wanted: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the total binary cross-entropy, and its gradient."""
    return -float((log_expit(-logits) + wanted * logits).sum()), expit(logits) - wanted


def _fit_familiarity(outputs: np.ndarray) -> np.ndarray:
    """Return the coefficients of `scope_signals`, from the held-out outputs of texts that are in scope."""
    signals = scope_signals(outputs)[:, :-1]
    weights = SIGNAL_WEIGHTS / signals.std(0).clip(MIN_SIGNAL_SPREAD)
    low, median = np.quantile(signals @ weights, [UNFAMILIAR_SHARE, 0.5])
    spread = max(median - low, MIN_SUM_SPREAD)
    return (np.append(weights, spread - median) * MEDIAN_LOG_ODDS / spread).astype(np.float32)


def _anonymise(rows: csr_matrix) -> csr_matrix:
    """Fold hashed terms into few columns. A rare term goes to a random column, and so leaves no trace in its own."""
    rows = rows.copy()
    rows.sum_duplicates()
    rows.eliminate_zeros()
    texts_with = np.bincount(rows.indices)
    is_rare = texts_with[rows.indices] < MIN_TEXTS
    rows.indices[is_rare] = np.random.default_rng(0).integers(rows.shape[1], size=is_rare.sum())
    distinct_terms = int(np.count_nonzero(texts_with))
    folded = fold(rows, distinct_terms // TERMS_A_ROW + 1)
    folded.sum_duplicates()
    return folded


def _token_shares(vocabulary: int) -> np.ndarray:
    """Estimate the share of short texts that have each token.

    Tokenizers number tokens about by frequency, so Zipf's law gives it.
    """
    return 1 / (np.arange(vocabulary) + ZIPF_OFFSET)


def _public_idfs(tokenizer: Tokenizer, vocabulary: int, fields: int) -> list[np.ndarray]:
    """Return the idfs of each field and kind of term, which are estimated from the tokenizer's vocabulary alone.

    Idfs from the users' texts would list their words.
    """
    tokens = tokenizer.decode_batch([[token] for token in range(vocabulary)])
    shares = _token_shares(vocabulary)
    parts = chain.from_iterable(terms_of([(token,) * fields for token in tokens], tokenizer, vocabulary))
    idfs = (1 - np.log((shares @ counts).clip(MIN_TERM_SHARE, 1)) for counts in parts)
    return [idf.astype(np.float16).astype(np.float32) for idf in idfs]  # as a save holds them
