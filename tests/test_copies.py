"""A model can be copied and pickled, and so sent to other processes."""

import copy
import pickle

import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import cross_val_predict
from tiny import LABELS, QUERIES, TEXTS, trained_attention, with_lora, wrap

from batchicl import BatchICLClassifier, analysis

COPIERS = [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]


@pytest.mark.parametrize("route", ["packed", "cached"])
@pytest.mark.parametrize("name", ["mean", "bayes", "attention", "reader"])
def test_a_copy_answers_alike_fitted_or_not(name, route):
    model = wrap(aggregator=trained_attention() if name == "attention" else name, route=route)
    unfitted = [copier(model) for copier in COPIERS]
    expected = model.fit(TEXTS[:4], LABELS[:4]).predict_proba(QUERIES)
    for other in [copier(model) for copier in COPIERS] + [each.fit(TEXTS[:4], LABELS[:4]) for each in unfitted]:
        assert_array_equal(other.predict_proba(QUERIES), expected)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_runs_and_locks_its_own_lm(lm, inputs_of, copier):
    model = wrap(with_lora(lm)).fit(TEXTS[:3], LABELS[:3], kind="generation")
    expected, other = model.generate(QUERIES, 3), copier(model)
    with inputs_of(lm) as calls:
        assert other.generate(QUERIES, 3) == expected
    assert not calls
    assert other.engine.backbone.lock is wrap(other.lm).engine.backbone.lock
    assert other.engine.backbone.lock is not model.engine.backbone.lock


def test_induction_scores_leave_a_model_that_can_be_pickled(lm):
    model = wrap(lm)
    scores = analysis.induction_scores(model)
    assert_array_equal(analysis.induction_scores(pickle.loads(pickle.dumps(model))), scores)


@pytest.mark.slow
def test_cross_validation_in_two_processes_equals_that_in_one():
    classifier, labels = BatchICLClassifier(wrap(aggregator="reader")), ["a", "b"] * 3
    one, two = (
        cross_val_predict(classifier, TEXTS[:6], labels, cv=2, n_jobs=n, method="predict_proba") for n in (1, 2)
    )
    assert abs(one - two).max() < 1e-4  # the processes may differ in their number of threads
