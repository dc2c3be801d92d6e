"""The linear student: texts as sparse rows of terms, and a table of scores for each kind of term."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import expit
from tokenizers import Tokenizer

from batchicl.app.teaching.word_tokenizer import WordTokenizer
from batchicl.prediction.predictions import Scores
from batchicl.task.template import Fields

# Runs of characters or tokens are hashed to this many bits. Saved students depend on this, and on the runs' lengths.
BITS = 18
# Runs of these lengths are terms. They are the usual n-grams of a linear text classifier.
CHARACTER_RUNS = (3, 4, 5)
TOKEN_RUNS = (1, 2)
# Of a longer field, the rest adds little but time. Long texts are read by passage before they get here.
MAX_CHARACTERS = 20_000
# For the search for topics, a text's tokens are folded into a point of this width, which is a rough choice.
POINT_WIDTH = 512
# This is the multiplier of Fibonacci hashing: 2**64 over the golden ratio.
_MIX = np.uint64(0x9E3779B97F4A7C15)
_MIX_SQUARED = np.uint64(int(_MIX) ** 2 % 2**64)


class Terms(NamedTuple):
    """The terms of one field of some texts.

    Each matrix has an entry for every occurrence, so a term may be in a row twice.
    """

    characters: csr_matrix  # [texts, 2**BITS]
    token_runs: csr_matrix  # [texts, 2**BITS]
    tokens: csr_matrix  # [texts, vocabulary]


def terms_of(texts: Sequence[Fields], tokenizer: WordTokenizer, vocabulary: int) -> list[Terms]:
    """Return the terms of the texts, with one `Terms` for each field."""
    fields = zip(*texts, strict=True)
    return [_terms_of_field(values, number, tokenizer, vocabulary) for number, values in enumerate(fields)]


def _terms_of_field(values: Sequence[str], number: int, tokenizer: WordTokenizer, vocabulary: int) -> Terms:
    """Return the terms of the field with this `number`, which salts the hashes so that fields share no terms."""
    plain = [_single_spaced(value[:MAX_CHARACTERS].casefold()) for value in values]
    # A space at each end lets the runs of characters show where the first word starts and the last one ends.
    code_points = np.frombuffer(f" {'  '.join(plain)} ".encode("utf-32-le"), np.uint32)
    character_counts = np.fromiter(map(len, plain), int, len(plain)) + 2

    tokens, token_counts = tokenizer(plain)
    row_starts = np.append(0, token_counts.cumsum())
    ones = np.ones(len(tokens), np.float32)
    return Terms(
        characters=_hash_ngrams(code_points, character_counts, CHARACTER_RUNS, salt=2 * number),
        token_runs=_hash_ngrams(tokens, token_counts, TOKEN_RUNS, salt=2 * number + 1),
        tokens=csr_matrix((ones, tokens.astype(np.int32), row_starts), (len(values), vocabulary)),
    )


def _single_spaced(text: str) -> str:
    """Return the text's words with single spaces between them. Most texts have that form, and are only checked."""
    # The space is the only white space that is printable.
    return text.strip() if text.isprintable() and "  " not in text else " ".join(text.split())


def unit_rows(matrix: csr_matrix, weights: np.ndarray) -> csr_matrix:
    """Multiply each occurrence by its term's weight [terms], and scale each row's entries to unit length."""
    values = _weighted(matrix, weights)
    lengths = _lengths(values, matrix).repeat(np.diff(matrix.indptr))  # one for each entry
    return csr_matrix((values / lengths, matrix.indices, matrix.indptr), matrix.shape)


def _weighted(matrix: csr_matrix, weights: np.ndarray) -> np.ndarray:
    """Return each entry times its term's weight."""
    values = weights.take(matrix.indices, mode="wrap")  # which is the quickest mode, and no index is out of range
    values *= matrix.data
    return values


def _lengths(values: np.ndarray, matrix: csr_matrix) -> np.ndarray:
    """Return the length [texts] of each of the matrix's rows, if its entries were these values."""
    return np.sqrt(_row_sums(np.square(values), matrix) + 1e-9)


def _row_sums(values: np.ndarray, matrix: csr_matrix) -> np.ndarray:
    """Return the sum [texts] of each of the matrix's rows, if its entries were these values."""
    has_entries = np.diff(matrix.indptr) > 0
    sums = np.zeros(len(has_entries), values.dtype)
    sums[has_entries] = np.add.reduceat(values, matrix.indptr[:-1][has_entries])
    return sums


def overlaps(fields: Sequence[Terms]) -> list[np.ndarray]:
    """Return the share [texts] of the first field's terms that another field has, and the reverse.

    The list has those two arrays for each further field and each kind of term.
    """
    shares = []
    for other in fields[1:]:
        for first_counts, other_counts in zip(fields[0], other, strict=True):
            in_first = first_counts.copy().sign()
            in_other = other_counts.copy().sign()
            shared = in_first.multiply(in_other).sum(1).A1
            shares.append(shared / in_first.sum(1).A1.clip(1))
            shares.append(shared / in_other.sum(1).A1.clip(1))
    return shares


def _hash_ngrams(items: np.ndarray, sizes: np.ndarray, runs: Sequence[int], salt: int) -> csr_matrix:
    """Return the hashed n-grams [texts, 2**BITS] whose lengths are the `runs`.

    `items` has all the texts' characters or tokens, one text after another, and `sizes` [texts] counts them.
    """
    ends = sizes.cumsum()
    # A run's hash grows by an item as `(hash * MIX + item + 1) * MIX`. Multiplied out, that takes two passes.
    addends = np.ones(len(items) + max(runs), np.uint64)
    addends[: len(items)] += items
    addends *= _MIX
    hashes = np.full(len(items), salt + 1, np.uint64)
    columns = np.empty((len(items), len(runs)), np.int32)
    values = np.ones((len(items), len(runs)), np.float32)
    for size in range(1, max(runs) + 1):
        hashes *= _MIX_SQUARED
        hashes += addends[size - 1 : size - 1 + len(items)]
        if size in runs:
            columns[:, runs.index(size)] = hashes >> np.uint64(64 - BITS)
            for from_end in range(1, size):  # a run that reaches into the next text counts as 0
                values[ends[sizes >= from_end] - from_end, runs.index(size)] = 0
    row_starts = np.append(0, ends) * len(runs)
    return csr_matrix((values.ravel(), columns.ravel(), row_starts), (len(sizes), 2**BITS))


class _Table:
    """The idfs and the coefficients of one kind of term in one field."""

    def __init__(self, idf: np.ndarray, coef: np.ndarray) -> None:
        self.idf = idf.astype(np.float32)
        self.coef = coef.astype(np.float32)
        self.highest_idf = self.idf.max()
        self.row_of_term = np.arange(len(idf), dtype=np.int32) % len(coef)  # looking it up is quicker than dividing

    def __call__(self, counts: csr_matrix) -> tuple[np.ndarray, np.ndarray]:
        """Return the texts' scores [texts, outputs] and their `rarity`.

        The scores are those of `unit_rows`, once they are folded. Scaling the sums spares a pass over all the terms.
        """
        values = _weighted(counts, self.idf)
        rows = self.row_of_term.take(counts.indices, mode="wrap")
        sums = csr_matrix((values, rows, counts.indptr), (counts.shape[0], len(self.coef))) @ self.coef
        return sums / _lengths(values, counts)[:, None], _rarity(values, counts, self.highest_idf)


class LinearModel:
    """A linear model of texts, whose outputs are each class's logit and then the log-odds of being in scope.

    For each field and kind of term, `arrays` has every term's `idf`, and a table `coef`, whose rows the terms share.
    `dense` has the coefficients of `dense_features`, and `familiarity` has the coefficients of `scope_signals`. Any
    `intercepts` are added to the logits last, so that a class's share does not pass for a sign of a familiar text.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], tokenizer: Tokenizer, vocabulary: int) -> None:
        self.arrays = arrays
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self._word_tokenizer = WordTokenizer(tokenizer)
        self._tables = [
            _Table(arrays[f"{part}.idf"], arrays[f"{part}.coef"])
            for part in range(sum(name.endswith(".idf") for name in arrays))
        ]

    def __call__(self, texts: Sequence[Fields], details: bool = False) -> Scores:
        """Score the texts. With `details`, each text also gets a point: the weights of its last field's tokens."""
        fields = terms_of(texts, self._word_tokenizer, self.vocabulary)
        parts = zip(self._tables, chain.from_iterable(fields), strict=True)
        scores, rarities = zip(*(table(counts) for table, counts in parts), strict=True)
        outputs = sum(scores) + dense_features(fields, rarities) @ self.arrays["dense"]
        learned_scope = outputs[:, -1]
        familiarity = scope_signals(outputs) @ self.arrays["familiarity"]
        scope = expit(np.minimum(learned_scope, familiarity))
        points = fold(unit_rows(fields[-1].tokens, self._tables[-1].idf), POINT_WIDTH).toarray() if details else None
        return Scores(outputs[:, :-1] + self.arrays.get("intercepts", 0), scope, points=points)


def scope_signals(outputs: np.ndarray) -> np.ndarray:
    """Return [texts, 3]: the learned log-odds of the scope, the best class's lead over the mean, and a constant."""
    logits = outputs[:, :-1]
    return np.column_stack([outputs[:, -1], logits.max(1) - logits.mean(1), np.ones(len(logits))])


def fold(matrix: csr_matrix, columns: int) -> csr_matrix:
    """Return the matrix with so many columns. Terms whose numbers leave the same remainder share a column."""
    return csr_matrix((matrix.data, matrix.indices % columns, matrix.indptr), (matrix.shape[0], columns))


def rarity(counts: csr_matrix, idf: np.ndarray) -> np.ndarray:
    """Return how rare each text's terms are [texts], as their mean idf over the highest idf."""
    return _rarity(_weighted(counts, idf), counts, idf.max())


def _rarity(idfs: np.ndarray, counts: csr_matrix, highest: float) -> np.ndarray:
    # Every text counts as having one more term of the rarest sort, so that an empty text has a rarity of 1.
    total_idf = _row_sums(idfs, counts) + highest
    term_counts = _row_sums(counts.data, counts) + 1
    return total_idf / term_counts / highest


def dense_features(fields: Sequence[Terms], rarities: Sequence[np.ndarray]) -> np.ndarray:
    """Return the features [texts, features] that are no terms: the rarities, the overlaps, and last a constant."""
    return np.column_stack([*rarities, *overlaps(fields), np.ones(len(rarities[0]))]).astype(np.float32)
