"""Texts as counts of their character sequences or words, in any script."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_matrix

TOKEN = re.compile(r"\w+|[^\w\s]")  # an emoji or a punctuation mark is a word
_WORD = re.compile(r"\w+")
# Of a longer text, the rest adds little but time.
MAX_CHARACTERS = 20_000


def characters(text: str) -> list[str]:
    """Runs of 3 and 4. A character that is not Latin, such as an emoji or an ideograph, also counts alone."""
    spaced = f" {' '.join(text.split())} "
    runs = [spaced[start : start + size] for size in (3, 4) for start in range(len(spaced) - size + 1)]
    return runs + [character for character in spaced if character > "\u2000"]


def words(text: str) -> list[str]:
    """Words and pairs of them. The first also counts as the start, and so do the first two."""
    tokens = TOKEN.findall(text)
    return [*tokens, *map(" ".join, pairwise(tokens)), *("^ " + " ".join(tokens[:size]) for size in (1, 2))]


def words_of(text: str) -> list[str]:
    """List a text's words, without their case or any punctuation."""
    return _WORD.findall(text.casefold())


def counts(texts: Iterable[str], terms: Callable[[str], list[str]]) -> csr_matrix:
    """[texts, hashed terms] 1 + the logarithm of each count."""
    from sklearn.feature_extraction import FeatureHasher  # it takes a second to import

    hasher = FeatureHasher(2**18, input_type="string", alternate_sign=False, dtype=np.float32)
    matrix = hasher.transform(terms(text[:MAX_CHARACTERS].casefold()) or [""] for text in texts)
    matrix.data = 1 + np.log(matrix.data)
    return csr_matrix(matrix)


def unit_rows(matrix: csr_matrix, weights: np.ndarray | None = None) -> csr_matrix:
    """After each term is multiplied by its weight."""
    values = matrix.data if weights is None else matrix.data * weights[matrix.indices]
    lengths = np.sqrt(np.add.reduceat(values**2, matrix.indptr[:-1])).repeat(np.diff(matrix.indptr))
    return csr_matrix((values / lengths, matrix.indices, matrix.indptr), matrix.shape)


def idf(matrix: csr_matrix, floor: float = 1.0) -> np.ndarray:
    """[terms] A new term counts as one that a single text has, so that a left-out example looks like a query."""
    texts_with = np.bincount(matrix.indices, minlength=matrix.shape[1]).clip(1).astype(np.float32)
    return floor + np.log((1 + matrix.shape[0]) / (1 + texts_with))


class TfidfIndex:
    """TF-IDF cosines with some texts."""

    def __init__(self, texts: Sequence[Sequence[str]], terms: Callable[[str], list[str]]) -> None:
        self._terms = terms
        matrix = counts(map("\n".join, texts), terms)
        self._idf = idf(matrix)
        self._columns = unit_rows(matrix, self._idf).T.tocsr()

    def terms_in(self, texts: Sequence[Sequence[str]], rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each text: its terms' shares of it, and which of them each of its indexed `rows` has [rows, terms]."""
        for vector, chosen in zip(self._vectors(texts), rows, strict=True):
            yield vector.data**2, self._columns[vector.indices][:, chosen].toarray().T > 0

    def _vectors(self, texts: Sequence[Sequence[str]]) -> csr_matrix:
        return unit_rows(counts(map("\n".join, texts), self._terms), self._idf)

    def cosines(self, texts: Sequence[Sequence[str]] | None = None) -> np.ndarray:
        """[texts, indexed texts]. By default, of the indexed texts themselves."""
        rows = self._columns.T if texts is None else self._vectors(texts)
        return (rows @ self._columns).toarray()
