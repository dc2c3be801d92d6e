"""What a view is given: standardised features, the examples as a support set, and a cache for its solution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from batchicl.aggregators.reader.features import BROAD_AT_CUE, BROAD_OVER_TEXT, Features, Featuriser, LabelledFeatures
from batchicl.protocol import LM
from batchicl.utils import ngrams
from batchicl.utils.hashing import digest_of

# A regression's scores shrink as classes are added, so its targets are scaled by this times the root of their number.
# That keeps the scores near the size of logits. It is a rough choice, which the shipped weights depend on.
RIDGE_GAIN = 3

States = list[int] | Literal["encoder"]
"""A view names its inputs by the numbers of some states, or as the sentence encoder's embedding."""
Solve = Callable[[], Sequence[Tensor]]


class ScaledFeatures(NamedTuple):
    """Scaled features are some texts' features, with their states and embeddings standardised on the examples."""

    features: Features
    points: Tensor
    """The points [texts, states, hidden] are the standardised states, each of about unit length."""
    embeddings: Tensor
    """The whole texts' embeddings [texts, width] are centred, and of about unit length."""

    def chosen(self, states: States) -> Tensor:
        """Return the given states side by side, as [texts, width], so that a dot product is their mean cosine."""
        if states == "encoder":
            return self.embeddings
        return self.points[:, list(states)].flatten(1).div_(len(states) ** 0.5)

    def topic_points(self) -> Tensor:
        """Return the sums of the broad states at the cue and over the text, as [texts, 2, hidden] of unit length."""
        sums = [self.points[:, states].sum(1) for states in (BROAD_AT_CUE, BROAD_OVER_TEXT)]
        return normalize(torch.stack(sums, 1), dim=-1)


@dataclass(frozen=True)
class SolutionCache:
    """The views' solutions go in the LM's cache, so that a save holds them and loading need not solve again.

    Solving takes time that is cubic in the examples.
    """

    lm: LM
    problem_key: str
    """The key is a digest of all that a solution depends on, apart from the view."""

    @classmethod
    def of(cls, lm: LM, featuriser: Featuriser, labelled: LabelledFeatures) -> "SolutionCache":
        """Return the cache for these examples, as this featuriser read them."""
        texts = labelled.features.texts, labelled.wordings.texts
        parts = [featuriser.key(lm), texts, labelled.targets.tolist(), labelled.weights.tolist()]
        if labelled.taught is not None:
            parts.append(labelled.taught.tolist())
        return cls(lm, digest_of(*parts))

    def look_up(self, view_key: Sequence[Any], solve: Solve) -> Sequence[Tensor]:
        """Return a view's stored solution, or else the result of `solve`, which is then stored."""
        # The LM's cache holds tensors with a row for each key, and here there is one key.
        rows = self.lm.cached([[self.problem_key, *view_key]], lambda _: [part[None] for part in solve()])
        return [part[0] for part in rows]


class SupportSet(NamedTuple):
    """The support set holds the examples in the form that a view learns from."""

    examples: ScaledFeatures
    truth: Tensor
    """The truth [examples, classes] is 1 at each of an example's labels."""
    weights: Tensor  # [examples]
    balanced: Tensor
    """The balanced weights [examples] sum to 1, with an equal total for each class."""
    wordings: ScaledFeatures
    """The wordings' features come from reading each class's name or description as if it were a text."""
    indexes: dict[str, ngrams.TfidfIndex]
    """Lexical views share their TF-IDF indexes here, by the kind of term."""
    solutions: SolutionCache | None = None

    @property
    def classes(self) -> int:
        """The task has this many classes."""
        return len(self.wordings.points)

    @property
    def gain(self) -> float:
        """The gain brings a regression's scores to about the size of logits."""
        return RIDGE_GAIN * self.classes**0.5

    def ridge_problem(self, penalty: float, wording_weight: float) -> tuple[Tensor, Tensor]:
        """Return the targets [rows, classes] and the penalties [rows]. The rows are the examples, then the wordings."""
        wording_truth = torch.eye(self.classes).to(self.truth)
        targets = torch.cat([self.truth, wording_truth]) - 1 / self.classes
        example_weights = self.balanced * self.weights.sum()
        wording_weights = self.weights.new_full((self.classes,), wording_weight)
        return self.gain * targets, penalty / torch.cat([example_weights, wording_weights])

    def debiased(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Take the bias off scores [examples, classes] that were made without the labels.

        Return the bias [classes], and leave-one-out scores: each example's scores less the mean of the others'.
        """
        bias = self.balanced @ scores
        share_of_others = (1 - self.balanced[:, None]).clamp_min(1e-6)  # a lone example has no others
        return bias, (scores - bias) / share_of_others
