"""Tasks of pairs, derived from a task of single texts. Labelled pairs are scarce."""

import random
from collections.abc import Callable

from batchicl.data.tasks import Rows, TaskData

PAIRS = 240
MAX_WORDS = 24

Words = list[str]
Derivation = Callable[[list[list[Words]], bool, random.Random], tuple[Words, Words]]
"""From the texts of each class, a pair for which the answer is yes or no."""


def _same_class(classes: list[list[Words]], yes: bool, chance: random.Random) -> tuple[Words, Words]:
    """Do the two texts belong to the same category?"""
    same, other = chance.sample(classes, 2)
    first, second = chance.sample(same, 2)
    return first, second if yes else chance.choice(other)


def _faithful(classes: list[list[Words]], yes: bool, chance: random.Random) -> tuple[Words, Words]:
    """Does the second text keep to what the first says?"""
    first, other = chance.sample(chance.choice(classes), 2)
    dropped, replaced = chance.uniform(0, 0.5), chance.uniform(0, 0.35) if yes else chance.uniform(0.15, 0.7)
    kept = [word for word in first if chance.random() > dropped] or first
    return first, [chance.choice(other) if chance.random() < replaced else word for word in kept]


def _continues(classes: list[list[Words]], yes: bool, chance: random.Random) -> tuple[Words, Words]:
    """Does the second text go on from the first?"""
    first, other = (chance.choice(chance.choice(classes)) for _ in range(2))
    second = first if yes else other
    return first[: len(first) * 3 // 5 + 1], second[len(second) * 2 // 5 :]


_DERIVATIONS: list[Derivation | None] = [_same_class, _faithful, None, _continues]


def derived_pairs(task: TaskData, number: int) -> TaskData:
    """`number` chooses the kind. In one kind the task stays as it is, beside a second field that tells nothing."""
    chance, derivation = random.Random(f"{task.name} {number}"), _DERIVATIONS[number % len(_DERIVATIONS)]
    groups = {
        label: [" ".join(text.values()).split()[:MAX_WORDS] for text in rows.texts]
        for label, rows in task.grouped(task.train, chance).items()
        if len(rows) > 1
    }
    classes, pairs, labels = list(groups.values()), [], []
    for count in range(PAIRS):
        if derivation:
            pairs.append(derivation(classes, bool(count % 2), chance))
            labels.append("yes" if count % 2 else "no")
        else:
            labels.append(list(groups)[count % min(len(groups), 4)])
            pairs.append((chance.choice(chance.choice(classes))[:4], chance.choice(groups[labels[-1]])))
    texts = [{"first": " ".join(first), "second": " ".join(second)} for first, second in pairs]
    instruction = derivation.__doc__ if derivation else task.instruction
    return TaskData(f"{task.name} pairs {number}", task.kind, instruction, None, Rows(texts, labels), Rows([], []))
