"""Unlabelled texts: a bounded sample of them, and what a save keeps in their place."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

import numpy as np

from batchicl.task.copies import pattern_of
from batchicl.task.template import Fields
from batchicl.utils.hashing import json_list, text_digest

# A task keeps at most this many unlabelled texts, which bounds time and memory. It is a rough choice.
MAX_UNLABELLED = 2_000
# Of the rows to label, one in this many can be drawn only at random, so that picking among the others leaves a fair
# sample. It is a rough choice.
RANDOM_ONE_IN = 4
# At least this many texts are read, since the mean of fewer shows little. It is a rough choice.
MIN_READ = 16
# This many texts are read however little time there is. It is a rough choice.
FEW_TEXTS = 128
# Those few texts may have this many characters in all, so that long texts cannot make a fit slow. It is a rough choice.
FEW_TEXTS_CHARACTERS = 200_000
# By default, an LM may spend this many seconds on unlabelled texts. It is a rough choice of a bearable wait.
READING_TIME = 180.0
# An LM's weights times the characters that it reads in a second come to about this, on two cores of a recent CPU.
# The speed is assumed and not measured, since a clock would make no two fits the same.
READING_SPEED = 5e11
# A GPU is taken to read this many times as fast. These are estimates from published FLOP rates, not measurements.
# `READING_SPEED` is about 0.25 TFLOP/s. Each factor assumes a third of the float32 peak of a slow GPU of its kind:
# 8.1 TFLOP/s for NVIDIA's T4, and 2.6 for Apple's M1. Any other kind of device counts as a CPU.
DEVICE_SPEEDS = {"cuda": 10, "mps": 3}
# The template adds roughly this many characters to each text.
PROMPT_CHARACTERS = 30
# While a sample is taken, this many times its size is read between two trimmings. Only time and memory depend on it.
_SAMPLES_PER_BATCH = 4


@dataclass(frozen=True)
class UnlabelledSummary:
    """A summary holds what a model learned from unlabelled texts, as sums over them all."""

    digest: str
    """The digest is that of the texts, so that a model has the same identity with the texts or with their summary."""
    wordings: list[str]
    """The summary was made for the classes with these wordings."""
    arrays: Mapping[str, np.ndarray]
    """The arrays hold what was learned, by name."""

    def for_classes(self, wordings: Sequence[str]) -> Mapping[str, np.ndarray]:
        """Return the arrays that hold for the classes with these wordings.

        Only the prior carries over to other classes. A new class is taken to be of middling size.
        """
        if self.wordings == list(wordings):
            return self.arrays
        log_prior = dict(zip(self.wordings, self.arrays["log_prior"], strict=True))
        return {"log_prior": np.array([log_prior.get(wording, 0.0) for wording in wordings], np.float32)}


def sample_of(
    texts: Iterable[Fields], size: int = MAX_UNLABELLED, key: Callable[[Fields], Fields] = tuple
) -> list[Fields]:
    """Sample up to `size` texts that are not blank, with one text for each distinct `key`.

    The texts are chosen and sorted by a hash, so that their order cannot matter. Memory is bounded by `size`.
    """
    kept: dict[bytes, Fields] = {}
    remaining = (text for text in texts if any(map(str.strip, text)))
    while batch := list(islice(remaining, _SAMPLES_PER_BATCH * size)):
        last = next(reversed(kept)) if len(kept) == size else None  # in a full sample, later digests have no chance
        for text in batch:
            digest = hashlib.sha256(json_list(key(text)).encode()).digest()
            if last is None or digest <= last:
                kept[digest] = min(text, kept.get(digest, text))
        kept = dict(sorted(kept.items())[:size])
    return list(kept.values())


def sample_unlabelled(texts: Iterable[Fields], size: int = MAX_UNLABELLED) -> list[Fields]:
    """Sample the unlabelled texts to learn from.

    Texts that differ only in their numbers count once, or automatic notices would fill the sample.
    """
    return sample_of(texts, size, key=pattern_of)


def to_read(
    unlabelled: Sequence[Fields],
    examples: Sequence[Fields],
    seconds: float = 0.0,
    weights: int = 1,
    device_type: str = "cpu",
) -> list[Fields]:
    """Return the first unlabelled texts, as many as an LM with this many `weights` reads in about these `seconds`.

    Texts that are examples are left out, and very long fields are cut. A few texts are read even with no time. The
    speed goes by the kind of device alone, so that every machine with that kind reads the same texts.
    """
    taken = set(examples)
    max_characters = FEW_TEXTS_CHARACTERS // MIN_READ
    texts = [tuple(value[:max_characters] for value in text) for text in unlabelled if text not in taken]
    running_characters = accumulate(PROMPT_CHARACTERS + sum(map(len, text)) for text in texts)
    speed = READING_SPEED * DEVICE_SPEEDS.get(device_type, 1)
    in_time = sum(characters * weights <= seconds * speed for characters in running_characters)
    fewest = len(first_new(texts, (), FEW_TEXTS))
    return texts[: max(in_time, fewest)]


def count_for(texts: int, passes: int) -> int:
    """Return how many texts to read if each takes several `passes`, given time for one pass over this many `texts`."""
    return max(FEW_TEXTS, texts // max(passes, 1))


def first_new(texts: Iterable[Fields], examples: Iterable[Fields], count: int) -> list[Fields]:
    """Return the first texts that are not examples: `count` of them, or fewer if they are long."""
    taken = set(examples)
    new = list(islice((text for text in texts if text not in taken), count))
    running_characters = accumulate(sum(map(len, text)) for text in new)
    within_limit = sum(characters <= FEW_TEXTS_CHARACTERS for characters in running_characters)
    return new[: max(MIN_READ, within_limit)]


def shuffle_rows(texts: Sequence[Fields]) -> list[int]:
    """Return the first row of each distinct text that is not blank, in an order that depends on content alone."""
    first_row: dict[str, int] = {}
    for row, text in enumerate(texts):
        if any(map(str.strip, text)):
            first_row.setdefault(text_digest(text), row)
    return [first_row[digest] for digest in sorted(first_row)]
