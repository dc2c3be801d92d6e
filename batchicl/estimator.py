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
from batchicl.task.inputs import as_list, is_several, refuse_errors
from batchicl.task.kinds import from_indicators
from batchicl.task.ordering import categories_of
from batchicl.task.prior import Prior
from batchicl.task.spec import Kind


class BatchICLClassifier(ClassifierMixin, BaseEstimator):
    """Clones share the LM, so cross-validation loads it once.

    Args:
        model: A name for `AutoBatchICL.from_pretrained`, or, to choose how it is loaded, an `AutoBatchICL`.
        aggregator: As in `AutoBatchICL`. "auto" is the model's own.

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

    def fit(self, X: Texts, y: Any, unlabelled: Texts | None = None, off_topic: Texts | None = None) -> Self:
        base = self.model
        if not isinstance(base, AutoBatchICL):
            base = _load(os.fspath(base), _last_change(base))
        options = {name: value for name, value in self.get_params(False).items() if name not in ("model", "aggregator")}
        matrix = from_indicators(y)
        # A data set's column has the labels' names, and a Categorical their order.
        y = y if matrix or hasattr(y, "features") or categories_of(y) else as_list(y, "labels")
        kind: Kind = "multi_label" if matrix or any(map(is_several, y)) else "classification"
        model = base.with_aggregator(base.aggregator if self.aggregator == "auto" else self.aggregator)
        self.model_ = model.fit(X, y, **options, kind=kind, unlabelled=unlabelled, off_topic=off_topic)
        classes = self.model_.classes_
        self._columns = matrix and [list(classes).index(label) for label in matrix[1]]
        classes = classes[self._columns] if self._columns else classes
        # scikit-learn's metrics take no objects other than strings.
        self.classes_ = (
            np.array(list(classes)) if isinstance(classes[0], Enum) and not isinstance(classes[0], str) else classes
        )
        return self

    def predict(self, X: Texts) -> Any:
        check_is_fitted(self)
        predictions = self.model_.predictor_.predict(X)
        refuse_errors(predictions.errors)
        return predictions.chosen[:, self._columns].astype(int) if self._columns else predictions.labels(self.classes_)

    def predict_proba(self, X: Texts) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict_proba(X)[:, self._columns or slice(None)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.dict = True
        tags.classifier_tags.multi_label = True
        return tags


def _last_change(name: str | os.PathLike[str]) -> int:
    """So that a folder that was saved again is loaded again."""
    return os.stat(name).st_mtime_ns if os.path.isdir(name) else 0


@lru_cache(maxsize=2)
def _load(name: str, modified: int) -> AutoBatchICL:
    return AutoBatchICL.from_pretrained(name)
