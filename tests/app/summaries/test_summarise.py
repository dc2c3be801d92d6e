"""Shares and their changes, from a model with no LM, and the topics of a file with no labels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.sparse import csr_matrix
from scipy.special import expit
from tiny import coded, coded_sets, wrap

from batchicl import analysis
from batchicl.app.summaries import mixed_model
from batchicl.app.summaries.checking.checks import Checks
from batchicl.app.summaries.class_summary import summarise_answers
from batchicl.app.summaries.grouping.groups import number_groups
from batchicl.app.summaries.topics import clusters
from batchicl.prediction.model import Model
from batchicl.prediction.predictions import Scores
from batchicl.prediction.predictor import Predictor
from batchicl.task.task import Task

CLASSES = ["a", "b", "c"]


class Lookup(Predictor):
    """A text is its row's number."""

    def __init__(self, logits, scope=None, points=None, examples=("x", "y", "z")):
        labels = [CLASSES[at % 3] for at in range(len(examples))]
        super().__init__(Task.parse(examples, labels), passages=False, exact_matches=False)
        self.scores = Scores(logits, scope, None, points)

    def score(self, texts, details=False):
        rows = [int(text.split()[0]) for (text,) in texts]
        return Scores(*(None if part is None else part[rows] for part in self.scores))


def biased_file(rows=600):
    """The model is overconfident, and in the second half takes many of a for b."""
    chance = np.random.default_rng(0)
    truth = chance.choice(3, rows, p=[0.6, 0.36, 0.04])
    by = np.arange(rows) * 2 // rows
    logits = 4 * np.eye(3)[truth] + 1.5 * chance.normal(size=(rows, 3)) + np.outer(by, [0, 3, 0])
    return logits, list(map(str, range(rows))), np.array(CLASSES)[truth], by


def test_intervals_hold_the_truth_and_are_narrower_than_those_of_the_checks_alone():
    logits, texts, truth, by = biased_file()
    model, chance = Model(Lookup(logits)), np.random.default_rng(1)
    shares = np.array([(truth[by == group, None] == CLASSES).mean(0) for group in (0, 1)])
    held, changes, widths, real = [], [], [], []
    for _ in range(40):
        checked = {row: truth[row] for row in chance.choice(600, 100, replace=False).tolist()}
        summary = analysis.summarise(model, texts, by, checked)
        held.append(pd.Series(shares.ravel()).between(summary.shares["low"] - 1e-9, summary.shares["high"] + 1e-9))
        changes.append(pd.Series(shares[1] - shares[0]).between(summary.changes["low"], summary.changes["high"]))
        widths.append((summary.shares["high"] - summary.shares["low"])[0])
        real.append(summary.changes["is_real"].any())
    assert np.mean(held) > 0.85 and np.mean(changes) > 0.85 and np.mean(real) < 0.2
    assert np.mean(widths) < 0.7 * 2 * 1.645 * (0.24 / 50) ** 0.5
    assert abs(analysis.summarise(model, texts, by).changes["change"][1]) > 0.15  # which counting would report


def test_counts_have_no_interval_and_checking_every_row_leaves_no_doubt():
    logits, texts, truth, _ = biased_file()
    model = Model(Lookup(logits))
    counted = analysis.summarise(model, [*texts, ""])
    assert counted.shares["count"].tolist() == np.bincount(logits.argmax(1)).tolist() and counted.rows == 600
    assert counted.shares["low"].isna().all() and "--check" in repr(counted)
    whole = analysis.summarise(model, texts, checked=dict(enumerate(truth)))
    assert_allclose(whole.shares[["low", "share", "high"]].T, [(truth[:, None] == CLASSES).mean(0)] * 3)
    assert whole.accuracy[0] == np.mean(model.predict(texts) == truth) and whole.more_checks == 0


@pytest.mark.parametrize("checked_rows", [3_000, 1_500])
def test_the_checks_that_it_asks_for_halve_the_widest_interval_also_of_an_unchecked_group(checked_rows):
    logits, texts, truth, by = biased_file(3_000)
    order = np.random.default_rng(0).permutation(3_000).tolist()

    def summarise(rows):
        summary = analysis.summarise(Model(Lookup(logits)), texts, by, {row: truth[row] for row in rows})
        return summary.more_checks, (summary.shares["high"] - summary.shares["low"]).max()

    first = [row for row in order if row < checked_rows][:100]
    more, width = summarise(first)
    assert 0.3 < summarise(first + [row for row in order if row not in first][:more])[1] / width < 0.6


def test_rows_that_were_hard_or_learned_from_pass_for_no_sample():
    logits, texts, truth, _ = biased_file()
    hard = np.argsort(np.diff(np.sort(logits)[:, 1:])[:, 0])[:40].tolist()
    with pytest.raises(ValueError, match="far harder than the others"):
        analysis.summarise(Model(Lookup(logits)), texts, checked={row: truth[row] for row in hard})
    checked = {row: truth[row] for row in range(0, 600, 10)}
    with pytest.raises(ValueError, match="has learned from 60 of the checked rows"):
        analysis.summarise(Model(Lookup(logits, examples=texts[::10])), texts, checked=checked)
    partly = analysis.summarise(Model(Lookup(logits, examples=texts[::100])), texts, checked=checked)
    assert partly.accuracy is None and "checks alone" in repr(partly)


def test_earlier_answers_several_labels_and_labels_that_only_checks_have():
    texts, labels = coded_sets(160)
    checked = {row: labels[row] for row in range(0, 160, 3)}
    shares = analysis.summarise([own[:1] for own in labels], texts, checked=checked).shares
    wanted = [0.5, 0.5, 0.5, 0.125]
    assert ((shares["low"] <= wanted) & (shares["high"] >= wanted)).all()
    assert shares["count"].tolist() == [80, 40, 20, 20] and shares["label"].iloc[-1] is None
    summary = analysis.summarise(["a", "b"] * 80, texts, checked={0: "A ", 1: "b", 2: None, 3: "new"})
    assert summary.shares["label"].tolist() == ["a", "b", None, "new"] and "'new'" in summary.notes[0]
    with pytest.raises(ValueError, match="checked has the index 160"):
        analysis.summarise(["a", "b"] * 80, texts, checked={160: "a"})


def months(shares, rows=200, seed=0):
    """True labels for a row of `shares` each month, and the months."""
    chance = np.random.default_rng(seed)
    truth = np.concatenate([chance.choice(list("abcdefgh")[: len(own)], rows, p=own) for own in shares])
    return truth, np.repeat([f"2026-{month + 1:02}" for month in range(len(shares))], rows)


def with_mistakes(truth, rate, chance):
    return np.where(chance.random(len(truth)) < rate, chance.choice(np.unique(truth), len(truth)), truth)


def summarise(answers, by=None, checked=None, confidence=0.8):
    table = pd.DataFrame({"prediction": pd.Series(answers, dtype=object), "confidence": confidence})
    return analysis.summarise(table, [f"text {row}" for row in range(len(table))], by, checked)


def numbered(count):
    return lambda: [(f"text {row}",) for row in range(count)]


def draw_checks(truth, count, chance, among=None):
    return {row: truth[row] for row in chance.choice(among or len(truth), count, replace=False).tolist()}


def true_shares(truth, by):
    return pd.crosstab(by, truth, normalize="index").to_numpy().ravel()


def test_checks_that_all_agree_leave_the_counts_as_they_are_in_checked_and_unchecked_months():
    truth, by = months([[0.9, 0.04, 0.03, 0.03]] * 12)
    summary = summarise(truth, by, draw_checks(truth, 50, np.random.default_rng(0), among=2_000))
    assert_allclose(summary.shares["share"], true_shares(truth, by))
    assert (summary.shares["low"] < summary.shares["high"]).all()
    assert summary.groups["checks"].tolist()[-2:] == [0, 0] and summary.groups["checks"].sum() == 50
    assert any("2026-12" in line and "no checks" in line for line in summary.findings())


@pytest.mark.parametrize(("bias", "most_error"), [(0, 1.1), (0.35, 0.7)])
def test_fifty_checks_do_no_harm_to_a_good_model_and_correct_a_biased_one(bias, most_error):
    chance = np.random.default_rng(0)
    truth, by = months([[0.5, 0.2, 0.1, 0.08, 0.05, 0.03, 0.02, 0.02]] * 12)
    answers = np.where((truth == "a") & (chance.random(len(truth)) < bias), "b", with_mistakes(truth, 0.05, chance))
    wanted = true_shares(truth, by)
    tables = [summarise(answers, by, draw_checks(truth, 50, chance)).shares for _ in range(6)]
    error = np.mean([abs(table["share"] - wanted) for table in tables])
    assert error <= most_error * abs(true_shares(answers, by) - wanted).mean()
    assert np.mean([(table["low"] <= wanted) & (wanted <= table["high"]) for table in tables]) >= 0.88
    assert_allclose(tables[0].groupby("group")["share"].sum(), 1)


def test_a_groups_own_checks_take_over_where_the_model_errs_only_there():
    truth, by = months([[0.5, 0.3, 0.2]] * 4, rows=1_000)
    answers = np.where((by == "2026-04") & (truth == "a"), "b", truth)
    shares = summarise(answers, by, draw_checks(truth, 400, np.random.default_rng(0))).shares
    assert_allclose(shares["share"], true_shares(truth, by), atol=0.07)


def test_parts_that_were_checked_at_different_rates_are_weighed_by_their_sizes():
    truth = np.array(["a"] * 100 + ["b"] * 900 + ["a", "b"])
    answers = pd.DataFrame({"prediction": ["b"] * 1_000 + ["a", "b"]})
    checks = Checks({row: truth[row] for row in range(50, 150)}, frames=1 * (np.arange(1_002) >= 100))
    summary = summarise_answers(answers, numbered(1_002), number_groups([None] * 1_002), checks)
    assert_allclose(summary.shares["share"], [0.1, 0.9], atol=0.04)
    assert summary.accuracy[0] == pytest.approx(0.9, abs=0.01)


def test_a_check_of_none_that_is_older_than_a_class_does_not_count_against_it():
    answers = ["a", "b", "new", "a"] * 100
    labels = {row: None if answers[row] == "new" else answers[row] for row in range(60)}
    checks = Checks(labels, added_since={row: ("new",) for row, label in labels.items() if label is None})
    summary = summarise_answers(answers, numbered(400), number_groups([None] * 400), checks)
    assert summary.shares.set_index("label")["share"].to_dict() == {"a": 0.5, "b": 0.25, "new": 0.25}


def test_unanswered_rows_have_a_line_and_checks_share_them_out():
    truth = ["a", "b", "b", "b"] * 100
    answers = ["a", "b", None, None] * 100
    counted = summarise(answers).shares
    assert counted[["label", "share"]].to_numpy().tolist() == [["a", 0.25], ["b", 0.25], ["(no answer)", 0.5]]
    checked = summarise(answers, checked=dict(enumerate(truth[:80]))).shares
    assert_allclose(checked["share"], [0.25, 0.75, np.nan], atol=0.03)
    assert checked["count"].tolist() == [100, 100, 200]
    assert "of the rows that it answered" in repr(summarise(answers, checked=dict(enumerate(truth[:80]))))


def test_a_check_speaks_for_all_copies_of_its_text_and_counts_once():
    texts = [f"text {row}" for row in range(100)] + ["Are you hiring?"] * 300 + [""] * 7
    truth = ["a", "b"] * 50 + [None] * 300
    answers = ["a", "b"] * 50 + ["a"] * 307
    summary = analysis.summarise(answers, texts, checked={row: truth[row] for row in range(0, 400, 5)})
    assert_allclose(summary.shares["share"], [0.125, 0.125, 0.75], atol=0.01)
    assert summary.shares["low"].iloc[2] >= 0.75 and summary.checks == 21 and summary.accuracy[0] == 0.25
    assert summary.notes == ["Rows with no text are left out: 7."]
    # Texts that stand in for the real ones have different answers, and are no copies.
    assert analysis.summarise(["a", "b"] * 50, ["text"] * 100, checked={0: "a", 2: "a"}).checks == 2


def test_keys_that_may_be_of_a_pandas_index_are_refused():
    rows = pd.DataFrame({"text": list("dcba"), "label": list("xxyy")}).sort_values("text")
    with pytest.raises(ValueError, match="reset_index"):
        analysis.summarise(rows["label"], rows["text"], checked=rows["label"][:2].to_dict())
    rows = rows.reset_index(drop=True)
    assert analysis.summarise(rows["label"], rows["text"], checked=rows["label"][:2].to_dict()).accuracy[0] == 1


def test_a_stub_of_a_month_and_a_mistyped_year_end_no_trend():
    truth, by = months([[share, 1 - share] for share in (0.1, 0.3, 0.5, 0.7)])
    days = [f"{month}-{row % 28 + 1:02}" for row, month in enumerate(by)] + ["2026-05-01"] * 2 + ["2062-01-05"]
    summary = summarise([*truth, "b", "b", "b"], days, draw_checks(truth, 50, np.random.default_rng(0)))
    assert set(summary.trends["group"]) == {"2026-04"} and "2026-04" in summary.describe_changes()[0]
    assert any("2026-05 has 2 rows, 2062-01 has 1 row" in line for line in summary.findings())


def test_answers_with_an_older_column_of_predictions_are_asked_about():
    with pytest.raises(ValueError, match="'prediction' and 'prediction_2'"):
        analysis.summarise(pd.DataFrame({"prediction": ["a"], "prediction_2": ["b"]}), ["text"])


def test_a_slow_fall_is_a_trend_though_no_step_is_clear_and_sampling_noise_is_no_change():
    chance = np.random.default_rng(0)
    falling, by = months([[share, 0.3, 0.7 - share] for share in np.linspace(0.46, 0.11, 8)], rows=50)
    summary = summarise(with_mistakes(falling, 0.05, chance), by, draw_checks(falling, 100, chance), 0.9)
    real = summary.trends[summary.trends["is_real"]]
    assert real.query("kind == 'trend'")["label"].tolist() == ["a", "c"] and not summary.changes["is_real"].any()
    slope = np.polyfit(np.arange(8) / 7, summary.shares.query("label == 'a'")["share"], 1)[0]
    assert real["change"].iloc[0] == pytest.approx(slope) and summary.group_kind == "dates"

    steady, by = months([[0.4, 0.3, 0.3]] * 8, rows=50)
    summary = summarise(steady, by, dict(enumerate(steady)))
    assert not summary.trends["is_real"].any() and not summary.changes["is_real"].any()
    assert summarise(steady, by).changes["is_real"].isna().all()
    assert summarise(steady, ["x", "y", "z", "y"] * 100).trends.empty


def test_the_mixed_model_equals_a_dense_laplace_approximation():
    chance = np.random.default_rng(0)
    features, clusters, offsets = chance.normal(size=(40, 3)), chance.integers(6, size=40), 3 * chance.normal(size=40)
    hits, spreads = chance.binomial(5, 0.3, 40), chance.uniform(0.5, 3, 7)
    data = mixed_model.Observations(csr_matrix(features), offsets, clusters, np.full(40, 5), hits)
    posterior = mixed_model.fit(data, spreads)

    design = np.hstack([features, np.eye(7)[clusters] * spreads])

    def loss(weights):
        logits = offsets + design @ weights
        return weights @ weights / 2 - hits @ logits + 5 * np.logaddexp(0, logits).sum()

    mode = minimize(loss, np.zeros(10)).x
    rates = expit(offsets + design @ mode)
    precision = (design.T * 5 * rates * (1 - rates)) @ design + np.eye(10)
    assert posterior.log_evidence == pytest.approx(-loss(mode) - np.linalg.slogdet(precision)[1] / 2, abs=0.01)
    coef = posterior.draw_coef(40_000, chance)
    draws = np.vstack([coef, posterior.draw_effects(slice(None), coef, chance) / spreads[:, None]])
    assert_allclose(draws.mean(1), mode, atol=0.02)
    assert_allclose(np.cov(draws), np.linalg.inv(precision), atol=0.02)


def test_texts_that_a_model_cannot_tell_apart_are_one_topic():
    assert not clusters.cluster([(f"text {row}",) for row in range(30)], np.ones((30, 8))).members.any()


def test_with_no_labels_every_row_gets_a_topic(monkeypatch):
    monkeypatch.setattr("batchicl.app.summaries.topics.clusters.SAMPLE_ROWS", 45)
    texts, labels = coded(90)
    texts = [" ".join([*text.split(), *text.split()[1:] * 3]) for text in texts]
    found = analysis.summarise(wrap(), [*texts, ""], by=[*labels, labels[0]]).unfamiliar
    assert all(topic.by_group == {labels[topic.rows[0]]: topic.size} for topic in found)
    assert all(topic.shares[labels[topic.rows[0]]] == topic.size / 30 for topic in found)
    assert sorted(row for topic in found for row in topic.rows) == list(range(90))
    assert all(len({labels[row] for row in topic.rows}) == 1 for topic in found)
    assert {"invoice", "charged"} in [set(topic.words[:2]) for topic in found]
