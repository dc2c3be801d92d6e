"""Tasks of pairs of texts, which are derived from tasks of single texts to give the reader more to train on."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData

# The constants are rough choices, not tuned. Two numbers are a range to draw from.
# A derived task has this many rows, whose texts are cut to this many words.
PAIRS = 240
MAX_WORDS = 24
# A retelling drops this share of a text's words. It replaces a share of the rest, which is larger if it is unfaithful.
DROPPED_SHARE = (0, 0.5)
REPLACED_IF_FAITHFUL = (0, 0.35)
REPLACED_IF_UNFAITHFUL = (0.15, 0.7)
# A task with an irrelevant field keeps at most this many classes, and that field has at most this many words.
MAX_CLASSES_WITH_IRRELEVANT_FIELD = 4
IRRELEVANT_WORDS = 4

Words = list[str]
Pair = tuple[Words, Words]


class _Question(NamedTuple):
    """A yes-or-no question about a pair, with a function that makes a pair with a given answer from classes' texts."""

    instruction: str
    make_pair: Callable[[list[list[Words]], bool, random.Random], Pair]


def _same_class(classes: list[list[Words]], yes: bool, chance: random.Random) -> Pair:
    same, other = chance.sample(classes, 2)
    first, second = chance.sample(same, 2)
    if not yes:
        second = chance.choice(other)
    return first, second


def _faithful(classes: list[list[Words]], yes: bool, chance: random.Random) -> Pair:
    first, other = chance.sample(chance.choice(classes), 2)
    dropped_share = chance.uniform(*DROPPED_SHARE)
    replaced_share = chance.uniform(*(REPLACED_IF_FAITHFUL if yes else REPLACED_IF_UNFAITHFUL))
    kept = [word for word in first if chance.random() > dropped_share]
    retold = [chance.choice(other) if chance.random() < replaced_share else word for word in kept or first]
    return first, retold


def _continues(classes: list[list[Words]], yes: bool, chance: random.Random) -> Pair:
    """Return the first three fifths of a text, and the last three fifths of the same text or of another."""
    first = chance.choice(chance.choice(classes))
    other = chance.choice(chance.choice(classes))
    second = first if yes else other
    return first[: len(first) * 3 // 5 + 1], second[len(second) * 2 // 5 :]


# Derived tasks take these kinds in turn. With None, the task stays as it is, beside a field that tells nothing.
_KINDS = [
    _Question("Do the two texts belong to the same category?", _same_class),
    _Question("Does the second text keep to what the first says?", _faithful),
    None,
    _Question("Does the second text go on from the first?", _continues),
]


def tasks_of_pairs(tasks: Sequence[TaskData], share: float, seed: int) -> list[TaskData]:
    """Derive a task of pairs from each task in a random share of those that have one field."""
    single = [task for task in tasks if len(task.train.texts[0]) == 1]
    chosen = random.Random(seed).sample(single, round(share * len(single)))
    return [_derive(task, seed + number) for number, task in enumerate(chosen)]


def _derive(task: TaskData, number: int) -> TaskData:
    """Derive a task of pairs, whose kind and seed depend on `number`."""
    chance = random.Random(f"{task.name} {number}")
    texts_by_label = {}
    for label, rows in task.grouped(task.train, chance).items():
        if len(rows) > 1:
            texts_by_label[label] = [" ".join(text.values()).split()[:MAX_WORDS] for text in rows.texts]

    question = _KINDS[number % len(_KINDS)]
    if question is None:
        instruction = task.instruction
        pairs, labels = _with_irrelevant_field(texts_by_label, chance)
    else:
        instruction = question.instruction
        classes = list(texts_by_label.values())
        labels = ["yes" if row % 2 else "no" for row in range(PAIRS)]
        pairs = [question.make_pair(classes, label == "yes", chance) for label in labels]
    texts = [{"first": " ".join(first), "second": " ".join(second)} for first, second in pairs]
    return TaskData(f"{task.name} pairs {number}", task.kind, instruction, None, Rows(texts, labels), Rows([], []))


def _with_irrelevant_field(texts_by_label: dict[Any, list[Words]], chance: random.Random) -> tuple[list[Pair], list]:
    """Return pairs and their labels, where the label is the second text's, and the first is a scrap of any text."""
    classes = list(texts_by_label.values())
    kept_labels = list(texts_by_label)[:MAX_CLASSES_WITH_IRRELEVANT_FIELD]
    labels = [kept_labels[row % len(kept_labels)] for row in range(PAIRS)]
    pairs = []
    for label in labels:
        irrelevant = chance.choice(chance.choice(classes))[:IRRELEVANT_WORDS]
        pairs.append((irrelevant, chance.choice(texts_by_label[label])))
    return pairs, labels
