"""Checks: rows that are drawn at random, and labelled by a person who does not see the model's answer.

The order of drawing follows from the file's texts. So a file of checks can be shown to be a random sample of it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from batchicl.data.labels_sheet import CHECK
from batchicl.data.writing import without_guard
from batchicl.task.task import text_key
from batchicl.task.template import Fields
from batchicl.utils.hashing import digest_of

# With a larger share of the checks unanswered, the others are no longer a random sample. It is a rough choice.
MAX_SKIPPED = 0.2
# This is 2**64 over the golden ratio. Its multiples spread a text's copies evenly through the order of drawing.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Checks:
    """The checks of one input, by the rows' indices."""

    labels: Mapping[int, Any] = field(default_factory=dict)
    """Each checked row's true label or labels, with None where no class fits."""
    added_since: Mapping[int, tuple[Any, ...]] = field(default_factory=dict)
    """The classes that did not exist yet when a row was checked, and that it may therefore have, by row."""
    frames: np.ndarray | None = None
    """Each row's sampling frame [rows], from 0, where parts of the input were checked at different rates."""
    notes: tuple[str, ...] = ()
    """What a reader of the summary should know about them, in whole sentences."""


def are_too_many_skipped(skipped: int, drawn: int) -> bool:
    """Tell whether the other checks are no random sample. One alone is never too many."""
    return skipped > max(MAX_SKIPPED * drawn, 1)


def key_of(text: Fields) -> int:
    """Return a text's key, which is the same with the mark that guards it in a CSV file. An empty text has 0.

    It is unrelated to the order in which rows are offered for labelling.
    """
    return key_as_written(tuple(map(without_guard, text)))


def key_as_written(text: Fields) -> int:
    """Return the key of a text with any such mark. Earlier versions drew in the order of these."""
    return int(digest_of(CHECK, text_key(text))[:16], 16) if any(text) else 0


def count_earlier_copies(keys: np.ndarray) -> np.ndarray:
    """Return the number of earlier rows [rows] that have the same key as each row."""
    return pd.Series(keys).groupby(keys).cumcount().to_numpy(np.uint64)


def draw_order(keys: np.ndarray) -> np.ndarray:
    """Return the rows that have a text, shuffled by their `keys`. Each copy of a text is drawn by itself."""
    order = np.argsort(keys + count_earlier_copies(keys) * _GOLDEN, kind="stable")
    return order[keys[order] != 0]
