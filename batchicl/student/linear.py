"""The student's model: a table of scores for each kind of term, which a text's terms are summed over."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
from scipy.sparse import csr_matrix
from tokenizers import Tokenizer

from batchicl.student.features import Terms, overlaps, terms_of, unit_rows
from batchicl.task.template import Fields


class LinearModel:
    """For each field and kind of term, `arrays` has every term's `idf`, and `coef`, whose rows the terms share.

    `dense` has the coefficients of `dense_features`.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], tokenizer: Tokenizer, vocabulary: int) -> None:
        self.arrays, self.tokenizer, self.vocabulary = arrays, tokenizer, vocabulary
        self._tables = [
            (arrays[f"{part}.idf"].astype(np.float32), arrays[f"{part}.coef"].astype(np.float32))
            for part in range(sum(name.endswith(".idf") for name in arrays))
        ]

    def __call__(self, texts: Sequence[Fields]) -> np.ndarray:
        """[texts, outputs]"""
        fields, scores, rarities = terms_of(texts, self.tokenizer, self.vocabulary), [], []
        for counts, (idf, coef) in zip(chain.from_iterable(fields), self._tables, strict=True):
            scores.append(fold(unit_rows(counts, idf), len(coef)) @ coef)
            rarities.append(rarity(counts, idf))
        return sum(scores) + dense_features(fields, rarities) @ self.arrays["dense"]


def fold(matrix: csr_matrix, columns: int) -> csr_matrix:
    """Terms whose numbers leave the same remainder share a column."""
    return csr_matrix((matrix.data, matrix.indices % columns, matrix.indptr), (matrix.shape[0], columns))


def rarity(counts: csr_matrix, idf: np.ndarray) -> np.ndarray:
    """[texts] How rare its terms are, from 0 to 1."""
    return (counts @ idf + idf.max()) / (counts @ np.ones_like(idf) + 1) / idf.max()


def dense_features(fields: Sequence[Terms], rarities: Sequence[np.ndarray]) -> np.ndarray:
    """[texts, features] The last is a constant."""
    return np.column_stack([*rarities, *overlaps(fields), np.ones(len(rarities[0]))]).astype(np.float32)
