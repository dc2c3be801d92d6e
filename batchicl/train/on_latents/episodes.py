"""The reader's episodes: a few examples and queries that are drawn from a bank, and reduced to the views' scores."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from batchicl.aggregators.reader.combiner import size_bias
from batchicl.aggregators.reader.ensemble import ProbeEnsemble
from batchicl.aggregators.reader.features import Features, LabelledFeatures
from batchicl.aggregators.reader.views import View
from batchicl.train.on_latents import corruptions
from batchicl.train.on_latents.banks import FeatureSet

# The constants are rough choices, not tuned.
# An episode has at most this many examples of a class, and this many queries in all.
MAX_SHOTS = 16
MAX_QUERIES = 48

# These are the shares of the training episodes with each complication that users' data has.
FEWER_CLASSES = 0.5
UNEQUAL_CLASSES = 0.2
WRONG_LABELS = 0.1
MEANINGLESS_WORDING = 0.1
MISLEADING_WORDING = 0.12
MERGED_CLASSES = 0.1
PLANTED_CODE = 0.05
BLURRED = 0.2
# An episode with fewer classes keeps at most this many.
MAX_FEWER_CLASSES = 8
# Merging leaves at most this many classes.
MAX_MERGED_CLASSES = 4
# In an episode with wrong labels, one example in this many gets a random label.
ONE_RELABELLED_IN = 5

# This share of all episodes does without the sentence encoder.
NO_ENCODER = 0.5
# This share of all episodes takes as examples first the rows that the LM was shown, as at inference.
SHOWN_FIRST = 0.4


class Episode(NamedTuple):
    """An episode holds each view's score for each class, for some examples and queries."""

    example_scores: Tensor
    """The tensor [examples, classes, views] has leave-one-out scores, with the classes' examples taking turns."""
    example_targets: Tensor
    query_scores: Tensor
    """The tensor has the shape [queries, classes, views]."""
    query_targets: Tensor

    @property
    def size_bias(self) -> Tensor:
        """Return the head start [classes] that the views give to the classes with more examples."""
        return size_bias(self.example_targets, torch.ones_like(self.example_targets, dtype=torch.float32))


class _Pick(NamedTuple):
    """A row of the bank that is in an episode. Sorted picks take the classes in turn."""

    turn: int
    row: int
    target: int


def sample_episode(views: Sequence[View], bank: FeatureSet, seed: str, complications: bool = True) -> Episode:
    """Draw an episode from a bank. With `complications`, it may get any of the faults that users' data has."""
    chance = random.Random(seed)

    def happens(share: float) -> bool:
        return complications and chance.random() < share

    classes = bank.targets[~bank.shown].unique().tolist()  # A rare class may have had no rows left for queries.
    if happens(FEWER_CLASSES):
        classes = chance.sample(classes, _log_uniform(chance, 2, min(len(classes), MAX_FEWER_CLASSES)))
    shots = _log_uniform(chance, 1 if complications else 2, MAX_SHOTS)
    examples, queries = _pick_rows(bank, classes, shots, happens(UNEQUAL_CLASSES), chance)
    if happens(WRONG_LABELS):
        _relabel_some(examples, len(classes), chance)

    picks = examples + queries
    targets = torch.tensor([pick.target for pick in picks])
    features = _keep_classes(bank.features[[pick.row for pick in picks]], classes)
    wordings = _keep_classes(bank.wordings[classes], classes)
    features, wordings, targets = _corrupt(features, wordings, targets, happens, chance)

    count = len(examples)
    labelled = LabelledFeatures(features[:count], targets[:count], torch.ones(count), wordings)
    probes, example_scores = ProbeEnsemble.fit(views, labelled)
    return Episode(example_scores, targets[:count], probes.score(features[count:]), targets[count:])


def _pick_rows(
    bank: FeatureSet, classes: list[int], shots: int, unequal: bool, chance: random.Random
) -> tuple[list[_Pick], list[_Pick]]:
    """Pick the examples and the queries. Each class gets `shots` examples or, if `unequal`, any number up to that."""
    shown_first = chance.random() < SHOWN_FIRST
    is_shown = bank.shown.tolist()
    examples = []
    queries = []
    for target, label in enumerate(classes):
        rows = (bank.targets == label).nonzero()[:, 0].tolist()
        chance.shuffle(rows)
        if shown_first:
            rows.sort(key=lambda row: not is_shown[row])
        # A shown row's label is in every example's context, so that row cannot be a query. One of the other rows
        # goes to the end, where it is sure to become a query.
        last_unshown = max(position for position, row in enumerate(rows) if not is_shown[row])
        rows.append(rows.pop(last_unshown))

        wanted = _log_uniform(chance, 1, shots) if unequal else shots
        count = max(1, min(wanted, len(rows) - 2))
        query_rows = [row for row in rows[count:] if not is_shown[row]]
        examples += [_Pick(turn, row, target) for turn, row in enumerate(rows[:count])]
        queries += [_Pick(turn, row, target) for turn, row in enumerate(query_rows)]
    return sorted(examples), sorted(queries)[:MAX_QUERIES]


def _relabel_some(examples: list[_Pick], class_count: int, chance: random.Random) -> None:
    """Give some examples a random class, in place. Each class keeps its first example."""
    candidates = range(class_count, len(examples))
    for index in chance.sample(candidates, len(candidates) // ONE_RELABELLED_IN):
        examples[index] = examples[index]._replace(target=chance.randrange(class_count))


def _corrupt(
    features: Features, wordings: Features, targets: Tensor, happens: Callable[[float], bool], chance: random.Random
) -> tuple[Features, Features, Tensor]:
    """Return the rows' features, the wordings' features and the targets, with the corruptions that happen to fall."""
    noise = torch.Generator().manual_seed(chance.getrandbits(32))
    class_count = len(wordings)
    if chance.random() < NO_ENCODER:
        features = corruptions.without_encoder(features)
        wordings = corruptions.without_encoder(wordings)

    has_code = happens(PLANTED_CODE)
    if has_code:
        features = corruptions.plant_codes(features, targets, chance)
    if has_code or happens(BLURRED):
        features = corruptions.blur(features, chance, noise, whole_lm=has_code)

    is_merged = class_count > 3 and happens(MERGED_CLASSES)
    if is_merged:
        merged_count = chance.randint(2, min(MAX_MERGED_CLASSES, class_count // 2))
        targets = targets % merged_count
        wordings = _keep_classes(wordings[:merged_count], list(range(merged_count)))
    if is_merged or happens(MEANINGLESS_WORDING):
        features, wordings = corruptions.meaningless_wordings(features, wordings, noise)
    elif class_count > 2 and happens(MISLEADING_WORDING):
        features, wordings = corruptions.misleading_wordings(features, wordings, chance)
    return features, wordings, targets


def _keep_classes(features: Features, classes: list[int]) -> Features:
    """Return the features in float32, with the label scores of only these classes."""
    features = Features(features.texts, *(tensor.float() for tensor in features.tensors))
    return replace(features, label_scores=features.label_scores[..., classes])


def _log_uniform(chance: random.Random, low: int, high: int) -> int:
    """Draw an integer from `low` to `high`, both included, whose logarithm is about uniform."""
    return int(math.exp(chance.uniform(math.log(low), math.log(high + 1))))
