"""What the reader learns from unlabelled texts, and what a save keeps in their place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from batchicl.aggregators.reader.em import MAX_EXAMPLES, MixtureProblem
from batchicl.aggregators.reader.features import Features, Featuriser, LabelledFeatures
from batchicl.aggregators.reader.head import Head
from batchicl.aggregators.reader.mixture import Mixture, choose_weight, fit_mixture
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

TEXTS_AT_ONCE = 128
FOLDS = 4

FitHead = Callable[[LabelledFeatures], tuple[Head, Tensor]]
HeldOutScores = Mapping[int, Tensor]
"""By the `text_number` of an example's text: its scores [classes] from a mixture that knew nothing of its label."""


@dataclass(frozen=True)
class FittedMixture:
    """The mixture of one fit, with the means to judge it on the examples."""

    rule: Mixture
    weight: float
    find_held_out: Callable[[], HeldOutScores]
    """It is no closure, so that a fitted model can be pickled."""

    @cached_property
    def held_out(self) -> HeldOutScores:
        """These take a few more fits, so they are made only for a save or a report."""
        return self.find_held_out()

    def added_to(self, head: Head) -> Head:
        return replace(head, mixture=self.rule, mixture_weight=self.weight)

    def blend_held_out(self, logits: Tensor, texts: Sequence[Fields]) -> Tensor:
        """Add the mixture to the `logits` [examples, classes] of held-out examples, where it has scores for them."""
        rows = [
            self.rule.blend(row, self.held_out[key], self.weight) if key in self.held_out else row
            for row, key in zip(logits, map(text_number, texts), strict=True)
        ]
        return torch.stack(rows)

    def as_tensors(self) -> dict[str, Tensor]:
        tensors = {f"mixture.{number}": part for number, part in enumerate(self.rule)}
        if self.held_out:
            tensors["held_out.keys"] = torch.tensor([*self.held_out])
            tensors["held_out.scores"] = torch.stack([*self.held_out.values()])
        return tensors

    @classmethod
    def from_tensors(cls, saved: Mapping[str, Tensor], labelled: LabelledFeatures) -> "FittedMixture | None":
        parts = [part for name, part in sorted(saved.items()) if name.startswith("mixture.")]
        if not (parts and (rule := Mixture(*parts)).serves(labelled.features)):
            return None
        held_out = {}
        if "held_out.keys" in saved:
            present = set(map(text_number, labelled.features.texts))  # nothing may stay of an example that was removed
            pairs = zip(saved["held_out.keys"].tolist(), saved["held_out.scores"], strict=True)
            held_out = {key: scores for key, scores in pairs if key in present}
        return cls(rule, rule.weight_beside(labelled), held_out.copy)

    @classmethod
    @torch.no_grad()
    def fit(cls, texts: Features, labelled: LabelledFeatures, head: Head, fit_head: FitHead) -> "FittedMixture | None":
        """Fit it from the answers of the `head`. `fit_head` makes another head from a part of the examples."""
        subspaces = Subspaces.fit(texts, labelled)
        problem = MixtureProblem.of(subspaces, head.logits(texts), labelled)
        if not (weight := choose_weight(problem, labelled)):
            return None
        rule = fit_mixture(problem, subspaces, texts, weight)
        return cls(rule, rule.weight_beside(labelled), partial(_cross_fit, subspaces, texts, labelled, fit_head))


def read_unlabelled(
    lm: LM, featuriser: Featuriser, head: Head, passages: PassageSelector | None, examples: Examples
) -> Features:
    """Read the part of each unlabelled text that decides its answer. There must be at least one text."""
    cache = lm.cache or FeatureCache()
    lm = lm.with_cache(cache)  # which keeps these texts' features out of any save

    def score(parts: Sequence[Fields]) -> Scores:
        return Scores(head.logits(featuriser.of_texts(lm, parts)).detach().cpu().numpy())

    texts = [query.fields for query in examples.unlabelled]
    texts = texts[: count_for(len(texts), featuriser.passes)]
    parts = []
    with progress_bar(len(texts), "Reading unlabelled texts", "text", enabled=lm.progress) as bar:
        for batch in (texts[at : at + TEXTS_AT_ONCE] for at in range(0, len(texts), TEXTS_AT_ONCE)):
            parts.append(featuriser.of_texts(lm, passages.best(batch, score, cache) if passages else batch))
            bar.update(len(batch))
    return Features.join(parts)


@torch.no_grad()
def _cross_fit(subspaces: Subspaces, texts: Features, labelled: LabelledFeatures, fit_head: FitHead) -> HeldOutScores:
    """Score each fold of the examples by a head and a mixture that are both fitted without it.

    Refitting the mixture alone is not enough. The head passes an example's label on to the texts near it, and those
    would pass it back: on tuning tasks, that overstates the accuracy by about 15 points.
    """
    labelled = labelled.take(list(range(min(len(labelled.targets), MAX_EXAMPLES))))
    truth = labelled.truth
    classes = truth.argmax(1).tolist()
    groups = sorted(group_near_copies(labelled.features.texts), key=lambda rows: classes[rows[0]])  # which stratifies
    found: dict[int, Tensor] = {}
    for fold in range(FOLDS):
        is_held = torch.zeros(len(truth), dtype=torch.bool, device=truth.device)
        is_held[[row for rows in groups[fold::FOLDS] for row in rows]] = True
        if not labelled.multilabel:  # every class must keep an example
            is_held &= (truth[~is_held].sum(0) > 0)[labelled.targets]
        held, kept = (mask.nonzero()[:, 0].tolist() for mask in (is_held, ~is_held))
        if not held or len(kept) < 2:
            continue
        features = labelled.features[held]
        others = labelled.take(kept)
        problem = MixtureProblem.of(subspaces, fit_head(others)[0].logits(texts), others)
        scores = fit_mixture(problem, subspaces, texts, weight=1.0).scores(features)
        found |= dict(zip(map(text_number, features.texts), scores, strict=True))
    return found
