"""Covariate shift: how unlabelled texts differ from the examples."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from batchicl.aggregators.reader.features import Features, LabelledFeatures
from batchicl.aggregators.reader.head import ProbeEnsemble
from batchicl.task.unlabelled import MIN_READ

# A squared distance. Clean traffic, of any class shares, reaches 0.07; signatures and footers begin at 0.38.
UNLIKE = 0.2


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
        points = probes.points(examples)
        members = one_hot(targets).T * weights
        members = members / members.sum(1, keepdim=True)  # [classes, examples]
        means = members @ points
        chance = members.square().sum(1)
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
        toward = (self.means @ mean).cpu()
        products = self.products.cpu()
        logits = torch.zeros_like(toward)
        for _ in range(100):  # exponentiated gradient descent
            logits = logits - 2 * (products @ logits.softmax(0) - toward)
        mix = logits.softmax(0)
        return mix, length + float(mix @ products @ mix - 2 * mix @ toward)


def estimate_shift(probes: ProbeEnsemble, labelled: LabelledFeatures, texts: Features) -> Features | None:
    """One row: the texts' mean less the examples', unless other class shares would explain it."""
    if len(texts) < MIN_READ:
        return None
    examples = labelled.features
    groups = rarest_labels(labelled.targets) if labelled.multilabel else labelled.targets
    mix, distance = ShiftDetector.of(probes, examples, groups, labelled.weights).nearest_mix(texts)
    # The shift assumes equal shares. On traffic that is mostly of one class, it would take away that class.
    if distance <= UNLIKE or mix.max() > (1 + 1 / len(mix)) / 2:
        return None
    pairs = zip(texts.tensors, examples.tensors, strict=True)
    return Features(
        [()], *((new.mean(0) - torch.einsum("n,n...->...", labelled.balanced, old))[None] for new, old in pairs)
    )
