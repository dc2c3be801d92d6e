"""What the reader learns from the features of unlabelled texts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, islice

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from batchicl.aggregators.holdout import shares
from batchicl.aggregators.reader.features import Features
from batchicl.aggregators.reader.panel import ProbeEnsemble
from batchicl.aggregators.reader.passages import PassageReader
from batchicl.aggregators.reader.priors import estimated_log_prior
from batchicl.prediction.splitting import Splitter
from batchicl.protocol import LM, Examples
from batchicl.task.template import Fields

# The mean of fewer texts shows little.
MIN_TEXTS = 16
# A distance. Clean traffic, of any class shares, reached 0.07; signatures and footers began at 0.38.
UNLIKE = 0.2
# Each text costs a pass. A mean needs few; guessed labels need some for each class.
TEXTS_FOR_A_MEAN, TEXTS_A_CLASS, MAX_TEXTS, MAX_CHARACTERS = 128, 12, 1_000, 200_000
MAX_OFF_TOPIC = 500


@dataclass(frozen=True)
class Traffic:
    log_prior: Tensor  # [classes]
    shift: Features | None = None
    guessed: tuple[Features, Tensor, Tensor] | None = None
    """Texts for self-training, with their guessed labels and their weights."""

    @classmethod
    def of(
        cls, lm: LM, examples: Examples, reader: PassageReader, targets: Tensor, weights: Tensor
    ) -> "Traffic | None":
        """From the unlabelled texts, or from what a save kept of them. The last two are the distinct examples'."""
        if examples.unlabelled_summary:
            return cls._restore(examples.unlabelled_summary)
        classes, single = len(examples.class_queries), targets.ndim == 1
        guessing = examples.self_training
        wanted = min(max(TEXTS_FOR_A_MEAN, TEXTS_A_CLASS * classes * guessing), MAX_TEXTS)
        starts = (
            tuple(value[: MAX_CHARACTERS // MIN_TEXTS] for value in query.fields) for query in examples.unlabelled
        )
        if not (texts := _first_new(starts, examples, wanted)):
            return None
        features = reader.best(lm, texts, saved=False)
        usual = ShiftDetector.of(reader.probes, reader.examples, targets if single else rarest_labels(targets), weights)
        moved = shift(usual, reader.examples, shares(weights, targets if single else None), features)
        features = features - moved if moved else features
        log_prior = estimated_log_prior(logits := reader.logits(features))
        assumed = (
            log_prior if isinstance(examples.prior, str) else 0 if examples.prior is None else examples.prior.log()
        )
        return cls(log_prior, moved, (features, *pseudo_labels(logits + assumed, weights)) if guessing else None)

    def summary(self) -> dict[str, Tensor]:
        """Means over the texts, from which none of them can be recovered."""
        parts = enumerate(self.shift.tensors if self.shift else ())
        return {"log_prior": self.log_prior} | {f"shift.{number}": part for number, part in parts}

    @classmethod
    def _restore(cls, tensors: Mapping[str, Tensor]) -> "Traffic":
        parts = [tensors[name] for name in sorted(tensors) if name.startswith("shift.")]
        return cls(tensors["log_prior"], Features([()], *parts) if parts else None)


def off_topic_sample(examples: Examples, splitter: Splitter) -> list[Fields]:
    """Of a long text, the first passages."""
    splits = (splitter.split(query.fields) for query in examples.off_topic)
    parts = ([split[at] for at in range(min(len(split), 4))] if split.is_long else [split.text] for split in splits)
    return _first_new((text for part in parts for text in part), examples, MAX_OFF_TOPIC)


def _first_new(texts: Iterable[Fields], examples: Examples, wanted: int) -> list[Fields]:
    taken = {query.fields for query in examples.queries}
    new = list(islice((text for text in texts if text not in taken), wanted))
    totals = accumulate(sum(map(len, text)) for text in new)
    return new[: max(MIN_TEXTS, sum(total <= MAX_CHARACTERS for total in totals))]


def rarest_labels(label_sets: Tensor) -> Tensor:
    """[examples] Groups, numbered from 0, that stand in for classes where texts have several labels."""
    given = label_sets.float()
    rarest = torch.where(given.any(1), (given / given.sum(0).clamp_min(1)).argmax(1), -1)
    return rarest.unique(return_inverse=True)[1]


@dataclass(frozen=True)
class ShiftDetector:
    """Where the mean of some texts lies if they are like the examples: at some mix of the classes' means."""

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

    def differs(self, texts: Features) -> bool:
        return len(texts) >= MIN_TEXTS and self.nearest_mix(texts)[1] > UNLIKE

    @torch.no_grad()
    def nearest_mix(self, texts: Features) -> tuple[Tensor, float]:
        """Its class shares, and the squared distance to it where a point's length is 1. Chance alone gives about 0."""
        points = self.probes.points(texts)
        mean = points.mean(0)
        own = float(mean @ mean - (points - mean).square().sum(1).mean() / (len(points) - 1))
        toward, products = (self.means @ mean).cpu(), self.products.cpu()
        logits = torch.zeros_like(toward)
        for _ in range(100):  # exponentiated gradient descent
            logits = logits - 2 * (products @ logits.softmax(0) - toward)
        mix = logits.softmax(0)
        return mix, own + float(mix @ products @ mix - 2 * mix @ toward)


def shift(usual: ShiftDetector, examples: Features, balanced: Tensor, texts: Features) -> Features | None:
    """One row: the texts' mean less the examples', unless other class shares would explain it."""
    if not usual.differs(texts):
        return None
    # The shift assumes equal shares. On traffic that is mostly of one class, it would take away that class.
    mix = usual.nearest_mix(texts)[0]
    if mix.max() > (1 + 1 / len(mix)) / 2:
        return None
    pairs = zip(texts.tensors, examples.tensors, strict=True)
    return Features([()], *((new.mean(0) - torch.einsum("n,n...->...", balanced, old))[None] for new, old in pairs))


def pseudo_labels(logits: Tensor, example_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Labels for the texts, and their weights as examples. No class gains more than the examples give it on average."""
    confidence, labels = logits.softmax(-1).max(1)
    weights, classes = 0.5 * confidence**4 + 1e-4, logits.shape[1]
    totals = weights @ one_hot(labels, classes).to(weights)
    return labels, weights * (example_weights.sum() / classes / totals[labels]).clamp_max(1)
