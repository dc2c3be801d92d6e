"""The student's model: a table of scores for each kind of term, which a text's terms are summed over."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
from scipy.sparse import csr_matrix
from tokenizers import Tokenizer

from batchicl.student.features import BITS, Terms, overlaps, terms_of, unit_rows
from batchicl.task.template import Fields


class LinearModel:
    """For each field and kind of term, `arrays` has the `terms` that it knows, with their `idf` and their `coef`.

    Those two have one more row, for all other terms. `dense` has the coefficients of `dense_features`.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], tokenizer: Tokenizer, vocabulary: int) -> None:
        self.arrays, self.tokenizer, self.vocabulary = arrays, tokenizer, vocabulary
        self._tables = []
        for part in range(sum(name.endswith(".terms") for name in arrays)):
            terms, idf, coef = (arrays[f"{part}.{name}"] for name in ("terms", "idf", "coef"))
            rows = np.full(max(2**BITS, vocabulary), len(terms), np.int32)
            rows[terms] = np.arange(len(terms))
            self._tables.append((rows, idf.astype(np.float32), coef.astype(np.float32)))

    def __call__(self, texts: Sequence[Fields]) -> np.ndarray:
        """[texts, outputs]"""
        fields, scores, rarities = terms_of(texts, self.tokenizer, self.vocabulary), [], []
        for counts, (rows, idf, coef) in zip(chain.from_iterable(fields), self._tables, strict=True):
            known = csr_matrix((counts.data, rows[counts.indices], counts.indptr), (len(texts), len(idf)))
            scores.append(unit_rows(known, idf) @ coef)
            rarities.append(rarity(known, idf))
        return sum(scores) + dense_features(fields, rarities) @ self.arrays["dense"]


def rarity(counts: csr_matrix, idf: np.ndarray) -> np.ndarray:
    """[texts] How rare its terms are, from 0 to 1. Nothing else tells that a text is unlike all that were taught."""
    return (counts @ idf + idf.max()) / (counts @ np.ones_like(idf) + 1) / idf.max()


def dense_features(fields: Sequence[Terms], rarities: Sequence[np.ndarray]) -> np.ndarray:
    """[texts, features] The last is a constant."""
    return np.column_stack([*rarities, *overlaps(fields), np.ones(len(rarities[0]))]).astype(np.float32)
