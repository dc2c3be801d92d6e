"""Changes to an episode's features that make some views useless, so that the best view differs between episodes."""

import random
from dataclasses import replace

import torch
from torch import Tensor

from batchicl.aggregators.reader.features import BANDS, Features

# The constants are rough choices, not tuned. Two numbers are a range to draw from.
# The LM's scores for meaningless labels are noise with this standard deviation.
MEANINGLESS_SCORE_NOISE = 0.2
# A class has this many codes, each of this many random bits, and this share of the texts gets one of its class's codes.
CODES_PER_CLASS = (1, 2)
CODE_BITS = 24
CODED_SHARE = (0.4, 1)
# Blurring turns a feature towards another row's by this share of a right angle.
BLUR_STRENGTH = (0.4, 1)
# The lower bands of depth end at a band in this range.
LAST_LOWER_BAND = (4, 6)
# Where some of the LM's states are blurred, the encoder's embeddings are blurred too with this probability.
ENCODER_BLURRED_TOO = 0.5
# The LM's label scores follow misleading wordings by this share.
MISLED_SHARE = (0.5, 1)


def without_encoder(features: Features) -> Features:
    """Return the features as they would be without a sentence encoder."""
    return replace(features, embeddings=features.embeddings[..., :0])


def meaningless_wordings(features: Features, wordings: Features, noise: torch.Generator) -> tuple[Features, Features]:
    """Return the rows' and the wordings' features as if the labels meant nothing, like 0, 1 and 2."""
    scores = MEANINGLESS_SCORE_NOISE * torch.randn(len(features), 1, len(wordings), generator=noise)
    states = _shuffle_dimensions(wordings.states, noise)
    embeddings = _shuffle_dimensions(wordings.embeddings, noise)
    texts = [(f"#{number}",) * len(text) for number, text in enumerate(wordings.texts)]
    new_wordings = replace(wordings, texts=texts, states=states, embeddings=embeddings)
    return replace(features, label_scores=scores.expand(-1, 2, -1)), new_wordings


def misleading_wordings(features: Features, wordings: Features, chance: random.Random) -> tuple[Features, Features]:
    """Give up to two thirds of the classes one another's wording, as when the LM misreads a label."""
    order = list(range(len(wordings)))
    most_moved = max(2, len(order) * 2 // 3)
    moved = chance.sample(order, chance.randint(2, most_moved))
    for here, there in zip(moved, [*moved[1:], moved[0]], strict=True):
        order[here] = there
    scores = features.label_scores
    misled_scores = scores.lerp(scores[..., order], chance.uniform(*MISLED_SHARE))
    return replace(features, label_scores=misled_scores), wordings[order]


def plant_codes(features: Features, targets: Tensor, chance: random.Random) -> Features:
    """Append to many texts a code that tells their class, and that neither the LM nor the encoder has seen."""
    codes_by_class = []
    for _ in range(int(targets.max()) + 1):
        count = chance.randint(*CODES_PER_CLASS)
        codes_by_class.append([f"{chance.getrandbits(CODE_BITS):x}" for _ in range(count)])
    coded_share = chance.uniform(*CODED_SHARE)
    texts = []
    for text, target in zip(features.texts, targets.tolist(), strict=True):
        if chance.random() < coded_share:
            code = chance.choice(codes_by_class[target])
            text = (*text[:-1], f"{text[-1]} {code}")
        texts.append(text)
    return replace(features, texts=texts)


def blur(features: Features, chance: random.Random, noise: torch.Generator, whole_lm: bool = False) -> Features:
    """Mix some features with those of other rows: a range of depths, one pooling, all states, or the encoder's."""
    other_rows = torch.randperm(len(features), generator=noise)
    strength = chance.uniform(*BLUR_STRENGTH)

    def mix(tensor: Tensor, mask: Tensor) -> Tensor:
        mean = tensor.mean(0)
        angles = mask * strength * torch.pi / 2
        return mean + angles.cos() * (tensor - mean) + angles.sin() * (tensor[other_rows] - mean)

    state_mask = _choose_states(chance, whole_lm)
    blurs_encoder = not state_mask.any() or chance.random() < ENCODER_BLURRED_TOO
    return replace(
        features,
        states=mix(features.states, state_mask[..., None]),
        label_scores=mix(features.label_scores, state_mask[0, -1]),  # They come from the last block at the cue.
        embeddings=mix(features.embeddings, torch.tensor(float(blurs_encoder))),
    )


def _choose_states(chance: random.Random, whole_lm: bool) -> Tensor:
    """Return a mask [poolings, bands + 1] with 1 for each of the LM's states that is to be blurred."""
    band = torch.arange(BANDS + 1).expand(2, -1)
    is_upper = band > chance.randint(*LAST_LOWER_BAND)
    is_at_cue = torch.arange(2)[:, None].expand(-1, BANDS + 1) == 0
    everything = torch.ones_like(is_upper)
    masks = [everything]
    if not whole_lm:
        masks += [is_upper, ~is_upper, is_at_cue, ~is_at_cue, ~everything]
    return chance.choice(masks).float()


def _shuffle_dimensions(vectors: Tensor, noise: torch.Generator) -> Tensor:
    return vectors[..., torch.randperm(vectors.shape[-1], generator=noise)]
