"""The precision guarantee: the statistics of its threshold, and calibration through a model."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.stats import binomtest
from tiny import coded, wrap

from batchicl import AutoBatchICL
from batchicl.prediction.abstention import RISK, AbstentionThreshold, rows_needed
from batchicl.prediction.calibration import explain_no_threshold

TEXTS, LABELS = coded(12)
NEW_TEXTS, TRUTH = coded(60, start=100)
NOISE = [f"qq{n} wq {n * 7}" for n in range(20)]

TARGET = 0.9
CALIBRATION_ROWS = 300
# In the simulations, confidence is uniform from 0 to 1, and this grid stands for all the texts that will be answered.
POPULATION = np.linspace(0, 1, 2001)
# Each simulated model is a function from an answer's confidence to its true chance of being right.
MODELS = {
    "calibrated": lambda confidence: confidence,
    "underconfident": lambda confidence: confidence**0.3,
    "levelling off": lambda confidence: np.minimum(0.6 + confidence / 2, 0.98),
    "guessing when unsure": lambda confidence: np.where(confidence > 0.5, 0.99, 0.5),
    "always just short": lambda confidence: np.full_like(confidence, TARGET - 0.01),
}


def guaranteed_threshold(confidence, right):
    return AbstentionThreshold.fit(confidence, right, TARGET).threshold


def empirical_threshold(confidence, right):
    """Return the lowest threshold at which the calibration rows themselves reach the target, with no margin."""
    order = np.argsort(-confidence)
    precision = np.cumsum(right[order]) / np.arange(1, len(right) + 1)
    return confidence[order][precision >= TARGET].min(initial=np.inf)


def simulate(choose_threshold, chance_right, calibrations):
    """Return the share of the calibrations whose true precision misses the target, and the mean share answered."""
    generator = np.random.default_rng(0)
    misses_target = []
    share_answered = []
    for _ in range(calibrations):
        confidence = generator.random(CALIBRATION_ROWS)
        right = generator.random(CALIBRATION_ROWS) < chance_right(confidence)
        answered = POPULATION[choose_threshold(confidence, right) <= POPULATION]
        misses_target.append(chance_right(answered).sum() < TARGET * len(answered))
        share_answered.append(len(answered) / len(POPULATION))
    return np.mean(misses_target), np.mean(share_answered)


@pytest.mark.parametrize("model", MODELS)
def test_the_guarantee_holds_where_the_empirical_threshold_fails(model):
    failure_rate, _ = simulate(guaranteed_threshold, MODELS[model], calibrations=400)
    empirical_failure_rate, _ = simulate(empirical_threshold, MODELS[model], calibrations=400)
    assert failure_rate <= RISK
    assert empirical_failure_rate > 4 * RISK


# A threshold that knew the truth would answer 57%, 72% and 61% of the texts.
@pytest.mark.parametrize(
    ("model", "least_share"), [("underconfident", 0.15), ("levelling off", 0.4), ("guessing when unsure", 0.5)]
)
def test_the_guarantee_is_not_met_by_always_abstaining(model, least_share):
    _, share_answered = simulate(guaranteed_threshold, MODELS[model], calibrations=100)
    assert share_answered > least_share


def test_the_rows_needed_are_those_of_an_exact_test():
    for precision in (0.8, 0.9, 0.95, 0.99):
        rows = rows_needed(precision)
        passes = [binomtest(n, n, precision, "greater").pvalue <= RISK for n in (rows - 1, rows)]
        assert passes == [False, True]
        assert AbstentionThreshold.fit(np.linspace(0.5, 1, rows), np.ones(rows, bool), precision).answered == 1


def test_rows_of_equal_confidence_are_all_answered_or_none():
    right = np.arange(60) < 50
    assert AbstentionThreshold.fit(np.linspace(1, 0.5, 60), right, 0.9).answered >= 50 / 60
    assert AbstentionThreshold.fit(np.full(60, 0.7), right, 0.9).answered == 0


def test_a_failed_calibration_says_whether_more_rows_would_help():
    scores = np.linspace(1, 0.5, 40)
    assert "are needed" in explain_no_threshold(scores, np.arange(40) % 20 != 0, 0.9)
    assert "fall short" in explain_no_threshold(scores, np.arange(40) % 2 != 0, 0.9)


def test_a_calibrated_model_abstains_and_is_saved(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(TEXTS, LABELS)
    with pytest.raises(ValueError, match="Call calibrate first"):
        model.predict(NEW_TEXTS, abstain=True)
    texts, labels = NEW_TEXTS + NOISE, TRUTH + [None] * 20
    share = model.calibrate(texts, labels, 0.85, plot=tmp_path / "precision.png")
    answers = model.predict(texts, abstain=True)
    given = [(answer, label) for answer, label in zip(answers, labels, strict=True) if answer is not None]
    assert 0.5 < share == len(given) / 80 < 1
    assert np.mean([answer == label for answer, label in given]) >= 0.85
    assert None not in model.predict(texts)
    assert (tmp_path / "precision.png").stat().st_size > 5000

    model.save_pretrained(tmp_path / "saved")
    assert_array_equal(AutoBatchICL.from_pretrained(tmp_path / "saved").predict(texts, abstain=True), answers)
    model.save_pretrained(tmp_path / "bare", include_examples=False)
    assert NEW_TEXTS[0] not in json.dumps([path.read_text(errors="ignore") for path in (tmp_path / "bare").iterdir()])


def test_bad_calibration_rows_are_refused_before_any_pass(monkeypatch, tmp_path):
    model = wrap(aggregator="reader").fit(TEXTS, LABELS)
    monkeypatch.setattr(model.lm, "forward", None)
    with pytest.raises(ValueError, match=r"at least 45 calibration rows.* there are 30"):
        model.calibrate(NEW_TEXTS[:30], TRUTH[:30], 0.95)
    with pytest.warns(UserWarning, match="Leaving out 12"), pytest.raises(ValueError, match="there are 0"):
        model.calibrate(TEXTS, LABELS, 0.5)
    with pytest.raises(ValueError, match="'other' is not one of the model's"):
        model.calibrate(NEW_TEXTS, ["other", *TRUTH[1:]])
    with pytest.raises(ValueError, match="between 0 and 1"):
        model.calibrate(NEW_TEXTS, TRUTH, 95)
    with pytest.raises(ValueError, match="Cannot draw"):
        model.calibrate(NEW_TEXTS, TRUTH, plot=tmp_path / "missing/plot.png")


def test_if_no_threshold_reaches_the_target_precision_nothing_is_answered():
    model = wrap(aggregator="reader").fit(TEXTS, LABELS)
    with pytest.warns(UserWarning, match="no text will be answered"):
        assert model.calibrate(NEW_TEXTS[:30], TRUTH[1:31], 0.9) == 0
    assert set(model.predict([*NEW_TEXTS[:5], TEXTS[0]], abstain=True)) == {None}
