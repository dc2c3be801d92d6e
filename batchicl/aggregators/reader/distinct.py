"""The examples as the reader counts them: without copies, and in balanced order."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from batchicl.aggregators.holdout import balanced_turns
from batchicl.protocol import Examples
from batchicl.task.template import Fields

# A text that equals an example gets its label with at least this probability.
CERTAINTY = 0.99


def feature_rows(examples: Examples) -> list[int]:
    """Where each example is in a state's `features` and `scores`."""
    keys = _keys(examples)
    row_of = {keys[example]: row for row, example in enumerate(without_copies(examples)[0])}
    return [row_of[key] for key in keys]


def _keys(examples: Examples) -> list[tuple[int, int]]:
    return list(zip(examples.text_ids.tolist(), examples.targets.tolist(), strict=True))


def without_copies(examples: Examples) -> tuple[list[int], Tensor]:
    """Distinct examples in balanced order, each with its copies' total weight. A copy would vouch for its twin."""
    keys = _keys(examples)
    first: dict[tuple[int, int], int] = {}
    totals = [0.0] * len(examples)
    weights = examples.weights.tolist()
    for index in balanced_turns(examples):
        totals[first.setdefault(keys[index], index)] += weights[index]
    merged = replace(examples, weights=torch.tensor(totals).to(examples.weights))
    rows = list(balanced_turns(merged))
    return rows, merged.weights[rows]


def agreed_labels(texts: Sequence[Fields], targets: Tensor) -> dict[Fields, int]:
    """Of the texts on which the examples agree."""
    pairs = set(zip(texts, targets.tolist(), strict=True))
    counts = Counter(text for text, _ in pairs)
    return {text: target for text, target in pairs if counts[text] == 1}


def with_known(logits: Tensor, texts: list[Fields], labels: dict[Fields, int]) -> Tensor:
    known = [labels.get(text, -1) for text in texts]
    if max(known) < 0:
        return logits
    chosen = torch.tensor(known, device=logits.device)[:, None] == torch.arange(logits.shape[1], device=logits.device)
    rest = logits.log_softmax(-1) + math.log(1 - CERTAINTY)
    sure = torch.where(chosen, (rest.exp() + CERTAINTY).log(), rest)
    return torch.where(chosen.any(1, keepdim=True), sure, logits)
