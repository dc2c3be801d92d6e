from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from tiny import LABELS, QUERIES, TEXTS, wrap

from batchicl import BatchICLClassifier
from batchicl.wrappers.model import loading

X, Y = [f"{n} {text}" for n in range(2) for text in TEXTS], LABELS * 2


def test_scikit_learn_loads_the_lm_once(model_folder, monkeypatch):
    loads, load = [], loading.load
    monkeypatch.setattr(loading, "load", lambda *args, **options: loads.append(args) or load(*args, **options))
    classifier = BatchICLClassifier(model_folder)
    assert len(cross_val_score(classifier, X, Y, cv=2, scoring="neg_log_loss", error_score="raise")) == 2
    grid = {"aggregator": ["reader", "mean"], "instruction": ["Sort it."]}
    best = GridSearchCV(classifier, grid, cv=2, error_score="raise").fit(X, Y).best_estimator_
    assert best.model_.aggregator_.name == best.aggregator
    assert best.model_.prompts("a")["zero_shot"].startswith("Sort it.")
    assert len(loads) == 1


def test_a_clone_shares_a_loaded_model_and_leaves_it_unfitted():
    model = wrap(aggregator="bayes")
    pipeline = clone(make_pipeline(make_column_transformer(("passthrough", ["note"])), BatchICLClassifier(model)))
    with pytest.raises(NotFittedError):
        pipeline[-1].predict(QUERIES)
    pipeline.fit(pd.DataFrame({"id": range(len(X)), "note": X}), Y)
    assert pipeline[-1].model_.lm is model.lm and not hasattr(model, "classes_")
    ours = pipeline.predict_proba(pd.DataFrame({"id": 0, "note": QUERIES}))
    assert_array_equal(ours, model.fit(X, Y).predict_proba(QUERIES))


def test_every_kind_of_column_gives_the_same():
    model = wrap(aggregator="reader")
    expected = model.fit(TEXTS, LABELS).predict_proba(QUERIES)
    for kind in (
        np.array,
        pa.array,
        pd.DataFrame,
        lambda values: pd.DataFrame({"text": values}),
        lambda values: pd.Series(values, index=range(len(values), 0, -1), dtype="category"),
        lambda values: datasets.Dataset.from_dict({"text": values})["text"],
    ):
        assert_array_equal(model.fit(kind(TEXTS), kind(LABELS)).predict_proba(kind(QUERIES)), expected)
    data = datasets.Dataset.from_dict({"text": TEXTS, "label": LABELS}).class_encode_column("label")
    assert_array_equal(model.fit(data["text"], data["label"]).predict_proba(QUERIES), expected)
    assert list(model.classes_) == [0, 1, 2, 3]


@pytest.mark.parametrize("aggregator", ["reader", "mean"])
def test_threads_that_predict_at_once_get_their_own_answers(aggregator):
    model = wrap(aggregator=aggregator).fit(TEXTS, LABELS)
    batches = [[f"{query} {n}" for query in QUERIES[: n % 3 + 1]] for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(model.predict_proba, batches))
    for ours, batch in zip(together, batches, strict=True):
        assert_allclose(ours, model.predict_proba(batch), atol=1e-5)
