"""Made-up training data for the reader: synthetic tasks, tasks of pairs derived from others, and varied views."""

import random
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from batchicl.aggregators.reader.features import BANDS, STATE_SHAPE, Features
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.train.on_latents.banks import FeatureSet

CONCEPTS, HIDDEN = 16, 64
ROWS_PER_CLASS = 24


def synthetic_bank(seed: str) -> FeatureSet:
    """Labels are a noisy linear function of a hidden concept vector, which each state shows more or less clearly."""
    generator = torch.Generator().manual_seed(random.Random(seed).getrandbits(32))

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    classes = int(2 * 8 ** uniform())
    directions = torch.nn.functional.normalize(normal(classes, CONCEPTS), dim=-1)
    targets = torch.arange(classes).repeat(ROWS_PER_CLASS)
    # Gaussian classes of equal covariance, for which the true posterior is a logistic regression.
    concepts = (1 + 3 * uniform()) * directions[targets] + normal(len(targets), CONCEPTS)
    clarity = uniform(STATE_SHAPE[0], 1, 1) * uniform(*STATE_SHAPE, 1)
    mixing = normal(*STATE_SHAPE, HIDDEN, CONCEPTS) / CONCEPTS**0.5

    def states(vectors: Tensor) -> Tensor:
        return clarity * torch.einsum("pbhc,rc->rpbh", mixing, vectors) + 0.5 * normal(
            len(vectors), *STATE_SHAPE, HIDDEN
        )

    opinion = uniform() * concepts @ directions.T + normal(len(targets), classes) + normal(classes)
    label_scores = 0.5 * opinion[:, None] + 0.1 * normal(len(targets), 2, classes)
    wordings = states(3 * uniform() * directions + normal(classes, CONCEPTS))
    shown = torch.zeros_like(targets, dtype=torch.bool)
    return FeatureSet(
        _features(states(concepts), label_scores), targets, shown, _features(wordings, label_scores[:classes])
    )


def _features(states: Tensor, label_scores: Tensor) -> Features:
    """Of empty texts, and with no encoder."""
    return Features([("",)] * len(states), states, label_scores, states[:, :0], torch.empty(len(states), 1, 0))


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
    dropped = chance.uniform(0, 0.5)
    replaced = chance.uniform(0, 0.35) if yes else chance.uniform(0.15, 0.7)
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
    chance = random.Random(f"{task.name} {number}")
    derivation = _DERIVATIONS[number % len(_DERIVATIONS)]
    groups = {
        label: [" ".join(text.values()).split()[:MAX_WORDS] for text in rows.texts]
        for label, rows in task.grouped(task.train, chance).items()
        if len(rows) > 1
    }
    classes = list(groups.values())
    pairs = []
    labels = []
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


def without_encoder(features: Features) -> Features:
    return replace(features, embeddings=features.embeddings[..., :0])


def meaningless(features: Features, wordings: Features, noise: torch.Generator) -> tuple[Features, Features]:
    """As with the labels 0, 1, 2."""
    scores = 0.2 * torch.randn(len(features), 1, len(wordings), generator=noise).expand(-1, 2, -1)
    states, embeddings = (
        part[..., torch.randperm(part.shape[-1], generator=noise)] for part in (wordings.states, wordings.embeddings)
    )
    texts = [(f"#{number}",) * len(text) for number, text in enumerate(wordings.texts)]
    return replace(features, label_scores=scores), replace(wordings, texts=texts, states=states, embeddings=embeddings)


def plant_codes(features: Features, targets: Tensor, chance: random.Random) -> Features:
    """Many texts get a code that tells of their class, and that neither the LM nor the encoder has seen."""
    codes = [
        [f"{chance.getrandbits(24):x}" for _ in range(chance.randint(1, 2))] for _ in range(int(targets.max()) + 1)
    ]
    share = chance.uniform(0.4, 1)
    rows = zip(features.texts, targets.tolist(), strict=True)
    texts = [
        (*text[:-1], f"{text[-1]} {chance.choice(codes[target])}") if chance.random() < share else text
        for text, target in rows
    ]
    return replace(features, texts=texts)


def blur(features: Features, chance: random.Random, noise: torch.Generator, whole_lm: bool = False) -> Features:
    """Some features are mixed with those of other rows: a range of depths, a pooling, or the encoder's."""
    others = torch.randperm(len(features), generator=noise)
    strength = chance.uniform(0.4, 1)

    def mixed(tensor: Tensor, angles: Tensor) -> Tensor:
        mean = tensor.mean(0)
        angles = angles * strength * torch.pi / 2
        return mean + angles.cos() * (tensor - mean) + angles.sin() * (tensor[others] - mean)

    depth = torch.arange(BANDS + 1).expand(2, -1)
    cut = chance.randint(4, 6)
    pooling = torch.arange(2)[:, None].expand(-1, BANDS + 1)
    parts = [depth >= 0] if whole_lm else [depth >= 0, depth > cut, depth <= cut, pooling == 0, pooling == 1, depth < 0]
    where = chance.choice(parts).float()
    return replace(
        features,
        states=mixed(features.states, where[..., None]),
        label_scores=mixed(features.label_scores, where[0, -1]),
        embeddings=mixed(features.embeddings, torch.tensor(float(not where.any() or chance.random() < 0.5))),
    )


def misleading(features: Features, wordings: Features, chance: random.Random) -> tuple[Features, Features]:
    """Some classes have one another's wording, as when the LM takes a label to mean something else."""
    order = list(range(len(wordings)))
    moved = chance.sample(order, chance.randint(2, max(2, len(order) * 2 // 3)))
    for here, there in zip(moved, [*moved[1:], moved[0]], strict=True):
        order[here] = there
    scores = features.label_scores
    share = chance.uniform(0.5, 1)
    return replace(features, label_scores=scores.lerp(scores[..., order], share)), wordings[order]
