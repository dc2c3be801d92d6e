"""The steps by which the reader learns from unlabelled texts: reading them, fitting the mixture, and judging it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from batchicl.aggregators.reader.em import MAX_EXAMPLES, MixtureProblem
from batchicl.aggregators.reader.features import Features, Featuriser, LabelledFeatures
from batchicl.aggregators.reader.head import FitHead, Head
from batchicl.aggregators.reader.mixture import FittedMixture, HeldOutScores, MixtureRule, choose_weight
from batchicl.aggregators.reader.subspaces import Subspaces
from batchicl.prediction.passages import PassageSelector
from batchicl.prediction.predictions import Scores
from batchicl.protocol import LM, Examples
from batchicl.task.copies import group_near_copies
from batchicl.task.template import Fields
from batchicl.task.unlabelled import count_for
from batchicl.utils.feature_cache import FeatureCache
from batchicl.utils.hashing import text_number
from batchicl.utils.progress import progress_bar

# The constants are rough choices, not tuned.
# Unlabelled texts are read in batches of this many, between which the progress bar moves.
TEXTS_AT_ONCE = 128
# The mixture is judged on this many folds of the examples, each of which costs a head and a mixture.
FOLDS = 4


def read_unlabelled(
    lm: LM, featuriser: Featuriser, head: Head, passages: PassageSelector | None, examples: Examples
) -> Features:
    """Read the part of each unlabelled text that decides its answer. There must be at least one text."""
    cache = lm.cache or FeatureCache()
    lm = lm.with_cache(cache)  # this keeps the texts' features out of any save

    def score(parts: Sequence[Fields]) -> Scores:
        return Scores(head.logits(featuriser.of_texts(lm, parts)).detach().cpu().numpy())

    count = count_for(len(examples.unlabelled), featuriser.passes)
    texts = [query.fields for query in examples.unlabelled[:count]]
    features = []
    with progress_bar(len(texts), "Reading unlabelled texts", "text", enabled=lm.progress) as bar:
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            batch = texts[start : start + TEXTS_AT_ONCE]
            deciding_parts = passages.best(batch, score, cache) if passages else batch
            features.append(featuriser.of_texts(lm, deciding_parts))
            bar.update(len(batch))
    return Features.join(features)


@torch.no_grad()
def fit_mixture(texts: Features, labelled: LabelledFeatures, head: Head, fit_head: FitHead) -> FittedMixture | None:
    """Fit a mixture to unlabelled texts, starting from the head's answers. Return None if it would have no weight.

    `fit_head` makes another head from a part of the examples, for when the mixture is judged.
    """
    subspaces = Subspaces.fit(texts, labelled)
    problem = MixtureProblem.of(subspaces, head.logits(texts), labelled)
    weight = choose_weight(problem, labelled)
    if not weight:
        return None
    rule = MixtureRule.fit(problem, subspaces, texts, weight)
    find_held_out = partial(_cross_fit, subspaces, texts, labelled, fit_head)
    return FittedMixture(rule, rule.weight_beside(labelled), find_held_out)


@torch.no_grad()
def _cross_fit(subspaces: Subspaces, texts: Features, labelled: LabelledFeatures, fit_head: FitHead) -> HeldOutScores:
    """Score each fold of the examples by a head and a mixture that are both fitted without it.

    Refitting the mixture alone is not enough. The head passes an example's label on to the texts near it, and those
    would pass it back: on tuning tasks, that overstates the accuracy by about 15 points.
    """
    labelled = labelled.take(list(range(min(len(labelled.targets), MAX_EXAMPLES))))
    scores_by_text: dict[int, Tensor] = {}
    for held, kept in _folds(labelled):
        others = labelled.take(kept)
        head, _ = fit_head(others)
        problem = MixtureProblem.of(subspaces, head.logits(texts), others)
        rule = MixtureRule.fit(problem, subspaces, texts, weight=1.0)
        features = labelled.features[held]
        scores_by_text.update(zip(map(text_number, features.texts), rule.scores(features), strict=True))
    return scores_by_text


def _folds(labelled: LabelledFeatures) -> list[tuple[list[int], list[int]]]:
    """Return the rows to hold out and the rows to keep, for each usable fold. Near copies stay together."""
    truth = labelled.truth
    classes = truth.argmax(1).tolist()
    # Dealing out groups that are sorted by class stratifies the folds.
    groups = sorted(group_near_copies(labelled.features.texts), key=lambda rows: classes[rows[0]])
    folds = []
    for fold in range(FOLDS):
        is_held = torch.zeros(len(truth), dtype=torch.bool, device=truth.device)
        is_held[[row for rows in groups[fold::FOLDS] for row in rows]] = True
        if not labelled.multilabel:
            class_keeps_an_example = truth[~is_held].sum(0) > 0
            is_held &= class_keeps_an_example[labelled.targets]
        held = is_held.nonzero()[:, 0].tolist()
        kept = (~is_held).nonzero()[:, 0].tolist()
        if held and len(kept) >= 2:
            folds.append((held, kept))
    return folds
