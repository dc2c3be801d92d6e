"""Tasks in which a text has any number of labels."""

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import ClassLabel, Dataset, Features, List
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_matrix
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import cross_val_score
from tiny import CODES, coded_sets, words, wrap

from batchicl import AutoBatchICL, BatchICLClassifier, analysis
from batchicl.aggregators.probes import Batch, fit_logistic
from batchicl.aggregators.reader.combiner import best_threshold

TEXTS, LABELS = coded_sets(24)
QUERIES, TRUTH = coded_sets(16, start=100)
MATRIX = np.array([[label in own for label in CODES] for own in LABELS]).astype(int)


def reader():
    return wrap(aggregator="reader")


def test_it_gives_each_text_its_labels_or_none():
    model = reader().fit(TEXTS, LABELS)
    assert sum(answer == own for answer, own in zip(model.predict(QUERIES), TRUTH, strict=True)) >= 14
    totals, scope = model.predict_proba(QUERIES).sum(1), model.in_scope(QUERIES)
    assert totals[0] < 0.9 and totals[7] > 2
    assert scope[0] < 0.6 < scope[1:8].min()
    assert model.predict([]) == []
    assert "Labels: billing, login\n" in model.prompts("a")["one_shot"][3]


def test_the_invariants_hold(model_folder, tmp_path):
    model, queries = AutoBatchICL.from_pretrained(model_folder, dtype="float32"), [*QUERIES[:4], words(0, 90)]
    labels = [np.array([list(CODES).index(label) for label in own], dtype=np.int16) for own in LABELS[:10]]
    expected = model.fit(TEXTS[:10], labels, unlabelled=QUERIES).predict_proba(queries)
    assert_allclose(np.concatenate([model.predict_proba([query]) for query in queries]), expected, atol=1e-4)
    model.save_pretrained(tmp_path)
    loaded = AutoBatchICL.from_pretrained(tmp_path)
    assert_allclose(loaded.predict_proba(queries), expected, atol=1e-4)
    assert (loaded.predict(queries), loaded.classes_.dtype) == (model.predict(queries), np.int16)
    model.fit(TEXTS[9::-1], [own[::-1] for own in labels[::-1]], unlabelled=QUERIES)
    assert_array_equal(model.predict_proba(queries), expected)
    model.remove_examples([0]).add_examples(TEXTS[9:10], labels[9:])
    assert_allclose(model.predict_proba(queries), expected, atol=1e-4)


@pytest.mark.slow
def test_every_form_of_labels_gives_the_same_model():
    expected, names = reader().fit(TEXTS, LABELS).predict_proba(QUERIES[:3]), dict(enumerate(CODES))
    numbers = [list(np.flatnonzero(row)) for row in MATRIX]
    column = Dataset.from_dict({"y": numbers}, Features({"y": List(ClassLabel(names=list(CODES)))}))["y"]
    mixed = [own[0] if len(own) == 1 else tuple(own * 2) for own in LABELS]
    for labels in (list(map(set, LABELS)), pd.Series(LABELS), pd.DataFrame(MATRIX, columns=list(CODES)), column, mixed):
        assert_array_equal(reader().fit(TEXTS, labels).predict_proba(QUERIES[:3]), expected)
    for labels in (MATRIX, MATRIX.astype(bool).tolist(), csr_matrix(MATRIX), numbers):
        assert_array_equal(reader().fit(TEXTS, labels, label_names=names).predict_proba(QUERIES[:3]), expected)


def test_a_correction_sticks_and_a_precision_guarantee_is_of_the_whole_set():
    model = reader().fit(TEXTS, LABELS).add_examples(QUERIES[1:3], [["shipping", "login"], []])
    assert model.predict(QUERIES[1:3]) == [["login", "shipping"], []]
    texts, labels = coded_sets(24, start=200)
    assert model.calibrate(texts, labels, 0.5) > 0.5
    with pytest.warns(UserWarning, match="no text will be answered"):
        model.calibrate(texts, [[*own, "login"] if "login" not in own else None for own in labels], 0.5)
    assert model.predict(texts[:2], abstain=True) == [None, None]


def test_what_cannot_take_several_labels_says_so_before_any_pass(lm, monkeypatch):
    fitted = wrap(lm, "reader").fit(TEXTS[:4], LABELS[:4])
    monkeypatch.setattr(lm, "forward", None)
    for call, message in [
        (lambda: wrap(lm, "mean").fit(TEXTS, LABELS), "not multi_label"),
        (lambda: wrap(lm, "reader").fit(TEXTS, LABELS, kind="classification"), "One label is a string"),
        (lambda: wrap(lm, "reader").fit(TEXTS[:3], [["a"], None, ["b"]]), r"labels\[1\]\[0\] is missing"),
        (lambda: wrap(lm, "reader").fit(TEXTS[:2], [["a"], []]), "two different labels"),
        (lambda: wrap(lm, "reader").fit(TEXTS, LABELS, off_topic=["x"]), "list of labels is empty"),
        (lambda: wrap(lm, "reader").fit(TEXTS, LABELS, prior="balanced"), "Leave out prior"),
        (lambda: analysis.uncertainty(fitted, QUERIES), "one label for each text"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_estimator_answers_as_it_was_taught():
    classifier = BatchICLClassifier(reader(), "reader")
    with_unused = np.column_stack([MATRIX, np.zeros(24, int)])
    answers = classifier.fit(TEXTS, with_unused).predict(QUERIES)
    assert answers.shape == classifier.predict_proba(QUERIES).shape == (16, 4)
    assert f1_score(with_unused[:16], answers, average="micro") > 0.85
    frame = pd.DataFrame(MATRIX, columns=list(CODES)).iloc[:, ::-1]
    assert list(classifier.fit(TEXTS, frame).classes_) == list(frame.columns)
    assert classifier.predict(TEXTS[1:2]).tolist() == [[0, 0, 1]]
    assert classifier.fit(TEXTS, LABELS).predict(TEXTS[3:4]) == [["billing", "login"]]
    assert cross_val_score(classifier, TEXTS, MATRIX, cv=2, scoring="f1_micro").mean() > 0.7


def test_the_regression_equals_scikit_learns():
    torch.manual_seed(0)
    inputs, counts = torch.randn(200, 5), torch.rand(200) + 0.5
    truth = (inputs @ torch.arange(5.0) + 2 * torch.randn(200) > 0).float()
    slow = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-8).fit(inputs, truth, counts).coef_[0]
    assert_allclose(
        fit_logistic([Batch.binary(inputs, truth, counts)], torch.zeros(5), torch.full((5,), 2.0)), slow, atol=1e-3
    )


def test_the_threshold_is_near_the_best_for_calibrated_probabilities():
    torch.manual_seed(0)
    probabilities = (2 * torch.randn(20_000) - 3).sigmoid()
    truth = probabilities.bernoulli()
    best = max(f1_score(truth, probabilities >= cut) for cut in np.linspace(0.05, 0.9, 18))
    assert f1_score(truth, probabilities >= best_threshold(probabilities, truth, torch.ones(20_000))) > best - 0.01
    assert f1_score(truth, probabilities >= 0.5) < best - 0.03
