"""Each text has a free answer."""

from collections.abc import Mapping, Sequence
from typing import Any

from batchicl.task.inputs import as_text, check_labels
from batchicl.task.kinds.base import EncodedLabels, TaskKind
from batchicl.task.spelling import composed


def _read_labels(labels: list[Any], names: Mapping[Any, str], described: Sequence[Any]) -> EncodedLabels:
    check_labels(labels)
    return EncodedLabels([composed(as_text(label)).strip() for label in labels])


# Decoding keeps the keys and values of each prompt, hence the cost.
GENERATION = TaskKind("Give the answer for the text.", "Answer", "nearest", "generate", 4, _read_labels)
