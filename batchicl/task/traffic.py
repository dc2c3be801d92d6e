"""Unlabelled texts: a bounded sample of them, and what a save keeps in their place."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from batchicl.task.template import Fields

MAX_UNLABELLED = 2_000


@dataclass(frozen=True)
class UnlabelledSummary:
    """What an aggregator learned from unlabelled texts, as sums over them all."""

    digest: str
    """Of the texts, so that a model is the same with them or with this."""
    wordings: list[str]
    """The classes that it was made for."""
    tensors: Mapping[str, Tensor]


def sample_of(texts: Iterable[Fields]) -> list[Fields]:
    """Distinct texts, chosen and sorted by a hash, so that their order cannot matter. Memory is bounded."""
    kept: dict[bytes, Fields] = {}
    remaining = iter(texts)
    while part := list(islice(remaining, 4 * MAX_UNLABELLED)):
        kept |= {hashlib.sha256(json.dumps(text).encode()).digest(): text for text in part if any(map(str.strip, text))}
        kept = dict(sorted(kept.items())[:MAX_UNLABELLED])
    return list(kept.values())
