"""Views: cheap probes that each score a text's classes. They give scores, so they mean the same for every LM."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize, pad

from batchicl.aggregators import probes
from batchicl.aggregators.probes import Scaler
from batchicl.aggregators.reader.features import (
    BROAD,
    BROAD_AT_CUE,
    BROAD_OVER_TEXT,
    LOWER,
    Features,
    at_cue,
    over_text,
)
from batchicl.task.template import Fields
from batchicl.utils import ngrams

# Of more fields, the first this many are compared, each with each.
MAX_FIELDS = 6
# Standard deviations, beyond which a measure of two fields says nothing more.
LIMIT = 3.0
# Brings cosines to the size of logits.
CENTROID_GAIN = 10.0
_MIN_SQUARE = 0.01

States = list[int] | Literal["encoder"]
Recall = Callable[["View", Callable[[], Sequence[Tensor]]], Sequence[Tensor]]


def afresh(view: "View", solve: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
    return solve()


class ScaledFeatures(NamedTuple):
    """Some texts' features, with their latents and embeddings standardised on the examples."""

    features: Features
    points: Tensor
    """[texts, states, hidden] Their states, standardised on the examples and of about unit length."""
    embeddings: Tensor
    """[texts, width] The sentence encoder's, likewise."""

    def chosen(self, states: States) -> Tensor:
        """[texts, width] Side by side, so that a dot product is the mean of their cosines."""
        if states == "encoder":
            return self.embeddings
        return self.points[:, list(states)].flatten(1).div_(len(states) ** 0.5)

    def topic_points(self) -> Tensor:
        """[texts, 2, hidden] The sums of the broad states at the cue and over the text, each of unit length."""
        sums = [self.points[:, states].sum(1) for states in (BROAD_AT_CUE, BROAD_OVER_TEXT)]
        return normalize(torch.stack(sums, 1), dim=-1)


class SupportSet(NamedTuple):
    """The examples, as a view learns from them."""

    examples: ScaledFeatures
    truth: Tensor
    """[examples, classes] 1 at each of an example's labels."""
    weights: Tensor  # [examples]
    balanced: Tensor
    """[examples] The weights, scaled to sum to 1 with an equal total for each class."""
    wordings: ScaledFeatures
    """Each class's wording, as if it were a text."""
    indexes: dict[str, ngrams.TfidfIndex]
    """By kind of term. Views fill it, and share it."""
    cached: Recall = afresh
    """Gives a view's solution from a save, if that has it: solving takes time cubic in the examples."""

    @property
    def classes(self) -> int:
        return len(self.wordings.points)

    @property
    def gain(self) -> float:
        """Regressions' scores shrink as classes are added. This keeps them near the size of logits."""
        return 3 * self.classes**0.5

    def ridge_problem(self, penalty: float, wording_weight: float) -> tuple[Tensor, Tensor]:
        """The targets and the penalty of each example, and then of each wording."""
        targets = torch.cat([self.truth, torch.eye(self.classes).to(self.truth)]) - 1 / self.classes
        weights = torch.cat(
            [self.balanced * self.weights.sum(), self.weights.new_full((self.classes,), wording_weight)]
        )
        return self.gain * targets, penalty / weights

    def debiased(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """For scores [examples, classes] that use no labels: their bias, and each less the mean of the others."""
        bias = self.balanced @ scores
        return bias, (scores - bias) / (1 - self.balanced[:, None]).clamp_min(1e-6)  # a lone example has no others


@dataclass(frozen=True)
class View(ABC):
    """One probe. It is a dataclass, whose fields are saved with the reader. They must be JSON data."""

    name: ClassVar[str]
    version: ClassVar[int] = 1
    """Saved weights depend on a view's exact scores. To change those, keep the class and add the next version."""
    absolute: ClassVar[bool] = True
    """Whether a text's scores mean something by their level, and not only against one another."""

    @classmethod
    @abstractmethod
    def standard(cls) -> list[Self]:
        """Those that a new reader has."""

    def applies(self, features: Features) -> bool:
        """Where it does not, as for want of an encoder or of a second field, its scores are 0."""
        return True

    @abstractmethod
    def fit(self, support: SupportSet) -> tuple[Any, Tensor]:
        """A state, and scores [examples, classes] that each example would get if it were left out."""

    @abstractmethod
    def score(self, state: Any, texts: ScaledFeatures) -> Tensor:
        """[texts, classes] A text's scores must not depend on the other texts."""


@dataclass(frozen=True)
class RidgeView(View):
    """Ridge regression on some latents. It is linear in them, so a query costs the same for any number of examples."""

    name = "ridge"
    states: States
    penalty: float = 0.3
    wording_weight: float = 2.0
    """Each label's wording joins the examples, and counts as this many."""

    @classmethod
    def standard(cls) -> list[Self]:
        narrow = at_cue(3, 4), at_cue(5), at_cue(6), at_cue(7, 8), over_text(2, 3, 4), over_text(5, 6, 7)
        # For labels whose wording means nothing, or that are about a text's form rather than its sense.
        plain = [cls(BROAD, wording_weight=1e-3), cls(LOWER, wording_weight=1e-3)]
        return [*map(cls, narrow), cls(BROAD, penalty=3.0), *plain]

    def applies(self, features: Features) -> bool:
        return self.states != "encoder" or features.has_embeddings

    def fit(self, support: SupportSet) -> tuple[tuple[Tensor, Tensor], Tensor]:
        coef, intercepts, loo_scores = support.cached(self, lambda: self._solve(support))
        return (coef, intercepts), loo_scores[: len(support.truth)]

    def _solve(self, support: SupportSet) -> Sequence[Tensor]:
        points = torch.cat([support.examples.chosen(self.states), support.wordings.chosen(self.states)])
        problem = support.ridge_problem(self.penalty, self.wording_weight)
        if len(points) > 2 * points.shape[1]:
            coef, loo_scores = probes.fit_primal(pad(points, (0, 1), value=1.0), *problem)
            return coef[:-1], coef[-1], loo_scores
        dual_coef, loo_scores = probes.fit_dual(points @ points.T + 1, *problem)
        return points.T @ dual_coef, dual_coef.sum(0), loo_scores

    def score(self, state: tuple[Tensor, Tensor], texts: ScaledFeatures) -> Tensor:
        coef, intercepts = state
        return texts.chosen(self.states) @ coef + intercepts


@dataclass(frozen=True)
class CentroidView(View):
    """The cosine of a text's embedding with each class's mean. With many classes and few examples, it beats ridge."""

    name = "centroid"
    wording_weight: float = 1.0

    @classmethod
    def standard(cls) -> list[Self]:
        return [cls()]

    def applies(self, features: Features) -> bool:
        return features.has_embeddings

    def fit(self, support: SupportSet) -> tuple[Tensor, Tensor]:
        points = support.examples.embeddings
        members = support.truth * support.weights[:, None]
        sums = members.T @ points + self.wording_weight * support.wordings.embeddings  # [classes, width]
        # [examples, classes] The products and squared lengths, with the example taken out of its classes' sums.
        dots = points @ sums.T
        own = members * points.square().sum(1, keepdim=True)
        squares = sums.square().sum(1)
        lengths = (squares - members * (2 * dots - own) + _MIN_SQUARE).sqrt()
        return CENTROID_GAIN * sums.T * (squares + _MIN_SQUARE).rsqrt(), CENTROID_GAIN * (dots - own) / lengths

    def score(self, state: Tensor, texts: ScaledFeatures) -> Tensor:
        return texts.embeddings @ state


@dataclass(frozen=True)
class LabelSimilarityView(View):
    """The cosine of a text's latents with those of each label's wording."""

    name, absolute = "wording", False
    states: States

    @classmethod
    def standard(cls) -> list[Self]:
        return [cls(at_cue(6, 7)), cls(over_text(4, 5, 6, 7)), cls("encoder")]

    def applies(self, features: Features) -> bool:
        return self.states != "encoder" or features.has_embeddings

    def fit(self, support: SupportSet) -> tuple[tuple[Tensor, Tensor], Tensor]:
        coef = support.gain * support.wordings.chosen(self.states).T
        bias, loo_scores = support.debiased(support.examples.chosen(self.states) @ coef)
        return (coef, bias), loo_scores

    def score(self, state: tuple[Tensor, Tensor], texts: ScaledFeatures) -> Tensor:
        coef, bias = state
        return texts.chosen(self.states) @ coef - bias


@dataclass(frozen=True)
class LabelLogProbView(View):
    """The LM's own log-probability of each label, at the cue."""

    name, absolute = "opinion", False
    all_tokens: bool
    """The mean over a label's tokens, rather than its first."""

    @classmethod
    def standard(cls) -> list[Self]:
        return [cls(False), cls(True)]

    def fit(self, support: SupportSet) -> tuple[tuple[Tensor, Tensor], Tensor]:
        scores = support.examples.features.label_scores[:, int(self.all_tokens)]
        # Some LMs are very sure of themselves: scores whose spread is over a nat or so are scaled down.
        scale = (1 + support.balanced @ (scores - support.balanced @ scores).var(-1, correction=0) / 2).rsqrt()
        bias, loo_scores = support.debiased(scale * scores)
        return (scale, bias), loo_scores

    def score(self, state: tuple[Tensor, Tensor], texts: ScaledFeatures) -> Tensor:
        scale, bias = state
        return scale * texts.features.label_scores[:, int(self.all_tokens)] - bias


@dataclass(frozen=True)
class LexicalView(View):
    """Ridge regression on TF-IDF: for emoji, codes, names and languages that the LM lacks."""

    name = "lexical"
    terms: Literal["characters", "words"]
    states: list[int] | None = None
    """Latents that join the terms in one regression, along with any encoder's embeddings."""
    penalty: float = 0.3
    wording_weight: float = 1.0

    @classmethod
    def standard(cls) -> list[Self]:
        return [cls("characters"), cls("words"), cls("characters", BROAD, 1.0, 2.0), cls("words", LOWER, 1.0, 1e-3)]

    def fit(self, support: SupportSet) -> tuple[tuple[ngrams.TfidfIndex, Tensor, Tensor], Tensor]:
        if self.terms not in support.indexes:
            texts = [*support.examples.features.texts, *support.wordings.features.texts]
            terms = ngrams.words if self.terms == "words" else ngrams.characters
            support.indexes[self.terms] = ngrams.TfidfIndex(texts, terms)
        index = support.indexes[self.terms]
        dual_coef, coef, loo_scores = support.cached(self, lambda: self._solve(support, index))
        return (index, dual_coef, coef), loo_scores[: len(support.truth)]

    def _solve(self, support: SupportSet, index: ngrams.TfidfIndex) -> Sequence[Tensor]:
        points = torch.cat([self._points(support.examples), self._points(support.wordings)])
        kernel = points.new_tensor(index.cosines()) + points @ points.T
        dual_coef, loo_scores = probes.fit_dual(kernel + 1, *support.ridge_problem(self.penalty, self.wording_weight))
        return dual_coef, points.T @ dual_coef, loo_scores

    def score(self, state: tuple[ngrams.TfidfIndex, Tensor, Tensor], texts: ScaledFeatures) -> Tensor:
        index, dual_coef, coef = state
        return (dual_coef.new_tensor(index.cosines(texts.features.texts)) + 1) @ dual_coef + self._points(texts) @ coef

    def _points(self, texts: ScaledFeatures) -> Tensor:
        return torch.cat([texts.chosen(self.states), texts.embeddings], 1) if self.states else texts.embeddings[:, :0]


@dataclass(frozen=True)
class RelationView(View):
    """Ridge regression on a few measures of how alike a text's fields are."""

    name = "relation"
    measure: Literal["overlap", "coverage", "rare_terms", "encoder"] | list[int]
    """The cosine of their characters; how much of each the other has, and their lengths; those shares and the cosine
    with terms weighted by IDF; the encoder's cosine; or the cosine of their latents in these bands."""
    penalty: float = 4.0

    @classmethod
    def standard(cls) -> list[Self]:
        return [cls("overlap"), cls("rare_terms"), cls("encoder"), cls([0, 1, 2]), cls([3, 4, 5, 6])]

    def applies(self, features: Features) -> bool:
        return features.field_states.shape[1] > 1 and (self.measure != "encoder" or features.has_embeddings)

    def fit(self, support: SupportSet) -> tuple[tuple[Any, Scaler, Tensor], Tensor]:
        features = support.examples.features
        balanced = support.balanced
        reference: Any = None
        if self.measure == "rare_terms":
            reference = ngrams.idf(ngrams.counts(map("\n".join, features.texts), ngrams.characters), floor=0.1) ** 2
        elif isinstance(self.measure, list):
            reference = Scaler.fit(features.field_states, balanced, pooled=True)
        measures = self._measures(features, reference)
        mean = balanced @ measures
        of_measures = Scaler(mean, (balanced @ (measures - mean).square() + 1e-3).rsqrt())
        problem = (part[: len(measures)] for part in support.ridge_problem(self.penalty, 1.0))
        coef, loo_scores = probes.fit_primal(of_measures(measures).clamp(-LIMIT, LIMIT), *problem)
        return (reference, of_measures, coef), loo_scores

    def score(self, state: tuple[Any, Scaler, Tensor], texts: ScaledFeatures) -> Tensor:
        reference, of_measures, coef = state
        return of_measures(self._measures(texts.features, reference)).clamp(-LIMIT, LIMIT) @ coef

    def _measures(self, features: Features, reference: Any) -> Tensor:
        """[texts, measures] The `reference` is from the examples: each term's weight, or the latents' scaler."""
        pairs = list(combinations(range(min(features.field_states.shape[1], MAX_FIELDS)), 2))
        if self.measure in ("overlap", "coverage", "rare_terms"):
            columns = [column for pair in pairs for column in self._of_characters(features.texts, reference, *pair)]
            return torch.from_numpy(np.stack(columns, 1)).to(features.states)
        if isinstance(self.measure, list):
            vectors = reference(features.field_states)[:, :, self.measure].flatten(2)
        else:
            vectors = features.embeddings[:, 1:]
        return torch.stack([cosine_similarity(vectors[:, a], vectors[:, b], eps=0.1) for a, b in pairs], 1)

    def _of_characters(self, texts: Sequence[Fields], term_weights: Any, *pair: int) -> list[np.ndarray]:
        first, second = (ngrams.counts((text[at] for text in texts), ngrams.characters) for at in pair)
        if self.measure == "overlap":
            return [ngrams.unit_rows(first).multiply(ngrams.unit_rows(second)).sum(1).A1]
        if self.measure == "rare_terms":
            shared, *sizes = (part.sign() @ term_weights for part in (first.minimum(second), first, second))
            return [shared / sizes[0], shared / sizes[1], shared / np.sqrt(sizes[0] * sizes[1])]
        shared, *sizes = (part.sum(1).A1 for part in (first.minimum(second), first, second))
        return [shared / sizes[0], shared / sizes[1], np.log(sizes[0] / sizes[1])]


VIEWS: list[type[View]] = [RidgeView, CentroidView, LabelSimilarityView, LabelLogProbView, LexicalView, RelationView]


def standard_views() -> list[dict[str, Any]]:
    """The list for a new reader, as it is saved."""
    return [{"view": cls.name, "version": cls.version, **asdict(view)} for cls in VIEWS for view in cls.standard()]


def view_from(record: dict[str, Any]) -> View:
    options = dict(record)
    name = options.pop("view", None)
    version = options.pop("version", None)
    for cls in VIEWS:
        if (cls.name, cls.version) == (name, version):
            return cls(**options)
    raise ValueError(f"This batchicl has no version {version} of the view {name!r}. Upgrade batchicl.")
