"""The views, each of which is one cheap way to score a text's classes. `RidgeView` is the main one.

Later stages see only the views' scores, which mean the same for every LM. The numbers in this file are rough choices,
not tuned one by one: training weighs the views as they are, so saved weights depend on every one of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from itertools import combinations
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, pad

from batchicl.aggregators import probes
from batchicl.aggregators.probes import Scaler
from batchicl.aggregators.reader.features import BROAD, LOWER, Features, at_cue, describe_states, over_text
from batchicl.aggregators.reader.support import ScaledFeatures, Solve, States, SupportSet
from batchicl.task.template import Fields
from batchicl.utils import ngrams

# With this weight, a class's wording has next to no say in a regression.
IGNORED_WORDING = 1e-3
# The gain brings a centroid's cosines to the size of logits.
CENTROID_GAIN = 10.0
# A floor is added to a centroid's squared length, so that one near zero does not turn rounding noise into scores.
MIN_SQUARED_LENGTH = 0.01
# Only this many of a text's first fields are compared, each with each.
MAX_FIELDS = 6
# A measure of two fields is clipped at this many standard deviations.
MEASURE_LIMIT = 3.0
# A floor is added to a measure's variance, so that one which hardly varies among the examples is not blown up.
MIN_MEASURE_VARIANCE = 1e-3
# A term that every example has still gets this IDF.
MIN_IDF = 0.1


@dataclass(frozen=True)
class View(ABC):
    """A view is a recipe for a probe. Its fields are saved with the reader, so they must be JSON data."""

    name: ClassVar[str]
    version: ClassVar[int] = 1
    """Saved weights depend on a view's exact scores. To change those, keep the class and add the next version."""
    absolute: ClassVar[bool] = True
    """If true, a text's scores mean something by their level, and not only against one another."""

    @classmethod
    @abstractmethod
    def standard(cls) -> list[Self]:
        """Return the views of this class that a new reader has."""

    @property
    def title(self) -> str:
        """The title tells the view from others by the options that it sets, as in "ridge(states=cue 3 4)"."""
        options = []
        for option in fields(self):
            value = getattr(self, option.name)
            if value == option.default:
                continue
            if option.name == "states" and isinstance(value, list):
                value = describe_states(value)
            options.append(f"{option.name}={value}")
        return f"{self.name}({', '.join(options)})" if options else self.name

    def applies(self, features: Features) -> bool:
        """Tell whether the features have what this view needs, such as embeddings. If not, its scores are 0."""
        return True

    @abstractmethod
    def fit(self, support: SupportSet) -> tuple[Any, Tensor]:
        """Return the fitted values, such as coefficients, and the leave-one-out scores [examples, classes]."""

    @abstractmethod
    def score(self, fitted: Any, texts: ScaledFeatures) -> Tensor:
        """Return scores [texts, classes] by the values from `fit`. A text's must not depend on the other texts."""

    def _solution(self, support: SupportSet, solve: Solve) -> Sequence[Tensor]:
        """Return the result of `solve`, through the support set's cache if it has one."""
        if support.solutions is None:
            return solve()
        return support.solutions.look_up([repr(self), self.version], solve)


@dataclass(frozen=True)
class RidgeView(View):
    """The view scores by ridge regression on some states, so a query's cost does not grow with the examples."""

    name = "ridge"
    states: States
    penalty: float = 0.3
    wording_weight: float = 2.0
    """Each class's wording joins the examples, and counts as this many."""

    @classmethod
    def standard(cls) -> list[Self]:
        return [
            cls(at_cue(3, 4)),
            cls(at_cue(5)),
            cls(at_cue(6)),
            cls(at_cue(7, 8)),
            cls(over_text(2, 3, 4)),
            cls(over_text(5, 6, 7)),
            cls(BROAD, penalty=3.0),
            # The last two suit labels whose wording means nothing, or that are about a text's form, not its sense.
            cls(BROAD, wording_weight=IGNORED_WORDING),
            cls(LOWER, wording_weight=IGNORED_WORDING),
        ]

    def applies(self, features: Features) -> bool:
        return self.states != "encoder" or features.has_embeddings

    def fit(self, support: SupportSet) -> tuple[tuple[Tensor, Tensor], Tensor]:
        coef, intercepts, loo_scores = self._solution(support, lambda: self._solve(support))
        return (coef, intercepts), loo_scores[: len(support.truth)]

    def score(self, fitted: tuple[Tensor, Tensor], texts: ScaledFeatures) -> Tensor:
        coef, intercepts = fitted
        return texts.chosen(self.states) @ coef + intercepts

    def _solve(self, support: SupportSet) -> Sequence[Tensor]:
        """Return the coefficients, the intercepts, and the leave-one-out scores of the examples and the wordings."""
        points = torch.cat([support.examples.chosen(self.states), support.wordings.chosen(self.states)])
        targets, penalties = support.ridge_problem(self.penalty, self.wording_weight)
        # Both forms give the same solution, and the primal one is quicker for many rows. Each adds an input of 1.
        if len(points) > 2 * points.shape[1]:
            coef, loo_scores = probes.fit_primal(pad(points, (0, 1), value=1.0), targets, penalties)
            return coef[:-1], coef[-1], loo_scores
        dual_coef, loo_scores = probes.fit_dual(points @ points.T + 1, targets, penalties)
        return points.T @ dual_coef, dual_coef.sum(0), loo_scores


@dataclass(frozen=True)
class CentroidView(View):
    """The view scores by the cosine of a text's embedding with each class's mean embedding.

    With many classes and few examples, it beats ridge regression.
    """

    name = "centroid"
    wording_weight: float = 1.0

    @classmethod
    def standard(cls) -> list[Self]:
        return [cls()]

    def applies(self, features: Features) -> bool:
        return features.has_embeddings

    def fit(self, support: SupportSet) -> tuple[Tensor, Tensor]:
        points = support.examples.embeddings
        members = support.truth * support.weights[:, None]  # [examples, classes]
        sums = members.T @ points + self.wording_weight * support.wordings.embeddings  # [classes, width]
        squared_lengths = sums.square().sum(1)
        coef = CENTROID_GAIN * sums.T * (squared_lengths + MIN_SQUARED_LENGTH).rsqrt()

        # For leave-one-out, each example is taken out of its classes' sums, in both the products and the lengths.
        dots = points @ sums.T  # [examples, classes]
        own_dots = members * points.square().sum(1, keepdim=True)
        loo_lengths = (squared_lengths - members * (2 * dots - own_dots) + MIN_SQUARED_LENGTH).sqrt()
        return coef, CENTROID_GAIN * (dots - own_dots) / loo_lengths

    def score(self, fitted: Tensor, texts: ScaledFeatures) -> Tensor:
        return texts.embeddings @ fitted


@dataclass(frozen=True)
class LabelSimilarityView(View):
    """The view scores by the cosine of a text's states with those of each class's wording."""

    name = "wording"
    absolute = False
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

    def score(self, fitted: tuple[Tensor, Tensor], texts: ScaledFeatures) -> Tensor:
        coef, bias = fitted
        return texts.chosen(self.states) @ coef - bias


@dataclass(frozen=True)
class LabelLogProbView(View):
    """The view scores by the LM's own log-probability of each label, at the cue."""

    name = "opinion"
    absolute = False
    all_tokens: bool
    """If true, the score is the mean over a label's tokens, rather than that of its first token."""

    @classmethod
    def standard(cls) -> list[Self]:
        return [cls(all_tokens=False), cls(all_tokens=True)]

    def fit(self, support: SupportSet) -> tuple[tuple[Tensor, Tensor], Tensor]:
        scores = self._label_scores(support.examples)
        # Some LMs are very sure of themselves, so scores whose spread is over a nat or so are scaled down.
        centred = scores - support.balanced @ scores
        variance = support.balanced @ centred.var(-1, correction=0)
        scale = (1 + variance / 2).rsqrt()
        bias, loo_scores = support.debiased(scale * scores)
        return (scale, bias), loo_scores

    def score(self, fitted: tuple[Tensor, Tensor], texts: ScaledFeatures) -> Tensor:
        scale, bias = fitted
        return scale * self._label_scores(texts) - bias

    def _label_scores(self, texts: ScaledFeatures) -> Tensor:
        return texts.features.label_scores[:, int(self.all_tokens)]


@dataclass(frozen=True)
class LexicalView(View):
    """The view scores by ridge regression on TF-IDF, for emoji, codes, names and languages that the LM lacks."""

    name = "lexical"
    terms: Literal["characters", "words"]
    states: list[int] | None = None
    """Any states that are named here join the terms in one regression, along with any embeddings."""
    penalty: float = 0.3
    wording_weight: float = 1.0

    @classmethod
    def standard(cls) -> list[Self]:
        return [
            cls("characters"),
            cls("words"),
            cls("characters", BROAD, penalty=1.0, wording_weight=2.0),
            cls("words", LOWER, penalty=1.0, wording_weight=IGNORED_WORDING),
        ]

    def fit(self, support: SupportSet) -> tuple[tuple[ngrams.TfidfIndex, Tensor, Tensor], Tensor]:
        index = self._shared_index(support)
        dual_coef, coef, loo_scores = self._solution(support, lambda: self._solve(support, index))
        return (index, dual_coef, coef), loo_scores[: len(support.truth)]

    def score(self, fitted: tuple[ngrams.TfidfIndex, Tensor, Tensor], texts: ScaledFeatures) -> Tensor:
        index, dual_coef, coef = fitted
        cosines = dual_coef.new_tensor(index.cosines(texts.features.texts))
        return (cosines + 1) @ dual_coef + self._points(texts) @ coef

    def _shared_index(self, support: SupportSet) -> ngrams.TfidfIndex:
        if self.terms not in support.indexes:
            texts = [*support.examples.features.texts, *support.wordings.features.texts]
            terms_of = ngrams.words if self.terms == "words" else ngrams.characters
            support.indexes[self.terms] = ngrams.TfidfIndex(texts, terms_of)
        return support.indexes[self.terms]

    def _solve(self, support: SupportSet, index: ngrams.TfidfIndex) -> Sequence[Tensor]:
        """Return the dual coefficients for the terms, the coefficients for the points, and the leave-one-out scores."""
        points = torch.cat([self._points(support.examples), self._points(support.wordings)])
        kernel = points.new_tensor(index.cosines()) + points @ points.T
        targets, penalties = support.ridge_problem(self.penalty, self.wording_weight)
        dual_coef, loo_scores = probes.fit_dual(kernel + 1, targets, penalties)
        return dual_coef, points.T @ dual_coef, loo_scores

    def _points(self, texts: ScaledFeatures) -> Tensor:
        """Return the dense inputs [texts, width] that join the terms. Without `states`, the width is 0."""
        if not self.states:
            return texts.embeddings[:, :0]
        return torch.cat([texts.chosen(self.states), texts.embeddings], 1)


@dataclass(frozen=True)
class RelationView(View):
    """The view scores by ridge regression on a few measures of how alike a text's fields are."""

    name = "relation"
    measure: Literal["overlap", "coverage", "rare_terms", "encoder"] | list[int]
    """Each pair of fields is measured in one of these ways:

    - "overlap": the cosine of their character n-grams.
    - "coverage": the share of each one's n-grams that the other has, and the log ratio of their lengths.
    - "rare_terms": those two shares and the cosine, with n-grams weighted by IDF.
    - "encoder": the cosine of their embeddings.
    - A list of bands: the cosine of their states in those bands.
    """
    penalty: float = 4.0

    @classmethod
    def standard(cls) -> list[Self]:
        return [cls("overlap"), cls("rare_terms"), cls("encoder"), cls([0, 1, 2]), cls([3, 4, 5, 6])]

    def applies(self, features: Features) -> bool:
        return features.has_several_fields and (self.measure != "encoder" or features.has_embeddings)

    def fit(self, support: SupportSet) -> tuple[tuple[Any, Scaler, Tensor], Tensor]:
        reference = self._reference(support)
        measures = self._measures(support.examples.features, reference)
        mean = support.balanced @ measures
        variance = support.balanced @ (measures - mean).square()
        scaler = Scaler(mean, (variance + MIN_MEASURE_VARIANCE).rsqrt())
        inputs = scaler(measures).clamp(-MEASURE_LIMIT, MEASURE_LIMIT)

        # A wording has no fields to relate, so its rows are dropped.
        targets, penalties = support.ridge_problem(self.penalty, wording_weight=1.0)
        coef, loo_scores = probes.fit_primal(inputs, targets[: len(inputs)], penalties[: len(inputs)])
        return (reference, scaler, coef), loo_scores

    def score(self, fitted: tuple[Any, Scaler, Tensor], texts: ScaledFeatures) -> Tensor:
        reference, scaler, coef = fitted
        measures = self._measures(texts.features, reference)
        return scaler(measures).clamp(-MEASURE_LIMIT, MEASURE_LIMIT) @ coef

    def _reference(self, support: SupportSet) -> Any:
        """Return what the measure needs to know of the examples: each term's weight, the states' scaler, or None."""
        features = support.examples.features
        if self.measure == "rare_terms":
            counts = ngrams.counts(map("\n".join, features.texts), ngrams.characters)
            return ngrams.idf(counts, floor=MIN_IDF) ** 2
        if isinstance(self.measure, list):
            return Scaler.fit(features.field_states, support.balanced, pooled=True)
        return None

    def _measures(self, features: Features, reference: Any) -> Tensor:
        """Return the measures [texts, measures] of every pair of fields."""
        field_count = min(features.field_states.shape[1], MAX_FIELDS)
        pairs = list(combinations(range(field_count), 2))
        if self.measure in ("overlap", "coverage", "rare_terms"):
            columns = [column for pair in pairs for column in self._of_characters(features.texts, reference, pair)]
            return torch.from_numpy(np.stack(columns, 1)).to(features.states)
        if isinstance(self.measure, list):
            vectors = reference(features.field_states)[:, :, self.measure].flatten(2)
        else:
            vectors = features.embeddings[:, 1:]
        return torch.stack([cosine_similarity(vectors[:, a], vectors[:, b], eps=0.1) for a, b in pairs], 1)

    def _of_characters(self, texts: Sequence[Fields], term_weights: Any, pair: tuple[int, int]) -> list[np.ndarray]:
        """Return the measures, each [texts], that compare the character n-grams of one pair of fields."""
        first = ngrams.counts((text[pair[0]] for text in texts), ngrams.characters)
        second = ngrams.counts((text[pair[1]] for text in texts), ngrams.characters)
        if self.measure == "overlap":
            return [ngrams.unit_rows(first).multiply(ngrams.unit_rows(second)).sum(1).A1]
        all_counts = first.minimum(second), first, second
        if self.measure == "rare_terms":
            shared, first_size, second_size = (counts.sign() @ term_weights for counts in all_counts)
            return [shared / first_size, shared / second_size, shared / np.sqrt(first_size * second_size)]
        shared, first_size, second_size = (counts.sum(1).A1 for counts in all_counts)
        return [shared / first_size, shared / second_size, np.log(first_size / second_size)]


VIEWS: list[type[View]] = [RidgeView, CentroidView, LabelSimilarityView, LabelLogProbView, LexicalView, RelationView]


def standard_views() -> list[dict[str, Any]]:
    """Return a new reader's views, as the records that its config saves."""
    return [{"view": cls.name, "version": cls.version, **asdict(view)} for cls in VIEWS for view in cls.standard()]


def view_from(record: dict[str, Any]) -> View:
    """Return the view that a saved record describes."""
    options = dict(record)
    name = options.pop("view", None)
    version = options.pop("version", None)
    for cls in VIEWS:
        if (cls.name, cls.version) == (name, version):
            return cls(**options)
    raise ValueError(f"This batchicl has no version {version} of the view {name!r}. Upgrade batchicl.")
