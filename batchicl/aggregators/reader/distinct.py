"""The examples as the reader counts them: without copies, and in balanced order."""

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

Known = dict[Fields, list[int]]
"""The texts that get their example's labels."""


def feature_rows(examples: Examples) -> list[int]:
    """Where each example is in a state's `features` and `scores`. One without weight is nowhere, and gets -1."""
    keys = _keys(examples)
    row_of = {keys[example]: row for row, example in enumerate(without_copies(examples)[0])}
    return [row_of.get(key, -1) for key in keys]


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


def agreed_labels(texts: Sequence[Fields], targets: Tensor) -> Known:
    """Of the distinct examples' texts on which they agree. `targets` may be label sets."""
    counts, rows = Counter(texts), targets.tolist()
    labels = [[row] if isinstance(row, int) else [at for at, given in enumerate(row) if given] for row in rows]
    return {text: own for text, own in zip(texts, labels, strict=True) if counts[text] == 1}


def with_known(logits: Tensor, texts: list[Fields], known: Known, multilabel: bool) -> Tensor:
    if not (rows := [row for row, text in enumerate(texts) if text in known]):
        return logits
    truth = torch.full(logits.shape, -1.0)
    for row in rows:
        truth[row] = 0
        truth[row, known[texts[row]]] = 1
    truth = truth.to(logits)
    own = logits.sigmoid() if multilabel else logits.softmax(-1)
    sure = (CERTAINTY * truth + (1 - CERTAINTY) * own).clamp(1e-30, 1 - 1e-6)
    return torch.where(truth < 0, logits, sure.logit() if multilabel else sure.log())
