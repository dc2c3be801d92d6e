"""Out-of-distribution detection: whether any class fits a text."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from batchicl.aggregators.holdout import shares
from batchicl.aggregators.probes import fit_dual
from batchicl.aggregators.reader.combiner import ViewCombiner
from batchicl.aggregators.reader.features import Features, LabelledFeatures, at_cue
from batchicl.aggregators.reader.head import Head, ProbeEnsemble
from batchicl.utils import ngrams

# Nats for each of `OODScorer.signals`, and the log-odds of a text that is just like the examples. They were fitted on
# two tasks with real off-topic rows, and on six whose off-topic rows were hidden classes or other tasks' texts.
WEIGHTS = (0.32, 5.2, 3.8, 0.0)
ODDS = 1.7
WEIGHTS_WITH_ENCODER = (0.15, 4.6, 3.2, 5.3)
ODDS_WITH_ENCODER = 1.9
# With this few classes, any text suits one of them, and how far it stands out says most. With more, that signal fades.
FEW_CLASSES = 4
# Nats for the regression between the examples, at 1, and any off-topic texts, at -1.
PROBE_WEIGHT, PROBE_MIDDLE, PROBE_PENALTY = 3.0, 0.25, 1.0


class OffTopicProbe(NamedTuple):
    """Ridge regression that tells the examples from off-topic texts, by latents, characters and any embeddings."""

    texts: ngrams.TfidfIndex
    points: Tensor  # [texts, width]
    dual_coef: Tensor  # [texts]

    @classmethod
    def fit(cls, probes: ProbeEnsemble, examples: Features, off_topic: Features) -> "OffTopicProbe":
        both = Features.join([examples, off_topic])
        texts = ngrams.TfidfIndex(both.texts, ngrams.characters)
        points = _points(probes, both)
        inside = torch.arange(len(both), device=points.device) < len(examples)
        kernel = points.new_tensor(texts.cosines()) + points @ points.T + 1
        targets = 2.0 * inside[:, None] - 1
        return cls(texts, points, fit_dual(kernel, targets, torch.full_like(targets[:, 0], PROBE_PENALTY))[0][:, 0])

    def __call__(self, probes: ProbeEnsemble, texts: Features) -> Tensor:
        kernel = self.points.new_tensor(self.texts.cosines(texts.texts)) + _points(probes, texts) @ self.points.T + 1
        return kernel @ self.dual_coef


@dataclass(frozen=True)
class OODScorer:
    """A weighted sum of a few signals, each measured against its mean over the left-out examples."""

    probes: ProbeEnsemble
    combiner: ViewCombiner
    anchors: Features
    """The examples, and then the classes' wordings."""
    classes: Tensor  # [anchors]
    baseline: Tensor | float = 0.0  # [signals]
    off_topic_probe: OffTopicProbe | None = None

    @classmethod
    def fit(cls, head: Head, labelled: LabelledFeatures, loo_scores: Tensor, off_topic: Features | None) -> "OODScorer":
        probes = head.probes
        (examples, targets, _, wordings, _) = labelled
        classes = torch.cat([targets, torch.arange(len(wordings), device=targets.device)])
        scorer = cls(probes, head.combiner, Features.join([examples, wordings]), classes)
        baseline = shares(torch.ones_like(targets).float(), targets) @ scorer.signals(examples, loo_scores, True)
        return replace(
            scorer,
            baseline=baseline,
            off_topic_probe=OffTopicProbe.fit(probes, examples, off_topic) if off_topic else None,
        )

    def __call__(self, texts: Features, scores: Tensor) -> Tensor:
        """[texts] The log-odds, from the views' `scores` [texts, classes, views]."""
        weights, odds = (WEIGHTS_WITH_ENCODER, ODDS_WITH_ENCODER) if texts.has_embeddings else (WEIGHTS, ODDS)
        logits = (self.signals(texts, scores) - self.baseline) @ scores.new_tensor(weights) + odds
        if self.off_topic_probe:
            logits = logits + PROBE_WEIGHT * (self.off_topic_probe(self.probes, texts) - PROBE_MIDDLE)
        return logits

    def signals(self, texts: Features, scores: Tensor, are_examples: bool = False) -> Tensor:
        """[texts, 4] The best class's score; how little the latents stand out; the cosine with that class's two
        nearest anchors; and the encoder's cosine with the nearest of all."""
        top, best = self.combiner.fixed(scores).max(1)
        spread = self.probes.standardised(texts).square().mean(-1)[:, at_cue(5, 6, 7, 8)].mean(1).add(1e-3).log()
        points, others = (self.probes.scaled(part).chosen(at_cue(5, 6, 7)) for part in (texts, self.anchors))
        cosines = torch.stack([points @ others.T, texts.embeddings[:, 0] @ self.anchors.embeddings[:, 0].T])
        if are_examples:
            cosines.diagonal(dim1=1, dim2=2).zero_()
            spread = spread + math.log((len(texts) + 1) / (len(texts) - 1))  # they drew the centre towards themselves
        in_class = cosines[0].masked_fill(self.classes != best[:, None], -1).topk(2).values.mean(1)
        return torch.stack([top, -spread * min(1, FEW_CLASSES / scores.shape[1]), in_class, cosines[1].amax(1)], 1)


def _points(probes: ProbeEnsemble, texts: Features) -> Tensor:
    return torch.cat([probes.points(texts), probes.scaled(texts).embeddings], 1)
