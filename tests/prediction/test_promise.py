"""The promised precision: its statistics, and its way through a model."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.stats import binomtest
from tiny import coded, wrap

from batchicl import AutoBatchICL
from batchicl.prediction.calibration import RISK, AbstentionThreshold, rows_needed, why_none

TEXTS, LABELS = coded(12)
TRAFFIC, TRUTH = coded(60, start=100)
NOISE = [f"qq{n} wq {n * 7}" for n in range(20)]


@pytest.mark.parametrize("curve", [lambda s: s, lambda s: s**0.3, lambda s: 0.89 + 0 * s], ids=["true", "shy", "flat"])
def test_the_promise_is_broken_in_at_most_a_tenth_of_the_draws(curve):
    chance, grid, broken, answered = np.random.default_rng(0), np.linspace(0, 1, 2001), [], []
    for _ in range(400):
        scores = chance.random(300)
        promise = AbstentionThreshold.fit(scores, chance.random(300) < curve(scores), 0.9)
        given = curve(grid[promise.answers(grid)])
        broken.append(given.sum() < 0.9 * len(given))
        answered.append(promise.answered)
    assert np.mean(broken) <= RISK
    # Refusing everything would keep any promise. Here the top 60% is 90% right.
    assert np.mean(answered) > 0.2 or curve(0.5) != 0.5**0.3


def test_the_rows_needed_are_those_of_an_exact_test():
    for precision in (0.8, 0.9, 0.95, 0.99):
        rows = rows_needed(precision)
        passes = [binomtest(n, n, precision, "greater").pvalue <= RISK for n in (rows - 1, rows)]
        assert passes == [False, True]
        assert AbstentionThreshold.fit(np.linspace(0.5, 1, rows), np.ones(rows, bool), precision).answered == 1


def test_equal_scores_stand_or_fall_together():
    right = np.arange(60) < 50
    assert AbstentionThreshold.fit(np.linspace(1, 0.5, 60), right, 0.9).answered >= 50 / 60
    assert AbstentionThreshold.fit(np.full(60, 0.7), right, 0.9).answered == 0


def test_when_nothing_can_be_promised_it_says_whether_more_rows_would_help():
    scores = np.linspace(1, 0.5, 40)
    assert "are needed" in why_none(scores, np.arange(40) % 20 != 0, 0.9)
    assert "fall short" in why_none(scores, np.arange(40) % 2 != 0, 0.9)


def test_a_calibrated_model_abstains_and_is_saved(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(TEXTS, LABELS)
    with pytest.raises(ValueError, match="Call calibrate first"):
        model.predict(TRAFFIC, abstain=True)
    texts, labels = TRAFFIC + NOISE, TRUTH + [None] * 20
    share = model.calibrate(texts, labels, 0.85, plot=tmp_path / "promise.png")
    answers = model.predict(texts, abstain=True)
    given = [(answer, label) for answer, label in zip(answers, labels, strict=True) if answer is not None]
    assert 0.5 < share == len(given) / 80 < 1
    assert np.mean([answer == label for answer, label in given]) >= 0.85
    assert None not in model.predict(texts)
    assert (tmp_path / "promise.png").stat().st_size > 5000

    model.save_pretrained(tmp_path / "saved")
    assert_array_equal(AutoBatchICL.from_pretrained(tmp_path / "saved").predict(texts, abstain=True), answers)
    model.save_pretrained(tmp_path / "bare", include_examples=False)
    assert TRAFFIC[0] not in json.dumps([path.read_text(errors="ignore") for path in (tmp_path / "bare").iterdir()])


def test_bad_calibration_rows_are_refused_before_any_pass(monkeypatch, tmp_path):
    model = wrap(aggregator="reader").fit(TEXTS, LABELS)
    monkeypatch.setattr(model.lm, "forward", None)
    with pytest.raises(ValueError, match=r"at least 45 calibration rows.* there are 30"):
        model.calibrate(TRAFFIC[:30], TRUTH[:30], 0.95)
    with pytest.warns(UserWarning, match="Leaving out 12"), pytest.raises(ValueError, match="there are 0"):
        model.calibrate(TEXTS, LABELS, 0.5)
    with pytest.raises(ValueError, match="'other' is not one of the model's"):
        model.calibrate(TRAFFIC, ["other", *TRUTH[1:]])
    with pytest.raises(ValueError, match="between 0 and 1"):
        model.calibrate(TRAFFIC, TRUTH, 95)
    with pytest.raises(ValueError, match="Cannot draw"):
        model.calibrate(TRAFFIC, TRUTH, plot=tmp_path / "missing/plot.png")


def test_if_no_threshold_keeps_the_promise_nothing_is_answered():
    model = wrap(aggregator="reader").fit(TEXTS, LABELS)
    with pytest.warns(UserWarning, match="no text will be answered"):
        assert model.calibrate(TRAFFIC[:30], TRUTH[1:31], 0.9) == 0
    assert set(model.predict([*TRAFFIC[:5], TEXTS[0]], abstain=True)) == {None}
