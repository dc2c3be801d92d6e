"""Texts as counts of their character sequences or words, in any script."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_matrix

TOKEN = re.compile(r"\w+|[^\w\s]")  # an emoji or a punctuation mark is a word
_WORD = re.compile(r"\w+")
# Only this many characters of a text are counted, since the rest adds little but time. It is a rough choice.
MAX_CHARACTERS = 20_000
# Character n-grams have these lengths, which are a usual choice.
_NGRAM_SIZES = (3, 4)
# A character after this one, such as an emoji or an ideograph, can mean something alone.
_LAST_ALPHABETIC = "\u2000"
# Terms are hashed into this many columns, so that few collide. It is a rough choice, not tuned.
_HASHED_TERMS = 2**18


def characters(text: str) -> list[str]:
    """List a text's character 3-grams and 4-grams, and each emoji, ideograph or the like as a term by itself."""
    spaced = f" {' '.join(text.split())} "
    runs = [spaced[start : start + size] for size in _NGRAM_SIZES for start in range(len(spaced) - size + 1)]
    return runs + [character for character in spaced if character > _LAST_ALPHABETIC]


def words(text: str) -> list[str]:
    """List a text's words and pairs of words. Its first word, and its first two, also count as marked openings."""
    tokens = TOKEN.findall(text)
    pairs = map(" ".join, pairwise(tokens))
    openings = ["^ " + " ".join(tokens[:size]) for size in (1, 2)]
    return [*tokens, *pairs, *openings]


def words_of(text: str) -> list[str]:
    """List a text's words, without their case or any punctuation."""
    return _WORD.findall(text.casefold())


def counts(texts: Iterable[str], terms: Callable[[str], list[str]]) -> csr_matrix:
    """Return the term frequencies [texts, hashed terms], as 1 + the logarithm of each count."""
    from sklearn.feature_extraction import FeatureHasher  # it takes a second to import

    hasher = FeatureHasher(_HASHED_TERMS, input_type="string", alternate_sign=False, dtype=np.float32)
    matrix = hasher.transform(terms(text[:MAX_CHARACTERS].casefold()) or [""] for text in texts)
    matrix.data = 1 + np.log(matrix.data)
    return csr_matrix(matrix)


def unit_rows(matrix: csr_matrix, weights: np.ndarray | None = None) -> csr_matrix:
    """Multiply each term by its weight, if there are `weights`, and scale each row to length 1."""
    values = matrix.data if weights is None else matrix.data * weights[matrix.indices]
    lengths = np.sqrt(np.add.reduceat(values**2, matrix.indptr[:-1])).repeat(np.diff(matrix.indptr))
    return csr_matrix((values / lengths, matrix.indices, matrix.indptr), matrix.shape)


def idf(matrix: csr_matrix, floor: float = 1.0) -> np.ndarray:
    """Return each term's inverse document frequency, plus `floor`.

    A new term counts as a term that a single text has, so that a left-out example looks like a query.
    """
    texts_with = np.bincount(matrix.indices, minlength=matrix.shape[1]).clip(1).astype(np.float32)
    return floor + np.log((1 + matrix.shape[0]) / (1 + texts_with))


class TfidfIndex:
    """An index holds the TF-IDF vectors of some texts, and compares other texts with them."""

    def __init__(self, texts: Sequence[Sequence[str]], terms: Callable[[str], list[str]]) -> None:
        self._terms = terms
        matrix = counts(map("\n".join, texts), terms)
        self._idf = idf(matrix)
        self._columns = unit_rows(matrix, self._idf).T.tocsr()

    def terms_in(self, texts: Sequence[Sequence[str]], rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield two arrays for each text, which show what it has in common with its own `rows` of the index.

        The first [terms] has each term's share of the text's squared length. The second [rows, terms] marks the terms
        that each of those indexed texts has too.
        """
        for vector, chosen in zip(self._vectors(texts), rows, strict=True):
            yield vector.data**2, self._columns[vector.indices][:, chosen].toarray().T > 0

    def _vectors(self, texts: Sequence[Sequence[str]]) -> csr_matrix:
        return unit_rows(counts(map("\n".join, texts), self._terms), self._idf)

    def cosines(self, texts: Sequence[Sequence[str]] | None = None) -> np.ndarray:
        """Return the cosines [texts, indexed texts]. By default, the indexed texts are compared with each other."""
        rows = self._columns.T if texts is None else self._vectors(texts)
        return (rows @ self._columns).toarray()
