"""Fits a student's tables to a teacher's probabilities, by kernel ridge regression."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.sparse import csr_matrix
from scipy.special import log_expit, log_softmax, logit, softmax
from tokenizers import Tokenizer

from batchicl.probes import ridge
from batchicl.student.features import Terms, terms_of, unit_rows
from batchicl.student.linear import LinearModel, dense_features, rarity
from batchicl.task.template import Fields

# Chosen by agreement on tuning tasks. In the kernel, hashed characters, hashed tokens and token vectors have these
# weights. The targets are probabilities at this temperature.
KERNEL_WEIGHTS, PENALTY, TEMPERATURE = (1.0, 0.5, 1.0), 0.5, 2.0
RARITY_WEIGHT, OVERLAP_WEIGHT, FLOOR = 0.1, 0.5, 1e-4


class Regression:
    """`embeddings` [vocabulary, width] are the LM's input embeddings. They give a token that no text had its scores."""

    def __init__(self, tokenizer: Tokenizer, embeddings: np.ndarray, multilabel: bool) -> None:
        self.tokenizer, self.multilabel = tokenizer, multilabel
        self.vectors = embeddings - embeddings.mean(0)
        self.vectors /= self.vectors.std(0) + 1e-6
        self.vectors /= np.linalg.norm(self.vectors, axis=1, keepdims=True) + 1e-6

    def fit(self, texts: Sequence[Fields], probabilities: np.ndarray, scope: np.ndarray) -> LinearModel:
        """The model gives the logits of `probabilities` [texts, classes], and then that of `scope` [texts]."""
        fields = terms_of(texts, self.tokenizer, len(self.vectors))
        kernel, arrays, parts, rarities = np.zeros((len(texts),) * 2, np.float32), dict[str, np.ndarray](), [], []
        for part, counts in enumerate(chain.from_iterable(fields)):
            kind = part % len(Terms._fields)
            has_vectors = Terms._fields[kind] == "tokens"
            terms, idf, known = _known_terms(counts, has_vectors)
            rows = unit_rows(known, idf)[:, :-1]
            rows.sum_duplicates()
            points = rows @ self.vectors if has_vectors else rows
            products = points @ points.T
            kernel += KERNEL_WEIGHTS[kind] * (products if has_vectors else products.toarray())
            arrays |= {f"{part}.terms": terms, f"{part}.idf": idf}
            parts.append((KERNEL_WEIGHTS[kind] * points, has_vectors))
            rarities.append(rarity(known, idf))
        dense = dense_features(fields, rarities)
        mean = np.append(dense[:, :-1].mean(0), 0)
        weights = np.where(np.arange(len(mean) - 1) < len(rarities), RARITY_WEIGHT, OVERLAP_WEIGHT)
        scale = np.append(weights / (dense[:, :-1].std(0) + 0.01), 1)
        dense = (dense - mean) * scale
        dual_coef, intercepts = self._solve(kernel + dense @ dense.T, probabilities, scope)
        for part, (points, has_vectors) in enumerate(parts):
            coef = self.vectors @ (points.T @ dual_coef) if has_vectors else points.T @ dual_coef
            arrays[f"{part}.coef"] = np.pad(coef, [(0, 1), (0, 0)]).astype(np.float16)
        coef = scale[:, None] * (dense.T @ dual_coef)
        coef[-1] += intercepts - mean @ coef
        return LinearModel(arrays | {"dense": coef.astype(np.float32)}, self.tokenizer, len(self.vectors))

    def _solve(self, kernel: np.ndarray, probabilities: np.ndarray, scope: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Dual coefficients and intercepts, scaled so that leave-one-out scores are calibrated to the teacher's."""
        kept = probabilities.clip(FLOOR, 1 - FLOOR)
        softened = kept if self.multilabel else softmax(np.log(kept) / TEMPERATURE, 1)
        targets = np.column_stack([softened, logit(scope.clip(0.01, 0.99))])
        problem = kernel, targets - targets.mean(0), np.full(len(kernel), PENALTY)
        dual_coef, left_out = (part.numpy() for part in ridge.fit_dual(*map(torch.from_numpy, problem)))
        left_out = left_out + targets.mean(0)
        of_labels = _platt(left_out[:, :-1], probabilities, binary=self.multilabel)
        slopes, biases = np.array([of_labels] * probabilities.shape[1] + [_platt(left_out[:, -1], scope, True)]).T
        return (dual_coef * slopes).astype(np.float32), slopes * targets.mean(0) + biases


def _known_terms(counts: csr_matrix, all_terms: bool) -> tuple[np.ndarray, np.ndarray, csr_matrix]:
    """The terms, their idf, and the counts with a column for each. The last of those two is for any other term."""
    present = counts.copy()
    present.sum_duplicates()
    texts_with = np.bincount(present.indices[present.data > 0], minlength=counts.shape[1])
    terms = np.flatnonzero(texts_with + all_terms).astype(np.int32)
    # A new term counts as one that a single text has, so that a left-out text looks like a new one.
    idf = 1 + np.log((1 + counts.shape[0]) / (1 + np.append(texts_with[terms], 0).clip(1)))
    columns = np.full(counts.shape[1], len(terms), np.int32)
    columns[terms] = np.arange(len(terms))
    known = csr_matrix((counts.data, columns[counts.indices], counts.indptr), (counts.shape[0], len(idf)))
    return terms, idf.astype(np.float32), known


def _platt(scores: np.ndarray, probabilities: np.ndarray, binary: bool) -> np.ndarray:
    """The slope and the bias of least cross-entropy."""

    def loss(line: np.ndarray) -> float:
        logits, wanted = line[0] * scores + line[1], probabilities.clip(FLOOR / 100, 1 - FLOOR / 100)
        if binary:
            return -(wanted * log_expit(logits) + (1 - wanted) * log_expit(-logits)).sum() / len(scores)
        return -(wanted * log_softmax(logits, 1)).sum() / len(scores)

    return minimize(loss, [1.0, 0.0], bounds=[(0.1, 100), (-50, 50)]).x
