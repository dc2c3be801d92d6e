"""Texts that no class fits, unequal classes, and classes that have only a description."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from tiny import CODES, coded, words, wrap

from batchicl import AutoBatchICL, BatchICLClassifier, analysis
from batchicl.app.cli.main import main
from batchicl.prediction.rules import estimate_log_prior

TEXTS, LABELS = coded(12)
QUERIES, TRUTH = coded(18, start=100)
NOISE = [words(f"noise {n}", 3) for n in range(18)]
# They share a word with a class, so only off-topic examples can tell them apart.
DECOYS = [f"{words(f'decoy {n}', 1)} {list(CODES.values())[n % 3]} joke" for n in range(30)]


def reader():
    return wrap(aggregator="reader")


def separation(model, others):
    return roc_auc_score([1] * len(QUERIES) + [0] * len(others), model.in_scope(QUERIES + others))


def test_scope_needs_no_off_topic_texts_and_improves_with_them():
    model = reader().fit(TEXTS, LABELS)
    assert separation(model, NOISE) > 0.8
    assert model.in_scope(NOISE).mean() < 0.5 < model.in_scope(QUERIES).mean()
    assert model.in_scope(TEXTS).min() >= 0.989
    taught = reader().fit(TEXTS, LABELS, off_topic=DECOYS[:12])
    assert separation(taught, DECOYS[12:]) > max(0.9, separation(model, DECOYS[12:]))
    assert_array_equal(taught.predict_proba(QUERIES), model.predict_proba(QUERIES))


@pytest.mark.slow
def test_the_invariants_hold_with_everything_at_once(model_folder, encoder_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder, encoder=encoder_folder, dtype="float32")
    queries, described = [*QUERIES[:2], NOISE[0], words(0, 90)], {"login": "No way in.", "spam": "Buy {cheap} pills."}

    def fit(step, prior="unlabelled"):
        others = {"unlabelled": QUERIES[::step], "off_topic": NOISE[1:5][::step], "prior": prior}
        model.fit(TEXTS[::step], LABELS[::step], descriptions=dict([*described.items()][::step]), **others)
        return answers(model)

    def answers(model, texts=queries):
        return np.column_stack([model.predict_proba(texts), model.in_scope(texts)])

    expected = fit(1)
    assert_array_equal(fit(-1), expected)
    assert_allclose(np.concatenate([answers(model, [query]) for query in queries]), expected, atol=1e-4)
    assert_allclose(answers(model.remove_examples([0]).add_examples(TEXTS[-1:], LABELS[-1:])), expected, atol=1e-4)
    for prior in ("unlabelled", dict(zip(model.classes_, [1, 2, 3, 4], strict=True))):
        expected = fit(1, prior)
        model.save_pretrained(tmp_path)
        assert_allclose(answers(AutoBatchICL.from_pretrained(tmp_path)), expected, atol=1e-4)
    assert analysis.influence(model, queries[:1]).shape == (1, 12)
    model.save_pretrained(tmp_path, include_examples=False)
    assert not any(NOISE[1].encode() in path.read_bytes() for path in tmp_path.iterdir())


def test_a_prior_multiplies_the_odds_but_does_not_undo_a_correction():
    texts, labels = [*TEXTS[0::3], *TEXTS[1:2]], [*LABELS[0::3], *LABELS[1:2]]
    equal = reader().fit(texts, labels).predict_proba(NOISE[:4])
    for prior in ("examples", {"billing": 0.8, "login": 0.2, "unused": 5}):
        found = reader().fit(texts, labels, prior=prior).predict_proba(NOISE[:4])
        assert_allclose(found[:, 0] / found[:, 1], 4 * equal[:, 0] / equal[:, 1], rtol=1e-3)
    assert reader().fit(texts, labels, prior={"billing": 1, "login": 1e-9}).predict(TEXTS[1:2]) == ["login"]


@pytest.mark.parametrize(("share", "low", "high"), [(0.5, 0.49, 0.51), (0.6, 0.49, 0.55), (0.9, 0.7, 0.9)])
def test_a_clear_difference_in_shares_is_followed_and_a_slight_one_is_not(share, low, high):
    torch.manual_seed(0)
    signs = torch.where(torch.arange(2000) < 2000 * share, 1.0, -1.0)
    logits = (signs + torch.randn(2000))[:, None] * torch.tensor([1.0, -1.0])
    assert low < softmax(estimate_log_prior(logits.numpy()))[0] < high


def test_unlabelled_texts_of_one_class_make_it_likelier_only_on_request():
    one_class = coded(60, start=300)[0][1::3]
    equal, skewed, default = (
        reader().fit(TEXTS, LABELS, unlabelled=one_class, prior=prior).predict_proba(NOISE[:6])[:, 1]
        for prior in ("balanced", "unlabelled", None)
    )
    assert (skewed > equal).all()
    assert_array_equal(default, equal)


@pytest.mark.slow
def test_long_unlabelled_texts_show_the_shares_too_and_doubts_count_them():
    long = [f"{words(n, 40)}. {text}. {words(-n - 1, 40)}" for n, text in enumerate(coded(60, start=300)[0][1::3])]
    billing, login, shipping = reader().fit(TEXTS, LABELS, unlabelled=long, prior="unlabelled").predictor_.log_prior
    assert login > max(billing, shipping) + 1
    skewed = reader().fit(TEXTS, LABELS, prior={"billing": 1e-9, "login": 1, "shipping": 1e-9})
    assert set(analysis.mislabelled_examples(skewed)["likeliest_label"]) == {"login"}


def test_a_weak_readers_bias_is_not_taken_for_unequal_shares():
    torch.manual_seed(0)
    truth = torch.arange(2000) % 20
    logits = torch.nn.functional.one_hot(truth) + 0.5 * torch.randn(2000, 20) + 0.3 * torch.randn(20)
    right = [
        ((logits + prior).argmax(1) == truth).float().mean()
        for prior in (0, torch.tensor(estimate_log_prior(logits.numpy())))
    ]
    assert right[1] > right[0] - 0.01


def test_the_commands_confidence_counts_scope(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder).fit(TEXTS, LABELS)
    model.save_pretrained(tmp_path)
    pd.DataFrame({"text": QUERIES + NOISE}).to_csv(tmp_path / "in.csv", index=False)
    assert main(["predict", f"--model={tmp_path}", f"--input={tmp_path}/in.csv", f"--output={tmp_path}/out.csv"]) == 0
    confidence, probabilities = pd.read_csv(tmp_path / "out.csv").confidence, model.predict_proba(QUERIES + NOISE)
    assert_allclose(confidence, probabilities.max(1) * model.in_scope(QUERIES + NOISE), atol=1e-3)
    assert_allclose(probabilities.sum(1), 1)
    assert confidence[18:].median() < 0.3 < 0.9 < confidence[:18].median()


def test_very_unequal_examples_are_mentioned_once_unless_the_prior_was_chosen():
    texts, labels, model = [*QUERIES[:11], "Buy pills"], ["ordinary"] * 11 + ["spam"], reader()
    with warnings.catch_warnings(action="error"):
        model.fit(texts, labels, prior="balanced")
    with pytest.warns(UserWarning, match="11 examples of 'ordinary' and 1 of 'spam'") as caught:
        model.fit(texts, labels).add_examples(["Hello"], ["ordinary"])
    assert len(caught) == 1


def test_descriptions_alone_classify_and_stand_in_for_one_class(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder).fit([], [], descriptions=CODES)
    assert np.mean(model.predict(QUERIES[:12]) == np.array(TRUTH[:12], dtype=object)) > 0.9
    assert model.in_scope(QUERIES[:3]).min() > 0
    model.save_pretrained(tmp_path, include_examples=False)
    with pytest.warns(UserWarning, match="descriptions of billing"):
        loaded = AutoBatchICL.from_pretrained(tmp_path).fit([], [])
    assert_allclose(loaded.predict_proba(QUERIES[:3]), model.predict_proba(QUERIES[:3]), atol=1e-4)

    kept = [n for n in range(12) if LABELS[n] != "login"]
    model.fit([TEXTS[n] for n in kept], [LABELS[n] for n in kept], descriptions={"login": CODES["login"]})
    assert list(model.predict(QUERIES[:6])) == TRUTH[:6]
    assert len(analysis.mislabelled_examples(model)["example"]) == 8
    several = reader().fit([], [], descriptions=CODES, kind="multi_label")
    assert np.mean(several.predict_proba(QUERIES).argmax(1) == np.arange(18) % 3) > 0.6


def test_a_description_counts_for_a_class_that_has_examples():
    plain, described = (reader().fit(TEXTS, LABELS, descriptions=own) for own in (None, {"login": "locked out"}))
    assert described.predict_proba(["locked out again"])[0, 1] > plain.predict_proba(["locked out again"])[0, 1] + 0.05


def test_the_estimator_takes_them_all():
    options = {"descriptions": {"spam": "Buy pills"}, "prior": "examples"}
    classifier = clone(BatchICLClassifier(reader(), **options)).fit(TEXTS, LABELS, off_topic=NOISE[:3])
    expected = reader().fit(TEXTS, LABELS, off_topic=NOISE[:3], **options)
    assert_array_equal(classifier.predict_proba(QUERIES[:3]), expected.predict_proba(QUERIES[:3]))
    assert_array_equal(classifier.model_.in_scope(QUERIES[:3]), expected.in_scope(QUERIES[:3]))


@pytest.mark.parametrize(
    ("aggregator", "options", "message"),
    [
        ("bayes", {"descriptions": CODES}, "does not support descriptions"),
        ("mean", {"off_topic": NOISE}, "does not support off_topic"),
        ("mean", {"off_topic": NOISE, "kind": "generation"}, "is for classification"),
        ("reader", {"prior": "unlabelled"}, "needs .*texts"),
        ("reader", {"prior": [0.2, 0.8]}, "prior must be"),
        ("reader", {"prior": {"billing": 1}}, "no share for the labels 'login', 'shipping'"),
        ("reader", {"prior": dict.fromkeys(CODES, 0)}, "above 0"),
        ("reader", {"descriptions": ["a"]}, "must be a dict"),
        ("reader", {"descriptions": {"login": " "}}, "must be a sentence"),
        ("reader", {"descriptions": {1: "One."}}, "mix numbers and strings"),
        ("reader", {"off_topic": "one text"}, "off_topic must be a list"),
    ],
)
def test_bad_arguments_are_refused_before_any_pass(lm, monkeypatch, aggregator, options, message):
    monkeypatch.setattr(lm, "forward", None)
    with pytest.raises(ValueError, match=message):
        wrap(lm, aggregator).fit(TEXTS, LABELS, **options)


def test_other_aggregators_have_no_scope_but_can_be_calibrated():
    model = wrap(aggregator="bayes").fit(TEXTS[:3], LABELS[:3])
    with pytest.raises(ValueError, match="does not support in_scope"):
        model.in_scope(QUERIES)
    assert model.calibrate(QUERIES[:6], model.predict(QUERIES[:6]), 0.5) == 1


def test_a_prior_multiplies_the_odds_of_any_aggregator():
    plain, skewed = (
        wrap().fit(["a", "b"], [0, 1], prior=prior).predict_proba(["c"])[0] for prior in (None, {0: 1, 1: 9})
    )
    assert skewed[1] / skewed[0] == pytest.approx(9 * plain[1] / plain[0])
