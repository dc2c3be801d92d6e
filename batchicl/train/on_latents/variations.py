"""New tasks from a bank, at no cost in the LM. In each, other views are the reliable ones."""

import random
from dataclasses import replace

import torch
from torch import Tensor

from batchicl.aggregators.reader.features import BANDS, Features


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


def planted(features: Features, targets: Tensor, chance: random.Random) -> Features:
    """Many texts get a code that tells of their class, and that neither the LM nor the encoder has seen."""
    codes = [
        [f"{chance.getrandbits(24):x}" for _ in range(chance.randint(1, 2))] for _ in range(int(targets.max()) + 1)
    ]
    share, rows = chance.uniform(0.4, 1), zip(features.texts, targets.tolist(), strict=True)
    texts = [
        (*text[:-1], f"{text[-1]} {chance.choice(codes[target])}") if chance.random() < share else text
        for text, target in rows
    ]
    return replace(features, texts=texts)


def blurred(features: Features, chance: random.Random, noise: torch.Generator, whole_lm: bool = False) -> Features:
    """Some features are mixed with those of other rows: a range of depths, a pooling, or the encoder's."""
    others, strength = torch.randperm(len(features), generator=noise), chance.uniform(0.4, 1)

    def mixed(tensor: Tensor, angles: Tensor) -> Tensor:
        mean, angles = tensor.mean(0), angles * strength * torch.pi / 2
        return mean + angles.cos() * (tensor - mean) + angles.sin() * (tensor[others] - mean)

    depth, cut = torch.arange(BANDS + 1).expand(2, -1), chance.randint(4, 6)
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
    scores, share = features.label_scores, chance.uniform(0.5, 1)
    return replace(features, label_scores=scores.lerp(scores[..., order], share)), wordings[order]
