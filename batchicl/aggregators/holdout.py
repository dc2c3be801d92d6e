"""Class-balanced parts of the examples that do not depend on their order, and leave-one-out on those."""

from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchicl.protocol import Examples, Query

HELD_OUT = 16
PAIRS = 256
MIN_PARTNERS = 4


def balanced_turns(examples: Examples) -> dict[int, int]:
    """The examples with weight, each with its place in its class. Every prefix of the keys is class-balanced."""
    groups = _groups(examples).tolist()
    weights = examples.weights.tolist()
    seen: Counter[int] = Counter()
    turns = {}
    for index in examples.ranks.argsort().tolist():
        if weights[index] > 0:
            turns[index] = seen[groups[index]]
            seen[groups[index]] += 1
    return dict(sorted(turns.items(), key=lambda item: item[1]))


def shares(weights: Tensor, classes: Tensor | None = None) -> Tensor:
    """Weights [..., examples] scaled to sum to 1, with an equal total for each of `classes` that is present."""
    if classes is not None:
        members = torch.nn.functional.one_hot(classes).to(weights)  # [examples, classes]
        weights = weights / (weights @ members)[..., classes].clamp_min(1e-12)
    return weights / weights.sum(-1, keepdim=True)


def example_shares(examples: Examples, balance: bool, weights: Tensor | None = None) -> Tensor:
    return shares(examples.weights if weights is None else weights, _groups(examples) if balance else None)


@dataclass(frozen=True)
class Holdout:
    """Some examples as queries, each with partners that stand in for the full set of examples."""

    queries: list[Query]
    targets: Tensor  # [held out]
    weights: Tensor  # [held out], class-balanced
    partners: list[int]
    partner_shares: Tensor  # [held out, partners], with 0 for a pair that is not to be run

    @classmethod
    def of(cls, examples: Examples, balance: bool) -> "Holdout | None":
        """None if no example has a partner with another text."""
        order = torch.tensor(list(balanced_turns(examples)), device=examples.targets.device)
        groups = _groups(examples)
        held = order[: max(HELD_OUT, examples.num_classes or 0)]
        pool = order[: max(HELD_OUT, examples.num_classes or 0) + 1]
        allowed = examples.text_ids[held, None] != examples.text_ids[pool]
        same_class = groups[held, None] == groups[pool]
        if examples.num_classes and not (allowed & same_class).any(1).all():
            # One example would miss its own class while others have theirs, which would pass for a label bias.
            allowed &= ~same_class
        # With many classes, each example takes its own short run of the partners.
        distance = (torch.arange(len(pool)) - torch.arange(len(held))[:, None]).to(allowed.device) % len(pool)
        allowed &= distance <= max(MIN_PARTNERS, PAIRS // len(held))
        held = held[allowed.any(1)]
        allowed = allowed[allowed.any(1)]
        if not len(held):
            return None
        return cls(
            queries=[examples.queries[index] for index in held.tolist()],
            targets=examples.targets[held],
            weights=shares(examples.weights[held], groups[held]),
            partners=pool.tolist(),
            partner_shares=shares(allowed * examples.weights[pool], groups[pool] if balance else None),
        )

    def label_bias(self, logits: Tensor) -> Tensor:
        """[classes] How much the LM favours each label over texts of all classes alike."""
        return self.weights @ logits.log_softmax(-1)

    def loss(self, logits: Tensor, smoothing: float = 0.0) -> float:
        losses = torch.nn.functional.cross_entropy(logits, self.targets, reduction="none", label_smoothing=smoothing)
        return float(self.weights @ losses.detach())


def _groups(examples: Examples) -> Tensor:
    return examples.targets if examples.num_classes else torch.zeros_like(examples.targets)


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


def distinct_rows(examples: Examples) -> list[int]:
    """Where each example is among those of `without_copies`. One without weight is nowhere, and gets -1."""
    keys = _keys(examples)
    row_of = {keys[example]: row for row, example in enumerate(without_copies(examples)[0])}
    return [row_of.get(key, -1) for key in keys]


def _keys(examples: Examples) -> list[tuple[int, int]]:
    return list(zip(examples.text_ids.tolist(), examples.targets.tolist(), strict=True))
