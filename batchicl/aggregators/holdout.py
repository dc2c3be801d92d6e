"""Class-balanced subsets of the examples that do not depend on their order, and leave-one-out on such a subset.

- An example's *turn* is its round-robin index: 0 for each class's first example by rank, 1 for its second, and so on.
- A held-out example's *partners* are the other examples that serve as its 1-shot demonstrations.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from batchicl.protocol import Examples, Query
from batchicl.utils.turns import take_turns

# The constants keep the cost of leave-one-out from growing with the examples. They are rough choices, not tuned.
# A holdout has this many queries, or one of each class if that is more.
HELD_OUT = 16
# About this many pairs of a held-out example and a partner are run.
PAIRS = 256
# With many classes, a held-out example still gets this many partners, though that exceeds `PAIRS`.
MIN_PARTNERS = 4


def balanced_turns(examples: Examples) -> dict[int, int]:
    """Map the index of each example that has weight to its turn, which is its round-robin index.

    The keys are sorted by turn, so every prefix of them is class-balanced.
    """
    classes = _classes(examples).tolist()
    weights = examples.weights.tolist()
    counted = [index for index in examples.ranks.argsort().tolist() if weights[index] > 0]
    return take_turns(counted, (classes[index] for index in counted))


def shares(weights: Tensor, classes: Tensor | None = None) -> Tensor:
    """Scale weights [..., examples] to sum to 1. Given `classes`, each class that is present gets an equal total."""
    if classes is not None:
        members = torch.nn.functional.one_hot(classes).to(weights)  # [examples, classes]
        class_totals = weights @ members
        weights = weights / class_totals[..., classes].clamp_min(1e-12)
    return weights / weights.sum(-1, keepdim=True)


def example_shares(examples: Examples, balance: bool, weights: Tensor | None = None) -> Tensor:
    """Scale the examples' own weights, or the given ones, to sum to 1. With `balance`, classes get equal totals."""
    if weights is None:
        weights = examples.weights
    return shares(weights, _classes(examples) if balance else None)


def without_copies(examples: Examples) -> tuple[list[int], Tensor]:
    """Return the indices of the distinct examples in class-balanced order, and the total weight of each one's copies.

    Copies are merged because, in leave-one-out, a copy would vouch for its twin.
    """
    keys = _copy_keys(examples)
    weights = examples.weights.tolist()
    first_with_key: dict[tuple[int, int], int] = {}
    totals = [0.0] * len(examples)
    for index in balanced_turns(examples):
        first = first_with_key.setdefault(keys[index], index)
        totals[first] += weights[index]
    merged = replace(examples, weights=torch.tensor(totals).to(examples.weights))
    distinct = list(balanced_turns(merged))
    return distinct, merged.weights[distinct]


def distinct_rows(examples: Examples) -> list[int]:
    """Return each example's row among the distinct ones of `without_copies`, or -1 if no copy of it has weight."""
    keys = _copy_keys(examples)
    distinct, _ = without_copies(examples)
    row_of = {keys[example]: row for row, example in enumerate(distinct)}
    return [row_of.get(key, -1) for key in keys]


def held_out_limit(examples: Examples) -> int:
    """Return the most examples that a `Holdout` takes as queries."""
    return max(HELD_OUT, examples.num_classes or 0)


@dataclass(frozen=True)
class Holdout:
    """A holdout runs some examples as queries, each after a few demonstrations that stand in for all the examples."""

    queries: list[Query]
    targets: Tensor  # [held out]
    weights: Tensor  # [held out], class-balanced
    partners: list[int]
    partner_shares: Tensor  # [held out, partners], with 0 for a pair that is not to be run

    @classmethod
    def of(cls, examples: Examples, balance: bool) -> "Holdout | None":
        """Choose the queries and their partners. Return None if no example has a partner with another text."""
        order = torch.tensor(list(balanced_turns(examples)), device=examples.targets.device)
        limit = held_out_limit(examples)
        held = order[:limit]
        partners = order[: limit + 1]
        allowed = _allowed_pairs(examples, held, partners)
        has_partner = allowed.any(1)
        held = held[has_partner]
        if not len(held):
            return None
        classes = _classes(examples)
        partner_weights = allowed[has_partner] * examples.weights[partners]
        return cls(
            queries=[examples.queries[index] for index in held.tolist()],
            targets=examples.targets[held],
            weights=shares(examples.weights[held], classes[held]),
            partners=partners.tolist(),
            partner_shares=shares(partner_weights, classes[partners] if balance else None),
        )

    def label_bias(self, logits: Tensor) -> Tensor:
        """Return the label bias [classes]: each label's mean log-probability over the class-balanced queries."""
        return self.weights @ logits.log_softmax(-1)

    def loss(self, logits: Tensor, smoothing: float = 0.0) -> float:
        """Return the class-balanced cross-entropy of the queries' logits [held out, candidates]."""
        losses = torch.nn.functional.cross_entropy(logits, self.targets, reduction="none", label_smoothing=smoothing)
        return float(self.weights @ losses.detach())


def _allowed_pairs(examples: Examples, held: Tensor, partners: Tensor) -> Tensor:
    """Return a boolean mask [held out, partners] of the pairs to run. No example meets a copy of its own text."""
    classes = _classes(examples)
    allowed = examples.text_ids[held, None] != examples.text_ids[partners]
    same_class = classes[held, None] == classes[partners]
    if examples.num_classes and not (allowed & same_class).any(1).all():
        # Some query has no demonstration of its own class. Its label would score lower than the others' do, and that
        # would be mistaken for label bias. To treat all alike, no query gets a demonstration of its own class.
        allowed &= ~same_class
    # With many classes, each example takes only the few partners that follow it, wrapping round at the end.
    offsets = torch.arange(len(partners)) - torch.arange(len(held))[:, None]
    distances = offsets.to(allowed.device) % len(partners)
    return allowed & (distances <= max(MIN_PARTNERS, PAIRS // len(held)))


def _classes(examples: Examples) -> Tensor:
    """Return each example's class [examples]. In generation, all examples count as one class."""
    return examples.targets if examples.num_classes else torch.zeros_like(examples.targets)


def _copy_keys(examples: Examples) -> list[tuple[int, int]]:
    """Return a key for each example that is equal for copies, which have the same text and the same target."""
    return list(zip(examples.text_ids.tolist(), examples.targets.tolist(), strict=True))
