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


class Terms(NamedTuple):
    """The terms of one field of some texts.

    Each matrix has an entry for every occurrence, so a term may be in a row twice.
    """

    characters: csr_matrix  # [texts, 2**BITS]
    token_runs: csr_matrix  # [texts, 2**BITS]
    tokens: csr_matrix  # [texts, vocabulary]


def terms_of(texts: Sequence[Fields], tokenizer: Tokenizer, vocabulary: int) -> list[Terms]:
    """Return the terms of the texts, with one `Terms` for each field."""
    fields = zip(*texts, strict=True)
    return [_terms_of_field(values, number, tokenizer, vocabulary) for number, values in enumerate(fields)]


def _terms_of_field(values: Sequence[str], number: int, tokenizer: Tokenizer, vocabulary: int) -> Terms:
    """Return the terms of the field with this `number`, which salts the hashes so that fields share no terms."""
    # A space at each end lets the runs of characters show where the first word starts and the last one ends.
    spaced = [f" {' '.join(value[:MAX_CHARACTERS].casefold().split())} " for value in values]
    code_points = np.frombuffer("".join(spaced).encode("utf-32-le"), np.uint32)
    character_counts = np.fromiter(map(len, spaced), int)

    without_last_space = [text[:-1] for text in spaced]
    encoded = [each.ids for each in tokenizer.encode_batch_fast(without_last_space, add_special_tokens=False)]
    tokens = np.fromiter(chain.from_iterable(encoded), np.uint32)
    token_counts = np.fromiter(map(len, encoded), int)
    row_starts = np.append(0, token_counts.cumsum())
    ones = np.ones(len(tokens), np.float32)
    return Terms(
        characters=_hash_ngrams(code_points, character_counts, CHARACTER_RUNS, salt=2 * number),
        token_runs=_hash_ngrams(tokens, token_counts, TOKEN_RUNS, salt=2 * number + 1),
        tokens=csr_matrix((ones, tokens.astype(np.int32), row_starts), (len(values), vocabulary)),
    )


def unit_rows(matrix: csr_matrix, weights: np.ndarray) -> csr_matrix:
    """Multiply each occurrence by its term's weight [terms], and scale each row's entries to unit length."""
    values = matrix.data * weights[matrix.indices]
    # The added zero gives `reduceat` an entry to point at when the last rows are empty.
    squares = np.add.reduceat(np.append(values**2, np.float32(0)), matrix.indptr[:-1])
    lengths = np.sqrt(squares + 1e-9).repeat(np.diff(matrix.indptr))  # one for each entry
    return csr_matrix((values / lengths, matrix.indices, matrix.indptr), matrix.shape)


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
    padded = np.append(items, np.zeros(max(runs), items.dtype)).astype(np.uint64)
    left_in_text = ends.repeat(sizes) - np.arange(len(items))
    hashes = np.full(len(items), salt + 1, np.uint64)
    columns = np.empty((len(items), len(runs)), np.int32)
    values = np.empty((len(items), len(runs)), np.float32)
    for size in range(1, max(runs) + 1):
        # The run that starts at each item grows by one item.
        next_items = padded[size - 1 : size - 1 + len(items)]
        hashes = (hashes * _MIX + next_items + np.uint64(1)) * _MIX
        if size in runs:
            columns[:, runs.index(size)] = hashes >> np.uint64(64 - BITS)
            values[:, runs.index(size)] = left_in_text >= size  # a run that reaches into the next text counts as 0
    row_starts = np.append(0, ends) * len(runs)
    return csr_matrix((values.ravel(), columns.ravel(), row_starts), (len(sizes), 2**BITS))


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
        self._tables = [
            (arrays[f"{part}.idf"].astype(np.float32), arrays[f"{part}.coef"].astype(np.float32))
            for part in range(sum(name.endswith(".idf") for name in arrays))
        ]

    def __call__(self, texts: Sequence[Fields], details: bool = False) -> Scores:
        """Score the texts. With `details`, each text also gets a point: the weights of its last field's tokens."""
        fields = terms_of(texts, self.tokenizer, self.vocabulary)
        scores = []
        rarities = []
        for counts, (idf, coef) in zip(chain.from_iterable(fields), self._tables, strict=True):
            rows = unit_rows(counts, idf)
            scores.append(fold(rows, len(coef)) @ coef)
            rarities.append(rarity(counts, idf))
        outputs = sum(scores) + dense_features(fields, rarities) @ self.arrays["dense"]
        learned_scope = outputs[:, -1]
        familiarity = scope_signals(outputs) @ self.arrays["familiarity"]
        scope = expit(np.minimum(learned_scope, familiarity))
        points = fold(rows, POINT_WIDTH).toarray() if details else None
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
    highest = idf.max()
    # Every text counts as having one more term of the rarest sort, so that an empty text has a rarity of 1.
    total_idf = counts @ idf + highest
    term_counts = counts @ np.ones_like(idf) + 1
    return total_idf / term_counts / highest


def dense_features(fields: Sequence[Terms], rarities: Sequence[np.ndarray]) -> np.ndarray:
    """Return the features [texts, features] that are no terms: the rarities, the overlaps, and last a constant."""
    return np.column_stack([*rarities, *overlaps(fields), np.ones(len(rarities[0]))]).astype(np.float32)
