"""The features of the texts that a student learns from, in blocks whose memory is linear in the texts' length."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix, hstack
from tokenizers import Tokenizer

from batchicl.app.teaching.linear import MAX_CHARACTERS, Terms, dense_features, fold, rarity, terms_of, unit_rows
from batchicl.app.teaching.word_tokenizer import WordTokenizer
from batchicl.task.template import Fields

# Where a comment does not say how a value was chosen, it is a rough choice.

# In the product of two texts' features, hashed characters, hashed tokens and token vectors have these weights. They
# were chosen by agreement on tuning tasks.
PART_WEIGHTS = (1.0, 0.25, 2.0)
# The standardised rarities and overlaps have these weights.
RARITY_WEIGHT = 0.1
OVERLAP_WEIGHT = 0.5
# This is added to their standard deviations, so that a feature that hardly varies is not blown up.
DENSE_SPREAD_FLOOR = 0.01

# A student must not list the users' words. So each row of a table is shared by this many of their terms.
TERMS_A_ROW = 4
# For the same reason, a term must be in this many texts to be learned in its own row.
MIN_TEXTS = 3
# And token vectors are cut to one dimension for this many of the users' tokens, which is too few to solve for them.
TOKENS_A_DIMENSION = 2

# A block has texts of about this many characters in all. It bounds the memory for hashing, and for a block's outputs.
BLOCK_CHARACTERS = 1_000_000
# The spread of the texts' token vectors is estimated from this many texts. Only the solver's speed depends on it.
SPREAD_TEXTS = 2_000


class _Part(NamedTuple):
    """A part is one kind of term in one field, or the dense features."""

    squares: np.ndarray
    """Each of the part's coefficients has this sum of its feature's squares over the texts."""
    vectors: np.ndarray | None = None
    """A part of tokens has the vectors [vocabulary, coefficients] of all tokens, as a view of the whole table."""
    axes: np.ndarray | None = None
    """Its features are those vectors, at unit length, along these axes [coefficients, coefficients]."""
    used_vectors: np.ndarray | None = None
    """It has these features for the tokens that the texts use, which are its columns in a block."""

    def table(self, coef: np.ndarray) -> np.ndarray:
        """Return each term's scores [terms, outputs], given the part's coefficients."""
        if self.vectors is None or self.axes is None:
            return coef
        return self.vectors @ (self.axes @ coef) / lengths_of(self.vectors)

    @property
    def columns(self) -> int:
        return len(self.squares if self.used_vectors is None else self.used_vectors)


class Features:
    """The features of some texts, which a linear model's coefficients [width, outputs] are multiplied with.

    A text's mean token vector is never stored. A block has its tokens' weights, and `per_column` brings in the vectors.
    """

    def __init__(
        self,
        texts: Sequence[Fields],
        copies: np.ndarray,
        tokenizer: Tokenizer,
        vectors: np.ndarray,
        idfs: Sequence[np.ndarray],
    ) -> None:
        """Read the texts, each of which stands for so many `copies` [texts]. `idfs` has an array for each part."""
        self._idfs = idfs
        self._rows = _cut_into_blocks(texts)
        pieces: list[list[csr_matrix]] = [[] for _ in idfs]  # by part, and then by block
        dense = []
        word_tokenizer = WordTokenizer(tokenizer)
        for rows in self._rows:
            fields = terms_of(texts[rows], word_tokenizer, len(vectors))
            rarities = []
            for of_part, counts, idf in zip(pieces, chain.from_iterable(fields), idfs, strict=True):
                of_part.append(_compact(unit_rows(counts, idf)))
                rarities.append(rarity(counts, idf))
            dense.append(dense_features(fields, rarities))

        self._parts = []
        for part, of_part in enumerate(pieces):
            texts_with = self._count_texts(of_part, copies)
            if _kind_of(part) == "tokens":
                self._parts.append(_narrow_tokens(of_part, texts_with, vectors, len(texts)))
            else:
                self._parts.append(_anonymise(of_part, texts_with))
        standardised, self._dense_mean, self._dense_scale = _standardise(np.concatenate(dense), len(idfs))
        pieces.append([csr_matrix(standardised[rows]) for rows in self._rows])
        self._parts.append(_Part((standardised**2).sum(0)))

        # Each piece is given up once it is joined, so that the features are in memory only once.
        self._blocks = [hstack([of_part.pop(0) for of_part in pieces], "csr") for _ in self._rows]
        self._scales = [PART_WEIGHTS[part % len(PART_WEIGHTS)] ** 0.5 for part in range(len(idfs))] + [1.0]
        scaled_parts = zip(self._parts, self._scales, strict=True)
        self.squares = np.concatenate([part.squares * scale**2 for part, scale in scaled_parts])
        """Each feature has about this sum of squares [width] over the texts."""

    def blocks(self) -> Iterator[tuple[slice, csr_matrix]]:
        """Yield the rows of each block, with its matrix [rows, columns]."""
        return zip(self._rows, self._blocks, strict=True)

    def per_column(self, coef: np.ndarray) -> np.ndarray:
        """Turn coefficients [width, outputs] into the table [columns, outputs] that a block is multiplied with."""
        pairs = zip(self._parts, self._by_part(coef), strict=True)
        return np.concatenate([own if part.used_vectors is None else part.used_vectors @ own for part, own in pairs])

    def per_coefficient(self, gradient: np.ndarray) -> np.ndarray:
        """Turn the gradient of the table from `per_column` into that of the coefficients [width, outputs]."""
        by_part = np.split(gradient, np.cumsum([part.columns for part in self._parts[:-1]]))
        gradients = []
        for part, scale, own in zip(self._parts, self._scales, by_part, strict=True):
            gradients.append(scale * (own if part.used_vectors is None else part.used_vectors.T @ own))
        return np.concatenate(gradients)

    def tables(self, coef: np.ndarray) -> dict[str, np.ndarray]:
        """Return the arrays of the `LinearModel` that has these coefficients [width, outputs]."""
        *of_terms, of_dense = self._by_part(coef)
        arrays = {}
        for number, (part, own, idf) in enumerate(zip(self._parts[:-1], of_terms, self._idfs, strict=True)):
            arrays[f"{number}.idf"] = idf.astype(np.float16)
            arrays[f"{number}.coef"] = part.table(own).astype(np.float16)
        dense = self._dense_scale[:, None] * of_dense
        dense[-1] -= self._dense_mean @ dense  # the constant takes over the centring
        return arrays | {"dense": dense.astype(np.float32)}

    def _by_part(self, coef: np.ndarray) -> list[np.ndarray]:
        """Return each part's coefficients, with the part's weight applied."""
        by_part = np.split(coef, np.cumsum([len(part.squares) for part in self._parts[:-1]]))
        return [scale * own for scale, own in zip(self._scales, by_part, strict=True)]

    def _count_texts(self, pieces: list[csr_matrix], copies: np.ndarray) -> np.ndarray:
        """Return how many of the texts have each term [terms], counting their copies."""
        counts = np.zeros(pieces[0].shape[1])
        for rows, piece in zip(self._rows, pieces, strict=True):
            counts += np.bincount(piece.indices, copies[rows].repeat(np.diff(piece.indptr)), len(counts))
        return counts


def _kind_of(part: int) -> str:
    return Terms._fields[part % len(Terms._fields)]


def _cut_into_blocks(texts: Sequence[Fields]) -> list[slice]:
    """Return consecutive slices of the texts, each with about `BLOCK_CHARACTERS`."""
    lengths = np.fromiter((sum(min(len(value), MAX_CHARACTERS) + 1 for value in text) for text in texts), int)
    starts = np.flatnonzero(np.diff(lengths.cumsum() // BLOCK_CHARACTERS)) + 1
    return [slice(start, stop) for start, stop in pairwise([0, *starts.tolist(), len(texts)])]


def _compact(rows: csr_matrix) -> csr_matrix:
    """Return the matrix with one entry for each term that a text has."""
    rows = rows.copy()  # it shares its indices with the counts
    rows.eliminate_zeros()
    rows.sum_duplicates()
    return rows.copy()  # which frees the room of the entries that are gone


def _anonymise(pieces: list[csr_matrix], texts_with: np.ndarray) -> _Part:
    """Fold hashed terms into few columns, in place. A rare term goes to a random one, leaving no trace in its own."""
    chance = np.random.default_rng(0)
    is_rare_term = texts_with < MIN_TEXTS
    squares = np.zeros(np.count_nonzero(texts_with) // TERMS_A_ROW + 1)
    for at, piece in enumerate(pieces):
        is_rare = is_rare_term[piece.indices]
        piece.indices[is_rare] = chance.integers(piece.shape[1], size=is_rare.sum())
        pieces[at] = fold(piece, len(squares))
        squares += np.bincount(pieces[at].indices, piece.data**2, len(squares))
    return _Part(squares)


def _narrow_tokens(pieces: list[csr_matrix], texts_with: np.ndarray, vectors: np.ndarray, texts: int) -> _Part:
    """Leave only the columns of the tokens in use, in place, and cut the vectors to fewer dimensions than those."""
    used = np.flatnonzero(texts_with)
    for at, piece in enumerate(pieces):
        pieces[at] = piece[:, used]
    vectors = vectors[:, : len(used) // TOKENS_A_DIMENSION + 1]
    units = vectors[used] / lengths_of(vectors[used])

    # Along the texts' own principal axes the features are uncorrelated, which saves the solver many steps.
    points = pieces[0][:SPREAD_TEXTS] @ units
    squares, axes = np.linalg.eigh(points.T @ points)
    return _Part(squares.clip(0) * texts / len(points), vectors, axes, units @ axes)


def lengths_of(vectors: np.ndarray) -> np.ndarray:
    """Return the vectors' lengths [vectors, 1], kept above 0. Unlike `norm`, this makes no copy of a large table."""
    return np.sqrt(np.einsum("tw,tw->t", vectors, vectors))[:, None] + 1e-6


def _standardise(dense: np.ndarray, rarity_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `dense_features` centred and weighted, with the means and scales. The constant stays as it is."""
    varying = dense[:, :-1].astype(float)
    is_rarity = np.arange(varying.shape[1]) < rarity_count
    weights = np.where(is_rarity, RARITY_WEIGHT, OVERLAP_WEIGHT)
    mean = np.append(varying.mean(0), 0)
    scale = np.append(weights / (varying.std(0) + DENSE_SPREAD_FLOOR), 1)
    return ((dense - mean) * scale).astype(np.float32), mean, scale
