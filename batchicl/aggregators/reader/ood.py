"""Whether any class fits a text, from a few signs that are each measured against the left-out examples' own."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from batchicl.aggregators.holdout import shares
from batchicl.aggregators.reader.features import Features
from batchicl.aggregators.reader.panel import ProbeEnsemble
from batchicl.aggregators.reader.views.base import at_cue
from batchicl.aggregators.reader.views.ridge import solve
from batchicl.probes import ngrams

# Nats for each of `OODScorer.signs`, and the log-odds of a text that is just like the examples. They were fitted on two
# tasks with real off-topic rows, and on six whose off-topic rows were hidden classes or other tasks' texts.
WEIGHTS, ODDS = (0.32, 5.2, 3.8, 0.0), 1.7
WEIGHTS_WITH_ENCODER, ODDS_WITH_ENCODER = (0.15, 4.6, 3.2, 5.3), 1.9
# With this few classes, any text suits one of them, and how far it stands out says most. With more, that sign fades.
FEW_CLASSES = 4
# Nats for the regression between the examples, at 1, and any off-topic texts, at -1.
CONTRAST_WEIGHT, CONTRAST_MIDDLE, CONTRAST_PENALTY = 3.0, 0.25, 1.0


class OffTopicProbe(NamedTuple):
    """Ridge regression that tells the examples from off-topic texts, by latents, characters and any embeddings."""

    texts: ngrams.Index
    points: Tensor  # [texts, width]
    coefficients: Tensor  # [texts]

    @classmethod
    def fit(cls, probes: ProbeEnsemble, examples: Features, off_topic: Features) -> "OffTopicProbe":
        both = Features.join([examples, off_topic])
        texts, points = ngrams.Index(both.texts, ngrams.characters), _points(probes, both)
        inside = torch.arange(len(both), device=points.device) < len(examples)
        kernel, wanted = texts.cosines().to(points) + points @ points.T + 1, 2.0 * inside[:, None] - 1
        return cls(texts, points, solve(kernel, wanted, torch.full_like(wanted[:, 0], CONTRAST_PENALTY))[0][:, 0])

    def __call__(self, probes: ProbeEnsemble, texts: Features) -> Tensor:
        kernel = self.texts.cosines(texts.texts).to(self.points) + _points(probes, texts) @ self.points.T + 1
        return kernel @ self.coefficients


@dataclass(frozen=True)
class OODScorer:
    probes: ProbeEnsemble
    view_weights: Tensor  # [views]
    anchors: Features
    """The examples, and then the classes' wordings."""
    classes: Tensor  # [anchors]
    usual: Tensor | float = 0.0  # [signs]
    contrast: OffTopicProbe | None = None

    @classmethod
    def fit(
        cls,
        probes: ProbeEnsemble,
        view_weights: Tensor,
        examples: Features,
        targets: Tensor,
        left_out_scores: Tensor,
        wordings: Features,
        off_topic: Features | None,
    ) -> "OODScorer":
        classes = torch.cat([targets, torch.arange(len(wordings), device=targets.device)])
        scope = cls(probes, view_weights, Features.join([examples, wordings]), classes)
        usual = shares(torch.ones_like(targets).float(), targets) @ scope.signs(examples, left_out_scores, True)
        return replace(
            scope, usual=usual, contrast=OffTopicProbe.fit(probes, examples, off_topic) if off_topic else None
        )

    def __call__(self, texts: Features, scores: Tensor) -> Tensor:
        """[texts] The log-odds, from the views' `scores` [texts, classes, views]."""
        texts = self.probes.shifted(texts)
        weights, odds = (WEIGHTS_WITH_ENCODER, ODDS_WITH_ENCODER) if texts.has_embeddings else (WEIGHTS, ODDS)
        logits = (self.signs(texts, scores) - self.usual) @ scores.new_tensor(weights) + odds
        if self.contrast:
            logits = logits + CONTRAST_WEIGHT * (self.contrast(self.probes, texts) - CONTRAST_MIDDLE)
        return logits

    def signs(self, texts: Features, scores: Tensor, are_examples: bool = False) -> Tensor:
        """[texts, 4] The best class's score; how little the latents stand out; the cosine with that class's two
        nearest anchors; and the encoder's cosine with the nearest of all."""
        top, best = (scores @ self.view_weights).max(1)
        spread = self.probes.standardised(texts).square().mean(-1)[:, at_cue(5, 6, 7, 8)].mean(1).add(1e-3).log()
        own, others = (self.probes.seen(part).chosen(at_cue(5, 6, 7)) for part in (texts, self.anchors))
        cosines = torch.stack([own @ others.T, texts.embeddings[:, 0] @ self.anchors.embeddings[:, 0].T])
        if are_examples:
            cosines.diagonal(dim1=1, dim2=2).zero_()
            spread = spread + math.log((len(texts) + 1) / (len(texts) - 1))  # they drew the centre towards themselves
        in_class = cosines[0].masked_fill(self.classes != best[:, None], -1).topk(2).values.mean(1)
        return torch.stack([top, -spread * min(1, FEW_CLASSES / scores.shape[1]), in_class, cosines[1].amax(1)], 1)


def _points(probes: ProbeEnsemble, texts: Features) -> Tensor:
    return torch.cat([probes.points(texts), probes.seen(texts).embeddings], 1)
