"""`AutoBatchICL` as a scikit-learn classifier."""

import os
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from functools import lru_cache
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from batchicl.aggregators import Aggregator
from batchicl.auto import AutoBatchICL
from batchicl.options import DEFAULT_MODEL
from batchicl.prediction.model import Texts
from batchicl.task.indicators import from_indicators
from batchicl.task.inputs import as_list, is_several, refuse_errors
from batchicl.task.levels import from_levels
from batchicl.task.ordering import categories_of
from batchicl.task.prior import Prior
from batchicl.task.spec import Kind


class BatchICLClassifier(ClassifierMixin, BaseEstimator):
    """This scikit-learn classifier wraps `AutoBatchICL`. Its clones share the LM, so cross-validation loads it once.

    Args:
        model: A name for `AutoBatchICL.from_pretrained`, or, to choose how it is loaded, an `AutoBatchICL`.
        aggregator: An aggregator or its name, as `AutoBatchICL` takes it. "auto" keeps the model's own.

    The other arguments, and the keywords of `fit`, are those of `AutoBatchICL.fit`.
    After `fit`, `model_` is the fitted `AutoBatchICL`. With several labels, `predict` answers as `y` was given: with
    lists, or with a matrix of 0s and 1s.

    Example:
        >>> BatchICLClassifier(model).fit(texts, labels).score(texts, labels)
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | AutoBatchICL = DEFAULT_MODEL,
        aggregator: str | Aggregator = "auto",
        *,
        instruction: str | None = None,
        template: str | None = None,
        label_names: Mapping[Any, str] | None = None,
        label_order: Sequence[Any] | None = None,
        list_labels: bool | None = None,
        descriptions: Mapping[Any, str] | None = None,
        prior: Prior | None = None,
        new_classes: Collection[Any] = (),
    ) -> None:
        self.model = model
        self.aggregator = aggregator
        self.instruction = instruction
        self.template = template
        self.label_names = label_names
        self.label_order = label_order
        self.list_labels = list_labels
        self.descriptions = descriptions
        self.prior = prior
        self.new_classes = new_classes

    def fit(
        self,
        X: Texts,
        y: Any,
        unlabelled: Texts | None = None,
        off_topic: Texts | None = None,
        sample_weight: Any = None,
    ) -> Self:
        """Fit a model to the texts `X` and their labels `y`, which may be lists of labels or an indicator matrix."""
        model = self._unfitted_model()
        options = {name: value for name, value in self.get_params(False).items() if name not in ("model", "aggregator")}
        if tree := from_levels(y, is_stated=False):  # a DataFrame of levels gives one path for each text
            y, _ = tree
        indicators = from_indicators(y)
        # A list would lose a table's titles, the names in a data set's column, and the order of a Categorical.
        if not (indicators or hasattr(y, "features") or categories_of(y)):
            y = as_list(y, "labels")
        kind: Kind = "multi_label" if indicators or any(map(is_several, y)) else "classification"
        self.model_ = model.fit(X, y, sample_weight, **options, kind=kind, unlabelled=unlabelled, off_topic=off_topic)

        # The model sorts its classes, but answers must follow the columns of an indicator matrix.
        classes = self.model_.classes_
        self._columns: list[int] | None = None
        if indicators:
            _, column_labels = indicators
            self._columns = [list(classes).index(label) for label in column_labels]
            classes = classes[self._columns]
        # scikit-learn's metrics take no objects other than strings.
        if isinstance(classes[0], Enum) and not isinstance(classes[0], str):
            classes = np.array(list(classes))
        self.classes_ = classes
        return self

    def _unfitted_model(self) -> AutoBatchICL:
        """Return a model of this estimator's own, which shares its LM with the model that was given or loaded."""
        base = self.model
        if not isinstance(base, AutoBatchICL):
            base = _load(os.fspath(base), _last_change(base))
        return base.with_aggregator(base.aggregator if self.aggregator == "auto" else self.aggregator)

    def predict(self, X: Texts) -> Any:
        """Return each text's label or labels, in the form in which `y` was given to `fit`."""
        check_is_fitted(self)
        predictions = self.model_.predictor_.predict(X)
        refuse_errors(predictions.errors)
        if self._columns:
            return predictions.chosen[:, self._columns].astype(int)
        return predictions.labels(self.classes_)

    def predict_proba(self, X: Texts) -> np.ndarray:
        """Return the probabilities [texts, classes], with the columns in the order of `classes_`."""
        check_is_fitted(self)
        probabilities = self.model_.predict_proba(X)
        return probabilities[:, self._columns] if self._columns else probabilities

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.dict = True
        tags.classifier_tags.multi_label = True
        return tags


def _last_change(name: str | os.PathLike[str]) -> int:
    """Return when a model's folder last changed, or 0 for a name on the Hub."""
    return os.stat(name).st_mtime_ns if os.path.isdir(name) else 0


@lru_cache(maxsize=2)
def _load(name: str, modified: int) -> AutoBatchICL:
    """Load a model once. `modified` is only a part of the cache's key, so that a folder saved again is loaded again."""
    return AutoBatchICL.from_pretrained(name)
