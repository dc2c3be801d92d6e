"""Near copies among texts, found by their characters."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_matrix

from batchicl.task.markup import without_markup
from batchicl.task.template import Fields
from batchicl.utils import ngrams

# Texts are near copies if the TF-IDF vectors of their character n-grams have this cosine. A short text keeps about this
# cosine with itself when a word is added or replaced.
NEAR_COPY = 0.7

_DIGIT = re.compile(r"\d")


def group_near_copies(texts: Sequence[Fields]) -> list[list[int]]:
    """Group the indices of texts that are linked by near copies, in the order given. Memory grows with the pairs."""
    from scipy.sparse.csgraph import connected_components

    if not texts:
        return []
    _, group_of_row = connected_components(csr_matrix(_are_near(texts)), directed=False)
    groups = defaultdict(list)
    for row, group in enumerate(group_of_row):
        groups[group].append(row)
    return list(groups.values())


def find_templates(texts: Sequence[Fields], fewest: int) -> list[list[int]]:
    """Find sets of at least `fewest` texts that are all near copies of the set's first.

    Unlike `group_near_copies`, it follows no chains, which among thousands of short texts would join unlike ones.
    """
    is_near = _are_near(texts)
    is_free = np.ones(len(texts), bool)
    templates = []
    most_copied_first = np.argsort(-is_near.sum(1), kind="stable").tolist()
    for leader in most_copied_first:
        others = [place for place in np.flatnonzero(is_near[leader] & is_free).tolist() if place != leader]
        if is_free[leader] and len(others) + 1 >= fewest:
            templates.append([leader, *others])
            is_free[templates[-1]] = False
    return templates


def _are_near(texts: Sequence[Fields]) -> np.ndarray:
    """Return a boolean matrix [texts, texts] that marks the pairs that are near copies."""
    words = [[" ".join(ngrams.words_of(value)) or value for value in text] for text in texts]
    return ngrams.TfidfIndex(words, ngrams.characters).cosines() >= NEAR_COPY


def pattern_of(text: Fields) -> Fields:
    """Return a text without its markup, case, spacing and numbers. Automatic notices often differ in nothing else."""
    return tuple(map(_pattern_of_field, without_markup(text)))


def _pattern_of_field(value: str) -> str:
    words = value.casefold().split()
    return " ".join(map(_without_number, words) if _DIGIT.search(value) else words)


def _without_number(word: str) -> str:
    """Replace an ASCII word that has a digit by "0". In a script without spaces, a "word" may be a whole sentence."""
    return "0" if word.isascii() and _DIGIT.search(word) else word
