"""What the reader learns from the features of unlabelled texts."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate, islice

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from batchicl.aggregators.reader.features import Features
from batchicl.aggregators.reader.panel import Panel
from batchicl.aggregators.reader.passages import Splitter
from batchicl.protocol import Examples, Query

# The mean of fewer texts shows little.
MIN_TEXTS = 16
# A distance. Clean traffic, of any class shares, reached 0.07; signatures and footers began at 0.38.
UNLIKE = 0.2
# With fewer classes than this, guessed labels lost up to 5 points where most of the traffic was of one class.
MANY_CLASSES = 8
# Each text costs a pass. A mean needs few; guessed labels need some for each class.
TEXTS_FOR_A_MEAN, TEXTS_A_CLASS, MAX_TEXTS, MAX_CHARACTERS = 128, 12, 1_000, 200_000
MAX_OFF_TOPIC = 500


def sample(examples: Examples, splitter: Splitter) -> list[Query]:
    """The unlabelled texts that the LM reads: no examples, and none that would be read in passages."""
    classes = len(examples.class_queries)
    guessed = classes >= MANY_CLASSES and examples.label_sets is None
    wanted = min(max(TEXTS_FOR_A_MEAN, TEXTS_A_CLASS * classes * guessed), MAX_TEXTS)
    short = (query for query in examples.unlabelled if len(splitter.passages(query.fields)) == 1)
    return _first_new(short, examples, wanted)


def off_topic_sample(examples: Examples, splitter: Splitter) -> list[Query]:
    passages = (Query(passage) for query in examples.off_topic for passage in splitter.passages(query.fields)[:4])
    return _first_new(passages, examples, MAX_OFF_TOPIC)


def _first_new(queries: Iterable[Query], examples: Examples, wanted: int) -> list[Query]:
    taken = {query.fields for query in examples.queries}
    new = list(islice((query for query in queries if query.fields not in taken), wanted))
    totals = accumulate(sum(map(len, query.fields)) for query in new)
    return new[: max(MIN_TEXTS, sum(total <= MAX_CHARACTERS for total in totals))]


def rarest_labels(label_sets: Tensor) -> Tensor:
    """[examples] Groups, numbered from 0, that stand in for classes where texts have several labels."""
    given = label_sets.float()
    rarest = torch.where(given.any(1), (given / given.sum(0).clamp_min(1)).argmax(1), -1)
    return rarest.unique(return_inverse=True)[1]


@dataclass(frozen=True)
class Usual:
    """Where the mean of some texts lies if they are like the examples: at some mix of the classes' means."""

    panel: Panel
    means: Tensor  # [classes, width]
    products: Tensor
    """[classes, classes] Of those means, less what the examples' scatter adds by chance."""

    @classmethod
    @torch.no_grad()
    def of(cls, panel: Panel, examples: Features, targets: Tensor, weights: Tensor) -> "Usual":
        points, members = panel.points(examples), one_hot(targets).T * weights
        members = members / members.sum(1, keepdim=True)  # [classes, examples]
        means, chance = members @ points, members.square().sum(1)
        scatter = members @ (points - means[targets]).square().sum(1)
        # With one example a class, all of their spread is taken for chance.
        variance = (scatter.sum() + 1e-3) / ((1 - chance).sum() + 1e-3)
        return cls(replace(panel, fitted=()), means, means @ means.T - (variance * chance).diag())

    def differs(self, texts: Features) -> bool:
        return len(texts) >= MIN_TEXTS and self.nearest_mix(texts)[1] > UNLIKE

    @torch.no_grad()
    def nearest_mix(self, texts: Features) -> tuple[Tensor, float]:
        """Its class shares, and the squared distance to it where a point's length is 1. Chance alone gives about 0."""
        points = self.panel.points(texts)
        mean = points.mean(0)
        own = float(mean @ mean - (points - mean).square().sum(1).mean() / (len(points) - 1))
        toward, products = (self.means @ mean).cpu(), self.products.cpu()
        logits = torch.zeros_like(toward)
        for _ in range(100):  # exponentiated gradient descent
            logits = logits - 2 * (products @ logits.softmax(0) - toward)
        mix = logits.softmax(0)
        return mix, own + float(mix @ products @ mix - 2 * mix @ toward)


def shift(usual: Usual, examples: Features, balanced: Tensor, texts: Features) -> Features | None:
    """One row: the texts' mean less the examples', unless other class shares would explain it."""
    if not usual.differs(texts):
        return None
    # The shift assumes equal shares. On traffic that is mostly of one class, it would take away that class.
    mix = usual.nearest_mix(texts)[0]
    if mix.max() > (1 + 1 / len(mix)) / 2:
        return None
    pairs = zip(texts.tensors, examples.tensors, strict=True)
    return Features([()], *((new.mean(0) - torch.einsum("n,n...->...", balanced, old))[None] for new, old in pairs))


def guesses(logits: Tensor, example_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Labels for the texts, and their weights as examples. No class gains more than the examples give it on average."""
    confidence, labels = logits.softmax(-1).max(1)
    weights, classes = 0.5 * confidence**4 + 1e-4, logits.shape[1]
    totals = weights @ one_hot(labels, classes).to(weights)
    return labels, weights * (example_weights.sum() / classes / totals[labels]).clamp_max(1)
