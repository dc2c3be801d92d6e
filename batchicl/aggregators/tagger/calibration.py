"""The score of a candidate span, and its calibration on examples that the probes were fitted without."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from scipy.special import expit
from torch import Tensor

from batchicl.aggregators.probes import Batch, fit_logistic
from batchicl.aggregators.tagger.boundaries import BoundaryNetwork, likely_spans
from batchicl.aggregators.tagger.probes import LabelledWindow, WordProbes, WordScores
from batchicl.task.span_forms import Span

# Each fitted number has a start, and an L2 penalty on moving from it. All are rough choices, not tuned.
# The class scores lie between about 0 and 1, and are multiplied by this to give logits.
CLASS_SCALE = 7.0
CLASS_SCALE_L2 = 0.3
# The class scale is clipped at this minimum, so that noisy examples cannot flatten or reverse the order of the classes.
MIN_CLASS_SCALE = 1.0
# Platt scaling starts from the slope and the intercept that change nothing.
SLOPE = 1.0
SLOPE_L2 = 20.0
INTERCEPT = 0.0
INTERCEPT_L2 = 5.0
# A probability is kept this far from 0 and 1 before its log-odds are taken.
PROBABILITY_MARGIN = 1e-3


class Calibration(NamedTuple):
    """A calibration holds the three numbers that are fitted by cross-validation. Saves hold them in this order."""

    class_scale: float = CLASS_SCALE
    slope: float = SLOPE
    intercept: float = INTERCEPT

    def probability(self, log_odds: float) -> float:
        """Turn a candidate's log-odds into the probability that the span and its class are right."""
        return float(expit(self.slope * log_odds + self.intercept))


@dataclass(frozen=True)
class SpanProposer:
    """The proposer joins the boundary network with one fit's probes, to turn readings into candidate spans."""

    network: BoundaryNetwork
    probes: WordProbes
    example_spans: int

    def candidates(
        self, readings: Sequence[WordScores], class_scale: float, fold: int = -1
    ) -> Iterator[dict[Span, float]]:
        """Yield each text's likely spans in words, with their likeliest class, and the log-odds that both are right."""
        if not readings:
            return
        potentials = [self.network(reading, self.example_spans) for reading in readings]
        for reading, likely in zip(readings, likely_spans(potentials), strict=True):
            if not likely:
                yield {}
                continue
            class_logits = class_scale * self.probes.class_scores(reading, list(likely), fold)
            class_probabilities, labels = class_logits.softmax(1).max(1)
            span_probabilities = torch.tensor(list(likely.values()))
            log_odds = (class_probabilities * span_probabilities).logit(PROBABILITY_MARGIN)
            spans = [Span(start, end, label) for (start, end), label in zip(likely, labels.tolist(), strict=True)]
            yield dict(zip(spans, log_odds.tolist(), strict=True))


class HeldOutFold(NamedTuple):
    """A held-out fold has one fold's windows, as read by the probes that were fitted on the other folds."""

    number: int
    readings: list[WordScores]
    spans: list[list[Span]]
    """The spans are the true ones that lie wholly within each window."""


@torch.no_grad()
def calibrate(proposer: SpanProposer, examples: Sequence[LabelledWindow], latents: Tensor) -> Calibration:
    """Fit a calibration on the examples, each read without its own fold.

    A class that occurs in only one fold is left out, since the other folds' probes cannot know it.
    """
    folds = list(_held_out_folds(proposer.probes, examples, latents))
    folds_with_class: Counter[int] = Counter()
    for fold in folds:
        folds_with_class.update({span.label for spans in fold.spans for span in spans})
    classes = {label for label, count in folds_with_class.items() if count > 1}
    if not classes:
        return Calibration()
    class_scale = _fit_class_scale(proposer.probes, folds, classes)
    slope, intercept = _fit_platt_scaling(proposer, class_scale, folds, classes)
    return Calibration(class_scale, slope, intercept)


def _held_out_folds(probes: WordProbes, examples: Sequence[LabelledWindow], latents: Tensor) -> Iterator[HeldOutFold]:
    by_window = latents.split([each.window.latent_rows for each in examples])
    for fold in sorted({each.fold for each in examples}):
        rows = [row for row, each in enumerate(examples) if each.fold == fold]
        held = [examples[row] for row in rows]
        readings = probes.read([each.window for each in held], torch.cat([by_window[row] for row in rows]), fold)
        whole_spans = [[span for span in each.spans if 0 <= span.start < span.end <= len(each.window)] for each in held]
        yield HeldOutFold(fold, readings, whole_spans)


def _fit_class_scale(probes: WordProbes, folds: list[HeldOutFold], classes: set[int]) -> float:
    """Return the factor that best turns the true spans' class scores into logits."""
    scores = []
    targets = []
    for fold in folds:
        for reading, spans in zip(fold.readings, fold.spans, strict=True):
            known = [span for span in spans if span.label in classes]
            if known:
                scores.append(probes.class_scores(reading, [span[:2] for span in known], fold.number))
                targets += [span.label for span in known]
    inputs = torch.cat(scores)
    batch = Batch(inputs[..., None], torch.tensor(targets), torch.ones(len(targets)), torch.zeros_like(inputs))
    scale = fit_logistic([batch], torch.tensor([CLASS_SCALE]), CLASS_SCALE_L2)
    return max(float(scale), MIN_CLASS_SCALE)


def _fit_platt_scaling(
    proposer: SpanProposer, class_scale: float, folds: list[HeldOutFold], classes: set[int]
) -> list[float]:
    """Return the slope and the intercept that turn a candidate's log-odds into those of its being right."""
    inputs = []
    is_right = []
    for fold in folds:
        by_window = proposer.candidates(fold.readings, class_scale, fold.number)
        for candidates, true_spans in zip(by_window, fold.spans, strict=True):
            for span, log_odds in candidates.items():
                if span.label in classes:
                    inputs.append((log_odds, 1.0))
                    is_right.append(span in true_spans)
    if not inputs:
        return [SLOPE, INTERCEPT]
    batch = Batch.binary(torch.tensor(inputs), torch.tensor(is_right), torch.ones(len(inputs)))
    return fit_logistic([batch], torch.tensor([SLOPE, INTERCEPT]), torch.tensor([SLOPE_L2, INTERCEPT_L2])).tolist()
