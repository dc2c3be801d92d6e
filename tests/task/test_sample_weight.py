"""`sample_weight`, and the origins that carry it through edits and saves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tiny import QUERIES, coded, wrap

from batchicl import AutoBatchICL, BatchICLClassifier, analysis
from batchicl.aggregators import ReaderAggregator

TEXTS, LABELS = coded(9)
WEIGHTS = [3, 1, 0.2, 1, 2, 1, 1, 1, 0.5]


@pytest.mark.parametrize("aggregator", ["reader", "mean", "bayes"])
def test_weights_move_the_answers_in_any_order_and_a_weight_of_0_leaves_an_example_out(aggregator):
    model = wrap(aggregator=aggregator)
    plain = model.fit(TEXTS, LABELS).predict_proba(QUERIES)
    assert_array_equal(model.fit(TEXTS, LABELS, [1] * 9).predict_proba(QUERIES), plain)
    weighted = model.fit(TEXTS, LABELS, sample_weight=np.array(WEIGHTS)).predict_proba(QUERIES)
    assert np.abs(weighted - plain).max() > 1e-4
    assert_array_equal(model.fit(TEXTS[::-1], LABELS[::-1], WEIGHTS[::-1]).predict_proba(QUERIES), weighted)
    assert_array_equal(model.fit([*TEXTS, "x"], [*LABELS, "login"], [1] * 9 + [0]).predict_proba(QUERIES), plain)


def test_a_weight_of_2_is_a_copy_for_the_reader():
    model = wrap(aggregator=ReaderAggregator.from_pretrained(context="zero_shot"))
    doubled = model.fit(TEXTS, LABELS, [2] + [1] * 8).predict_proba(QUERIES)
    assert_allclose(model.fit([*TEXTS, TEXTS[0]], [*LABELS, LABELS[0]]).predict_proba(QUERIES), doubled, atol=1e-4)


def test_weights_stay_with_their_examples_through_edits_and_a_save(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32", progress=False).fit(TEXTS, LABELS, WEIGHTS)
    model.remove_examples([1]).add_examples([TEXTS[0], "new text"], ["login", "billing"]).save_pretrained(tmp_path)
    loaded = AutoBatchICL.from_pretrained(tmp_path, progress=False)
    assert [example.weight for example in loaded.examples_] == [3, *WEIGHTS[2:], 1]
    text, label = loaded.examples_[0]
    assert (text, label, loaded.examples_[0].source) == (TEXTS[0], "login", "person")

    texts, labels = zip(*loaded.examples_, strict=True)
    fresh = wrap(aggregator="reader").fit(texts, labels, [3, *WEIGHTS[2:], 1])
    assert_allclose(loaded.predict_proba(QUERIES), fresh.predict_proba(QUERIES), atol=1e-4)
    assert fresh.identity() != fresh.fit(texts, labels).identity()


def test_the_analyses_and_scikit_learn_heed_the_weights():
    model = wrap(aggregator="reader").fit(TEXTS, LABELS, WEIGHTS)
    wanted = model.predict_proba(QUERIES[:1])
    assert_allclose(analysis.uncertainty(model, QUERIES[:1])["confidence"], wanted.max(1), atol=1e-4)
    classifier = BatchICLClassifier(model).fit(TEXTS, LABELS, sample_weight=WEIGHTS)
    assert_allclose(classifier.predict_proba(QUERIES[:1]), wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1] * 8, "9 examples, but sample_weight has 8"),
        ([-1] + [1] * 8, r"sample_weight\[0\] is -1"),
        ([1, float("nan")] + [1] * 7, r"sample_weight\[1\] is nan"),
        (["1"] * 9, "finite number"),
        ([0] * 9, "Every value"),
        ([1, 0, 0] * 3, "two classes|no example"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        wrap().fit(TEXTS, LABELS, weights)
