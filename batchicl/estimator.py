"""`AutoBatchICL` as a scikit-learn classifier."""

import os
from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from batchicl.aggregators import Aggregator
from batchicl.auto import AutoBatchICL, Texts, learner_of
from batchicl.options import DEFAULT_MODEL


class BatchICLClassifier(ClassifierMixin, BaseEstimator):
    """Clones share the LM, so cross-validation loads it once.

    Args:
        model: A name for `AutoBatchICL.from_pretrained`, or, to choose how it is loaded, an `AutoBatchICL`.
        aggregator: As in `AutoBatchICL`. "auto" is the model's own.

    The other arguments, and `unlabelled` in `fit`, are those of `AutoBatchICL.fit`.
    After `fit`, `model_` is the fitted `AutoBatchICL`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | AutoBatchICL = DEFAULT_MODEL,
        aggregator: str | Aggregator = "auto",
        *,
        instruction: str | None = None,
        template: str | None = None,
        label_names: Mapping[Any, str] | None = None,
        list_labels: bool | None = None,
    ) -> None:
        self.model, self.aggregator = model, aggregator
        self.instruction, self.template = instruction, template
        self.label_names, self.list_labels = label_names, list_labels

    def fit(self, X: Texts, y: Any, unlabelled: Texts | None = None) -> Self:
        base = self.model
        if not isinstance(base, AutoBatchICL):
            base = _loaded(os.fspath(base), _modified(base))
        options = {name: getattr(self, name) for name in ("instruction", "template", "label_names", "list_labels")}
        model = base.with_aggregator(learner_of(base).aggregator if self.aggregator == "auto" else self.aggregator)
        self.model_ = model.fit(X, y, **options, kind="classification", unlabelled=unlabelled)
        classes = self.model_.classes_
        # scikit-learn's metrics take no objects other than strings.
        self.classes_ = (
            np.array(list(classes)) if isinstance(classes[0], Enum) and not isinstance(classes[0], str) else classes
        )
        return self

    def predict(self, X: Texts) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Texts) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.predict_proba(X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.dict = True
        return tags


def _modified(name: str | os.PathLike[str]) -> int:
    """So that a folder that was saved again is loaded again."""
    return os.stat(name).st_mtime_ns if os.path.isdir(name) else 0


@lru_cache(maxsize=2)
def _loaded(name: str, modified: int) -> AutoBatchICL:
    return AutoBatchICL.from_pretrained(name)
