"""Logistic regression, which fits a student's tables in time and memory that are linear in the rows."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax, logit
from tokenizers import Tokenizer

from batchicl.app.teaching.features import Features, lengths_of
from batchicl.app.teaching.linear import LinearModel, scope_signals, terms_of
from batchicl.app.teaching.word_tokenizer import WordTokenizer
from batchicl.task.template import Fields
from batchicl.utils.chunks import chunks
from batchicl.utils.progress import progress_bar

# Where a comment does not say how a value was chosen, it is a rough choice.

# The logistic loss has this L2 penalty, and is minimised in at most so many steps of L-BFGS. Least squares would be
# quicker, but loses 8 points with 77 classes that overlap.
PENALTY = 0.1
STEPS = 60
# It stops earlier once a step lowers the loss by less than this share.
TOLERANCE = 1e-4
# L-BFGS remembers this many steps. Each takes the memory of two copies of the tables.
REMEMBERED_STEPS = 5
# This stands for the usual p(1 - p) of a row, in the estimate of the curvature that preconditions those steps.
USUAL_VARIANCE = 0.05
# The rows are split into at least this many folds. Outputs are calibrated on as many as give so many held-out rows.
FOLDS = 5
HELD_OUT_ROWS = 1_000
# A fit that lacks no more than this share of the rows is not worth making again with them.
NEGLIGIBLE_SHARE = 0.025
# Calibration multiplies the logits by a slope within these bounds, and shifts each class's logit.
SLOPES = (0.02, 3.0)
# This L2 penalty holds the slope near 1 and the shifts near 0, so that a few held-out rows cannot move them far.
CALIBRATION_PENALTY = 2.0

# Tokens are taken to follow Zipf's law from this rank on, so that the commonest is in one short text of a hundred.
ZIPF_OFFSET = 100
# For its idf, no term counts as being in a smaller share of the texts than this.
MIN_TERM_SHARE = 1e-4

# Texts of random tokens, each of up to this many, stand for the topics that the file lacks.
RANDOM_TOKENS = 16
# There is one for this many rows, but no fewer and no more than these numbers. Few rows get half their own number.
ROWS_A_RANDOM_TEXT = 10
MIN_RANDOM_TEXTS = 150
MAX_RANDOM_TEXTS = 20_000
# The two standardised `scope_signals` have these weights.
SIGNAL_WEIGHTS = (0.3, 0.7)
# Their sum gives a scope of 0.5 at this quantile of the texts that are in scope, and these log-odds at the median.
UNFAMILIAR_SHARE = 0.03
MEDIAN_LOG_ODDS = 5.0
# In a file of near copies all texts score alike, so the spreads of each signal and of their sum have these floors.
MIN_SIGNAL_SPREAD = 1.5
MIN_SUM_SPREAD = 1.0


Loss = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""A function from logits and targets [rows, outputs] to each row's loss [rows], and its gradient [rows, outputs]."""


class TrainingRows(NamedTuple):
    """The rows that a student learns from, whoever answered them."""

    texts: Sequence[Fields]
    probabilities: np.ndarray
    """The probabilities [texts, classes] are the targets. A label is a probability of 1."""
    scope: np.ndarray
    """The scope [texts] is the probability that any class fits."""
    weights: np.ndarray
    """A weight [texts] says how much a row counts."""
    copies: np.ndarray
    """Each row stands for this many [texts] of the user's rows."""

    @classmethod
    def of(
        cls, texts: Sequence[Fields], probabilities: np.ndarray, scope: Any = 1, weights: Any = 1, copies: Any = 1
    ) -> "TrainingRows":
        """Return such rows. Each of the last three arguments is a number for each row, or one for all."""
        columns = [np.full(len(texts), values, np.float32) for values in (scope, weights, copies)]
        return cls(texts, probabilities.astype(np.float32, copy=False), *columns)

    def take(self, rows: slice) -> "TrainingRows":
        """Return a slice of the rows."""
        return TrainingRows._make(column[rows] for column in self)

    def followed_by(self, others: "TrainingRows") -> "TrainingRows":
        """Return these rows and then the others."""
        arrays = map(np.concatenate, zip(self[1:], others[1:], strict=True))
        return TrainingRows([*self.texts, *others.texts], *arrays)


class Regression:
    """A regression fits a `LinearModel` to the probabilities of some texts.

    `embeddings` [vocabulary, width] are the LM's input embeddings. Through them, a token that no text had gets its
    scores. The array is overwritten.
    """

    def __init__(self, tokenizer: Tokenizer, embeddings: np.ndarray, multilabel: bool) -> None:
        self.tokenizer = tokenizer
        self.multilabel = multilabel
        # The table takes hundreds of megabytes, so each step works in place.
        vectors = embeddings
        vectors -= vectors.mean(0)
        vectors /= lengths_of(vectors.T).T / math.sqrt(len(vectors))  # each coordinate's standard deviation
        vectors /= lengths_of(vectors)
        _, axes = np.linalg.eigh(vectors.T @ vectors)
        principal_first = np.ascontiguousarray(axes[:, ::-1])  # so that cutting the vectors loses the least
        for rows in chunks(len(vectors)):
            vectors[rows] = vectors[rows] @ principal_first
        self.vectors = vectors
        self._idfs = cache(partial(_public_idfs, tokenizer, len(self.vectors)))

    def fit(self, rows: TrainingRows, progress: bool = False) -> LinearModel:
        """Return a model that is fitted to the rows, with outputs that are calibrated on held-out ones."""
        real_count = len(rows.texts)
        # The fit starts from the classes' shares, which neither the penalty nor the slope then shrinks.
        shares = shares_of(rows, self.multilabel)
        intercepts = logit(shares) if self.multilabel else np.log(shares)
        rows = rows.followed_by(self._random_rows(rows, np.zeros_like(shares) if self.multilabel else shares))
        features = Features(rows.texts, rows.copies, self.tokenizer, self.vectors, self._idfs(len(rows.texts[0])))
        solve = partial(self._fit_logistic, features, rows, intercepts)

        fold_count = max(FOLDS, len(rows.texts) // HELD_OUT_ROWS)
        folds = np.arange(len(rows.texts)) % fold_count
        folds_needed = min(math.ceil(HELD_OUT_ROWS / (len(folds) // fold_count)), fold_count)
        needs_all_rows = 1 / fold_count > NEGLIGIBLE_SHARE
        with progress_bar(STEPS * (folds_needed + needs_all_rows), "Learning", "step", enabled=progress) as bar:
            outputs = []
            for fold in range(folds_needed):
                coef = solve(folds != fold, bar)
                outputs.append(_outputs(features, coef, folds == fold))
            if needs_all_rows:
                coef = solve(np.ones(len(folds), bool), bar)
        judged = np.concatenate([np.flatnonzero(folds == fold) for fold in range(folds_needed)])
        held_out = np.concatenate(outputs)

        # The classes share one slope, which is fitted on real texts. The scope has its own.
        is_real = judged < real_count
        real = judged[is_real]
        class_slope, shifts = _calibrate(self._loss, held_out[is_real, :-1], intercepts, rows.probabilities[real])
        scope_slope, _ = _calibrate(_binary_loss, held_out[:, -1:], None, rows.scope[judged, None])
        slopes = np.append(np.full(len(shares), class_slope), scope_slope).astype(np.float32)

        least_scope = min(np.median(rows.scope[real]), 0.5)  # so that at least half of the texts count as in scope
        in_scope = held_out[is_real][rows.scope[real] >= least_scope]
        arrays = features.tables(slopes * coef)
        arrays["intercepts"] = (intercepts + shifts).astype(np.float32)
        arrays["familiarity"] = _fit_familiarity(slopes * in_scope)
        return LinearModel(arrays, self.tokenizer, len(self.vectors))

    @property
    def _loss(self) -> Loss:
        return _binary_loss if self.multilabel else _softmax_loss

    def _random_rows(self, real: TrainingRows, probabilities: np.ndarray) -> TrainingRows:
        """Return rows of random tokens to go beside the `real` ones. They are out of scope, with these targets."""
        wanted = max(len(real.texts) // ROWS_A_RANDOM_TEXT, MIN_RANDOM_TEXTS)
        count = min(wanted, MAX_RANDOM_TEXTS, len(real.texts) // 2)
        texts = self._random_texts(count, fields=len(real.texts[0]))
        return TrainingRows.of(texts, np.tile(probabilities, (count, 1)), scope=0)

    def _random_texts(self, count: int, fields: int) -> list[Fields]:
        """Return texts of random tokens, whose lengths take turns from 1 to `RANDOM_TOKENS`."""
        chance = np.random.default_rng(0)
        shares = _token_shares(len(self.vectors))
        tokens = chance.choice(len(shares), (count * fields, RANDOM_TOKENS), p=shares / shares.sum())
        shortened = [row[: 1 + at % RANDOM_TOKENS] for at, row in enumerate(tokens.tolist())]
        values = self.tokenizer.decode_batch(shortened)
        return [tuple(values[at::count]) for at in range(count)]

    def _fit_logistic(
        self, features: Features, rows: TrainingRows, intercepts: np.ndarray, is_used: np.ndarray, bar: Any
    ) -> np.ndarray:
        """Return coefficients [width, classes + 1] that are fitted to the used rows. The last column is the scope's."""
        weights = rows.weights * is_used
        # L-BFGS needs fewer steps if each coefficient is scaled by about the root of its curvature.
        curvature = USUAL_VARIANCE * features.squares + PENALTY
        scale = (curvature[:, None] ** -0.5).astype(np.float32)

        def coefficients(flat: np.ndarray) -> np.ndarray:
            return scale * flat.reshape(len(scale), -1).astype(np.float32)

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            coef = coefficients(flat)
            table = features.per_column(coef)
            loss = PENALTY / 2 * np.square(coef).sum(dtype=float)
            gradient = np.zeros_like(table)
            for own, block in features.blocks():
                outputs = block @ table
                class_losses, class_errors = self._loss(outputs[:, :-1] + intercepts, rows.probabilities[own])
                scope_losses, scope_errors = _binary_loss(outputs[:, -1:], rows.scope[own, None])
                loss += (weights[own] * (class_losses + scope_losses)).sum(dtype=float)
                gradient += block.T @ (weights[own, None] * np.hstack([class_errors, scope_errors]))
            return loss, (scale * (features.per_coefficient(gradient) + PENALTY * coef)).ravel().astype(float)

        start = np.zeros(len(scale) * (len(intercepts) + 1))
        options = {"maxiter": STEPS, "ftol": TOLERANCE, "maxcor": REMEMBERED_STEPS}
        found = minimize(objective, start, method="L-BFGS-B", jac=True, options=options, callback=partial(_count, bar))
        bar.update(STEPS - found.nit)
        return coefficients(found.x)


def shares_of(rows: TrainingRows, multilabel: bool) -> np.ndarray:
    """Return each class's share [classes] of the rows. Half a row more for each outcome keeps them from 0 and 1."""
    counts = rows.probabilities.sum(0, dtype=float) + 0.5
    total = len(rows.texts) + 1 if multilabel else counts.sum()
    return (counts / total).astype(np.float32)


def _count(bar: Any, _: np.ndarray) -> None:
    bar.update(1)


def _outputs(features: Features, coef: np.ndarray, is_wanted: np.ndarray) -> np.ndarray:
    """Return the outputs [wanted rows, classes + 1], without the intercepts."""
    table = features.per_column(coef)
    return np.concatenate([block[is_wanted[own]] @ table for own, block in features.blocks()])


def _calibrate(
    loss: Loss, outputs: np.ndarray, intercepts: np.ndarray | None, wanted: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the slope on held-out outputs, and the shifts of any `intercepts`, that give the lowest loss."""
    shift_count = 0 if intercepts is None else len(intercepts)
    unchanged = np.append(1.0, np.zeros(shift_count))

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        logits = values[0] * outputs.astype(float)
        if intercepts is not None:
            logits += intercepts + values[1:]
        losses, errors = loss(logits, wanted)
        change = values - unchanged
        gradient = np.append((errors * outputs).sum(), errors.sum(0)[:shift_count])
        return losses.sum() + CALIBRATION_PENALTY / 2 * change @ change, gradient + CALIBRATION_PENALTY * change

    bounds = [SLOPES, *[(None, None)] * shift_count]
    found = minimize(objective, unchanged, method="L-BFGS-B", jac=True, bounds=bounds).x
    return found[0], found[1:]


def _softmax_loss(logits: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's cross-entropy, and its gradient."""
    log_probabilities = log_softmax(logits, 1)
    return -(wanted * log_probabilities).sum(1), np.exp(log_probabilities) - wanted


def _binary_loss(logits: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's binary cross-entropy, summed over its outputs, and its gradient."""
    return (np.logaddexp(0, logits) - wanted * logits).sum(1), expit(logits) - wanted


def _fit_familiarity(outputs: np.ndarray) -> np.ndarray:
    """Return the coefficients of `scope_signals`, from the held-out outputs of texts that are in scope."""
    signals = scope_signals(outputs)[:, :-1]
    weights = SIGNAL_WEIGHTS / signals.std(0).clip(MIN_SIGNAL_SPREAD)
    low, median = np.quantile(signals @ weights, [UNFAMILIAR_SHARE, 0.5])
    spread = max(median - low, MIN_SUM_SPREAD)
    return (np.append(weights, spread - median) * MEDIAN_LOG_ODDS / spread).astype(np.float32)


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
    texts = [(token,) * fields for token in tokens]
    parts = chain.from_iterable(terms_of(texts, WordTokenizer(tokenizer), vocabulary))
    idfs = (1 - np.log((shares @ counts).clip(MIN_TERM_SHARE, 1)) for counts in parts)
    return [idf.astype(np.float16).astype(np.float32) for idf in idfs]  # as a save holds them
