"""Covariate shift: how unlabelled texts differ from the examples. A save of format 2 also self-trains on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from batchicl.aggregators.reader.features import Features, LabelledFeatures
from batchicl.aggregators.reader.head import Head, ProbeEnsemble
from batchicl.aggregators.reader.views import View
from batchicl.prediction.rules import estimate_log_prior
from batchicl.protocol import Examples
from batchicl.task.unlabelled import MIN_READ

# A squared distance. Clean traffic, of any class shares, reaches 0.07; signatures and footers begin at 0.38.
UNLIKE = 0.2


@dataclass(frozen=True)
class Adaptation:
    """What the features of unlabelled texts change about a head."""

    shift: Features | None = None
    """One row, which is taken off every query."""
    pseudo_labelled: LabelledFeatures | None = None

    @classmethod
    def fit(cls, head: Head, labelled: LabelledFeatures, texts: Features, examples: Examples) -> "Adaptation":
        shift = estimate_shift(head.probes, labelled, texts)
        if not examples.self_training:
            return cls(shift)
        logits = head.logits(texts := texts - shift if shift else texts)
        if isinstance(examples.prior, str):
            logits = logits + logits.new_tensor(estimate_log_prior(logits.detach().cpu().numpy()))
        elif examples.prior is not None:
            logits = logits + examples.prior.log()
        return cls(shift, LabelledFeatures(texts, *pseudo_labels(logits, labelled.weights), labelled.wordings))

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor]) -> "Adaptation":
        parts = [tensors[name] for name in sorted(tensors) if name.startswith("shift.")]
        return cls(Features([()], *parts) if parts else None)

    def summary(self) -> dict[str, Tensor]:
        """Means over the texts, from which none of them can be recovered."""
        return {f"shift.{number}": part for number, part in enumerate(self.shift.tensors if self.shift else ())}

    def applied(self, head: Head, views: Sequence[View], labelled: LabelledFeatures) -> Head:
        probes = head.probes
        if more := self.pseudo_labelled:
            features, targets = (
                Features.join([labelled.features, more.features]),
                torch.cat([labelled.targets, more.targets]),
            )
            both = LabelledFeatures(features, targets, torch.cat([labelled.weights, more.weights]), labelled.wordings)
            probes = ProbeEnsemble.fit(views, both)[0]
        return replace(head, probes=replace(probes, shift=self.shift))


def rarest_labels(label_sets: Tensor) -> Tensor:
    """[examples] Groups, numbered from 0, that stand in for classes where texts have several labels."""
    given = label_sets.float()
    rarest = torch.where(given.any(1), (given / given.sum(0).clamp_min(1)).argmax(1), -1)
    return rarest.unique(return_inverse=True)[1]


@dataclass(frozen=True)
class ShiftDetector:
    """Measures the distance from some texts' mean feature to the convex hull of the class means."""

    probes: ProbeEnsemble
    means: Tensor  # [classes, width]
    products: Tensor
    """[classes, classes] Of those means, less what the examples' scatter adds by chance."""

    @classmethod
    @torch.no_grad()
    def of(cls, probes: ProbeEnsemble, examples: Features, targets: Tensor, weights: Tensor) -> "ShiftDetector":
        points, members = probes.points(examples), one_hot(targets).T * weights
        members = members / members.sum(1, keepdim=True)  # [classes, examples]
        means, chance = members @ points, members.square().sum(1)
        scatter = members @ (points - means[targets]).square().sum(1)
        # With one example a class, all of their spread is taken for chance.
        variance = (scatter.sum() + 1e-3) / ((1 - chance).sum() + 1e-3)
        return cls(replace(probes, fitted=()), means, means @ means.T - (variance * chance).diag())

    @torch.no_grad()
    def nearest_mix(self, texts: Features) -> tuple[Tensor, float]:
        """Its class shares, and the squared distance to it where a point's length is 1. Chance alone gives about 0."""
        points = self.probes.points(texts)
        mean = points.mean(0)
        length = float(mean @ mean - (points - mean).square().sum(1).mean() / (len(points) - 1))
        toward, products = (self.means @ mean).cpu(), self.products.cpu()
        logits = torch.zeros_like(toward)
        for _ in range(100):  # exponentiated gradient descent
            logits = logits - 2 * (products @ logits.softmax(0) - toward)
        mix = logits.softmax(0)
        return mix, length + float(mix @ products @ mix - 2 * mix @ toward)


def estimate_shift(probes: ProbeEnsemble, labelled: LabelledFeatures, texts: Features) -> Features | None:
    """One row: the texts' mean less the examples', unless other class shares would explain it."""
    if len(texts) < MIN_READ:
        return None
    examples, groups = labelled.features, rarest_labels(labelled.targets) if labelled.multilabel else labelled.targets
    mix, distance = ShiftDetector.of(probes, examples, groups, labelled.weights).nearest_mix(texts)
    # The shift assumes equal shares. On traffic that is mostly of one class, it would take away that class.
    if distance <= UNLIKE or mix.max() > (1 + 1 / len(mix)) / 2:
        return None
    pairs = zip(texts.tensors, examples.tensors, strict=True)
    return Features(
        [()], *((new.mean(0) - torch.einsum("n,n...->...", labelled.balanced, old))[None] for new, old in pairs)
    )


def pseudo_labels(logits: Tensor, example_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Labels for the texts, and their weights as examples. No class gains more than the examples give it on average."""
    confidence, labels = logits.softmax(-1).max(1)
    weights, classes = 0.5 * confidence**4 + 1e-4, logits.shape[1]
    totals = weights @ one_hot(labels, classes).to(weights)
    return labels, weights * (example_weights.sum() / classes / totals[labels]).clamp_max(1)
