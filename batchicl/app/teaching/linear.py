"""The linear student: texts as sparse rows of terms, and a table of scores for each kind of term."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import expit
from tokenizers import Tokenizer

from batchicl.prediction.predictions import Scores
from batchicl.task.template import Fields

BITS = 18
CHARACTER_RUNS = (3, 4, 5)
TOKEN_RUNS = (1, 2)
# Of a longer field, the rest adds little but time. Long texts are read by passage before they get here.
MAX_CHARACTERS = 20_000
POINT_WIDTH = 512
_MIX = np.uint64(0x9E3779B97F4A7C15)


class Terms(NamedTuple):
    """Of one field. Each matrix has an entry for every occurrence, so a term may be in a row twice."""

    characters: csr_matrix  # [texts, 2**BITS]
    token_runs: csr_matrix  # [texts, 2**BITS]
    tokens: csr_matrix  # [texts, vocabulary]


def terms_of(texts: Sequence[Fields], tokenizer: Tokenizer, vocabulary: int) -> list[Terms]:
    """For each field."""
    fields = []
    for number, values in enumerate(zip(*texts, strict=True)):
        spaced = [f" {' '.join(value[:MAX_CHARACTERS].casefold().split())} " for value in values]
        points = np.frombuffer("".join(spaced).encode("utf-32-le"), np.uint32)
        encoded = [
            each.ids for each in tokenizer.encode_batch_fast([text[:-1] for text in spaced], add_special_tokens=False)
        ]
        tokens = np.fromiter(chain.from_iterable(encoded), np.uint32)
        sizes = np.fromiter(map(len, encoded), int)
        bag = np.ones(len(tokens), np.float32), tokens.astype(np.int32), np.append(0, sizes.cumsum())
        fields.append(
            Terms(
                _hash_ngrams(points, np.fromiter(map(len, spaced), int), CHARACTER_RUNS, 2 * number),
                _hash_ngrams(tokens, sizes, TOKEN_RUNS, 2 * number + 1),
                csr_matrix(bag, (len(texts), vocabulary)),
            )
        )
    return fields


def unit_rows(matrix: csr_matrix, weights: np.ndarray) -> csr_matrix:
    """After each occurrence is multiplied by its term's weight."""
    values = matrix.data * weights[matrix.indices]
    sizes = np.diff(matrix.indptr)
    squares = np.add.reduceat(np.append(values**2, np.float32(0)), matrix.indptr[:-1])
    return csr_matrix((values / np.sqrt(squares + 1e-9).repeat(sizes), matrix.indices, matrix.indptr), matrix.shape)


def overlaps(fields: Sequence[Terms]) -> list[np.ndarray]:
    """Each [texts] The share of the first field's terms that another has, and the reverse."""
    shares = []
    for other in fields[1:]:
        for pair in zip(fields[0], other, strict=True):
            first, second = (part.copy().sign() for part in pair)
            shared = first.multiply(second).sum(1).A1
            shares += [shared / part.sum(1).A1.clip(1) for part in (first, second)]
    return shares


def _hash_ngrams(items: np.ndarray, sizes: np.ndarray, runs: Sequence[int], salt: int) -> csr_matrix:
    """`items` has all the texts' characters or tokens, one after another."""
    ends = sizes.cumsum()
    padded = np.append(items, np.zeros(max(runs), items.dtype)).astype(np.uint64)
    left = ends.repeat(sizes) - np.arange(len(items))
    hashes = np.full(len(items), salt + 1, np.uint64)
    columns = np.empty((len(items), len(runs)), np.int32)
    values = np.empty((len(items), len(runs)), np.float32)
    for size in range(1, max(runs) + 1):
        hashes = (hashes * _MIX + padded[size - 1 : size - 1 + len(items)] + np.uint64(1)) * _MIX
        if size in runs:
            columns[:, runs.index(size)] = hashes >> np.uint64(64 - BITS)
            values[:, runs.index(size)] = left >= size
    return csr_matrix((values.ravel(), columns.ravel(), np.append(0, ends) * len(runs)), (len(sizes), 2**BITS))


class LinearModel:
    """For each field and kind of term, `arrays` has every term's `idf`, and `coef`, whose rows the terms share.

    `dense` has the coefficients of `dense_features`, and `familiarity` those of `scope_signals`.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], tokenizer: Tokenizer, vocabulary: int) -> None:
        self.arrays = arrays
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self._tables = [
            (arrays[f"{part}.idf"].astype(np.float32), arrays[f"{part}.coef"].astype(np.float32))
            for part in range(sum(name.endswith(".idf") for name in arrays))
        ]

    def __call__(self, texts: Sequence[Fields], details: bool = False) -> Scores:
        """With `details`, a text's point is its tokens' weights."""
        fields = terms_of(texts, self.tokenizer, self.vocabulary)
        scores = []
        rarities = []
        for counts, (idf, coef) in zip(chain.from_iterable(fields), self._tables, strict=True):
            scores.append(fold(rows := unit_rows(counts, idf), len(coef)) @ coef)
            rarities.append(rarity(counts, idf))
        outputs = sum(scores) + dense_features(fields, rarities) @ self.arrays["dense"]
        scope = np.minimum(outputs[:, -1], scope_signals(outputs) @ self.arrays["familiarity"])
        return Scores(outputs[:, :-1], expit(scope), points=fold(rows, POINT_WIDTH).toarray() if details else None)


def scope_signals(outputs: np.ndarray) -> np.ndarray:
    """[texts, 3] The learned log-odds of the scope, how far the best class is above the mean, and a constant."""
    logits = outputs[:, :-1]
    return np.column_stack([outputs[:, -1], logits.max(1) - logits.mean(1), np.ones(len(logits))])


def fold(matrix: csr_matrix, columns: int) -> csr_matrix:
    """Terms whose numbers leave the same remainder share a column."""
    return csr_matrix((matrix.data, matrix.indices % columns, matrix.indptr), (matrix.shape[0], columns))


def rarity(counts: csr_matrix, idf: np.ndarray) -> np.ndarray:
    """[texts] How rare its terms are, from 0 to 1."""
    return (counts @ idf + idf.max()) / (counts @ np.ones_like(idf) + 1) / idf.max()


def dense_features(fields: Sequence[Terms], rarities: Sequence[np.ndarray]) -> np.ndarray:
    """[texts, features] The last is a constant."""
    return np.column_stack([*rarities, *overlaps(fields), np.ones(len(rarities[0]))]).astype(np.float32)
