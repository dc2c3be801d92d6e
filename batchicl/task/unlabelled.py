"""Unlabelled texts: a bounded sample of them, and what a save keeps in their place."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

import numpy as np

from batchicl.task.copies import pattern_of
from batchicl.task.template import Fields
from batchicl.utils.hashing import text_digest

MAX_UNLABELLED = 2_000
# Of the rows to label, every fourth can be drawn only at random, so that picking among the others leaves those fair.
RANDOM_ONE_IN = 4
# The mean of fewer texts shows little.
MIN_READ = 16
# This many are read however little time there is.
FEW_TEXTS, FEW_TEXTS_CHARACTERS = 128, 200_000
READING_TIME = 180.0
# Weights times characters in a second, as on two cores of a recent CPU. A clock would make no two fits the same.
READING_SPEED, PROMPT_CHARACTERS = 5e11, 30


@dataclass(frozen=True)
class UnlabelledSummary:
    """What a model learned from unlabelled texts, as sums over them all."""

    digest: str
    """Of the texts, so that a model is the same with them or with this."""
    wordings: list[str]
    """The classes that it was made for."""
    arrays: Mapping[str, np.ndarray]

    def for_classes(self, wordings: Sequence[str]) -> Mapping[str, np.ndarray]:
        """Only the prior carries over to other classes. A new class is taken to be of middling size."""
        if self.wordings == list(wordings):
            return self.arrays
        log_prior = dict(zip(self.wordings, self.arrays["log_prior"], strict=True))
        return {"log_prior": np.array([log_prior.get(wording, 0.0) for wording in wordings], np.float32)}


def sample_of(
    texts: Iterable[Fields], size: int = MAX_UNLABELLED, key: Callable[[Fields], Fields] = tuple
) -> list[Fields]:
    """Take one text for each distinct `key`, chosen and sorted by a hash, so that their order cannot matter.

    Memory is bounded.
    """
    kept: dict[bytes, Fields] = {}
    remaining = (text for text in texts if any(map(str.strip, text)))
    while part := list(islice(remaining, 4 * size)):
        for text in part:
            digest = hashlib.sha256(json.dumps(key(text)).encode()).digest()
            kept[digest] = min(text, kept.get(digest, text))
        kept = dict(sorted(kept.items())[:size])
    return list(kept.values())


def sample_unlabelled(texts: Iterable[Fields]) -> list[Fields]:
    """Sample the texts to learn from. Those that differ only in their numbers count once, or notices would fill it."""
    return sample_of(texts, key=pattern_of)


def to_read(
    unlabelled: Sequence[Fields], examples: Sequence[Fields], seconds: float = 0.0, weights: int = 1
) -> list[Fields]:
    """The part of the sample that an LM with this many `weights` reads in about that time."""
    taken = set(examples)
    limit = FEW_TEXTS_CHARACTERS // MIN_READ
    texts = [tuple(value[:limit] for value in text) for text in unlabelled if text not in taken]
    totals = accumulate(PROMPT_CHARACTERS + sum(map(len, text)) for text in texts)
    count = sum(total * weights <= seconds * READING_SPEED for total in totals)
    return texts[: max(count, len(first_new(texts, (), FEW_TEXTS)))]


def count_for(texts: int, passes: int) -> int:
    """How many of the texts to read are left where each takes several passes."""
    return max(FEW_TEXTS, texts // max(passes, 1))


def first_new(texts: Iterable[Fields], examples: Iterable[Fields], count: int) -> list[Fields]:
    """The first texts that are not examples: `count` of them, or fewer if they are long."""
    taken = set(examples)
    new = list(islice((text for text in texts if text not in taken), count))
    totals = accumulate(sum(map(len, text)) for text in new)
    return new[: max(MIN_READ, sum(total <= FEW_TEXTS_CHARACTERS for total in totals))]


def shuffle_rows(texts: Sequence[Fields]) -> list[int]:
    """The first row of each distinct text, in an order that depends on content alone."""
    first = {text_digest(texts[row]): row for row in reversed(range(len(texts))) if any(map(str.strip, texts[row]))}
    return [first[digest] for digest in sorted(first)]
