"""Out-of-distribution (OOD) detection, which gives a text's scope: whether any class fits it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from batchicl.aggregators.holdout import shares
from batchicl.aggregators.probes import fit_dual
from batchicl.aggregators.reader.combiner import ViewCombiner
from batchicl.aggregators.reader.ensemble import ProbeEnsemble
from batchicl.aggregators.reader.features import Features, LabelledFeatures, at_cue
from batchicl.aggregators.reader.head import Head
from batchicl.utils import ngrams


class ScopeWeights(NamedTuple):
    """The log-odds that a text is in scope gain this many nats for each unit of each of `OODScorer.signals`."""

    top_score: float
    closeness_to_centre: float
    cosine_in_class: float
    encoder_cosine: float
    intercept: float
    """The intercept is the log-odds of a text that is just like the examples."""


# Both sets were fitted on two tasks with real off-topic rows, and on six whose off-topic rows were hidden classes or
# other tasks' texts.
WEIGHTS = ScopeWeights(top_score=0.32, closeness_to_centre=5.2, cosine_in_class=3.8, encoder_cosine=0.0, intercept=1.7)
WEIGHTS_WITH_ENCODER = ScopeWeights(
    top_score=0.15, closeness_to_centre=4.6, cosine_in_class=3.2, encoder_cosine=5.3, intercept=1.9
)

# The remaining constants are rough choices, not tuned.
# The distance from the examples' centre, and the cosines with the examples, are measured on these states.
DISTANCE_STATES = at_cue(5, 6, 7, 8)
COSINE_STATES = at_cue(5, 6, 7)
# With this few classes, any text suits one of them, so its distance says most. With more, that signal is faded.
FEW_CLASSES = 4
# The off-topic probe scores the examples at 1 and the off-topic texts at -1, under this ridge penalty.
PROBE_PENALTY = 1.0
# At this score, that probe leaves the log-odds as they are.
PROBE_MIDDLE = 0.25
# Each further unit of its score adds this many nats.
PROBE_WEIGHT = 3.0


class OffTopicProbe(NamedTuple):
    """The off-topic probe is a ridge regression that tells the examples from given off-topic texts.

    Its inputs are latents, characters and embeddings. It scores no classes, so it is not among the head's probes.
    """

    characters: ngrams.TfidfIndex
    points: Tensor  # [texts, width]
    dual_coef: Tensor  # [texts]

    @classmethod
    def fit(cls, probes: ProbeEnsemble, examples: Features, off_topic: Features) -> "OffTopicProbe":
        both = Features.join([examples, off_topic])
        characters = ngrams.TfidfIndex(both.texts, ngrams.characters)
        points = _points(probes, both)
        kernel = points.new_tensor(characters.cosines()) + points @ points.T + 1
        is_example = torch.arange(len(both), device=points.device) < len(examples)
        targets = 2.0 * is_example[:, None] - 1
        dual_coef, _ = fit_dual(kernel, targets, torch.full_like(targets[:, 0], PROBE_PENALTY))
        return cls(characters, points, dual_coef[:, 0])

    def __call__(self, probes: ProbeEnsemble, texts: Features) -> Tensor:
        """Return scores [texts], which are near 1 for a text like the examples and near -1 for an off-topic one."""
        by_characters = self.points.new_tensor(self.characters.cosines(texts.texts))
        kernel = by_characters + _points(probes, texts) @ self.points.T + 1
        return kernel @ self.dual_coef


@dataclass(frozen=True)
class OODScorer:
    """The scorer is a weighted sum of a few signals, each measured against its mean over the left-out examples."""

    probes: ProbeEnsemble
    combiner: ViewCombiner
    anchors: Features
    """The anchors are the texts that are known to be in scope: the examples, and then the classes' wordings."""
    classes: Tensor  # [anchors]
    baseline: Tensor | float = 0.0  # [signals]
    off_topic_probe: OffTopicProbe | None = None

    @classmethod
    def fit(cls, head: Head, labelled: LabelledFeatures, loo_scores: Tensor, off_topic: Features | None) -> "OODScorer":
        """Measure the signals' baseline on the examples, and fit a probe to any off-topic texts."""
        examples = labelled.features
        targets = labelled.targets
        wording_classes = torch.arange(len(labelled.wordings), device=targets.device)
        anchors = Features.join([examples, labelled.wordings])
        scorer = cls(head.probes, head.combiner, anchors, torch.cat([targets, wording_classes]))

        class_balanced = shares(torch.ones_like(targets).float(), targets)
        baseline = class_balanced @ scorer.signals(examples, loo_scores, are_examples=True)
        probe = OffTopicProbe.fit(head.probes, examples, off_topic) if off_topic else None
        return replace(scorer, baseline=baseline, off_topic_probe=probe)

    def __call__(self, texts: Features, scores: Tensor) -> Tensor:
        """Return the log-odds [texts] that each text is in scope, given the views' `scores` [texts, classes, views]."""
        *weights, intercept = WEIGHTS_WITH_ENCODER if texts.has_embeddings else WEIGHTS
        log_odds = (self.signals(texts, scores) - self.baseline) @ scores.new_tensor(weights) + intercept
        if self.off_topic_probe:
            log_odds = log_odds + PROBE_WEIGHT * (self.off_topic_probe(self.probes, texts) - PROBE_MIDDLE)
        return log_odds

    def signals(self, texts: Features, scores: Tensor, are_examples: bool = False) -> Tensor:
        """Return the signals [texts, 4], in the order of `ScopeWeights`. Examples are measured as if left out."""
        top_score, top_class = self.combiner.fixed(scores).max(1)
        squared_distances = self.probes.standardised(texts).square().mean(-1)  # [texts, states]
        log_distance = squared_distances[:, DISTANCE_STATES].mean(1).add(1e-3).log()
        points = self.probes.scaled(texts).chosen(COSINE_STATES)
        anchor_points = self.probes.scaled(self.anchors).chosen(COSINE_STATES)
        latent_cosines = points @ anchor_points.T  # [texts, anchors]
        encoder_cosines = texts.embeddings[:, 0] @ self.anchors.embeddings[:, 0].T
        if are_examples:
            # An example must not match itself, and it drew the centre towards itself.
            latent_cosines.diagonal().zero_()
            encoder_cosines.diagonal().zero_()
            log_distance = log_distance + math.log((len(texts) + 1) / (len(texts) - 1))

        closeness_to_centre = -log_distance * min(1, FEW_CLASSES / scores.shape[1])
        in_top_class = latent_cosines.masked_fill(self.classes != top_class[:, None], -1)
        cosine_in_class = in_top_class.topk(2).values.mean(1)  # with the two nearest anchors of that class
        return torch.stack([top_score, closeness_to_centre, cosine_in_class, encoder_cosines.amax(1)], 1)


def _points(probes: ProbeEnsemble, texts: Features) -> Tensor:
    """Return the texts' broad states and embeddings side by side, as [texts, width]."""
    return torch.cat([probes.points(texts), probes.scaled(texts).embeddings], 1)
