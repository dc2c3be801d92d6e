"""The studies of a fitted model and of shot counts, each checked against a slower or plainer computation."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy
from tiny import LABELS, QUERIES, TEXTS, tiny_model, trained_attention, wrap

from batchicl import AutoBatchICL, analysis
from batchicl.aggregators import Aggregator, BayesAggregator, MeanAggregator, ReaderAggregator
from batchicl.app.cli.main import main
from batchicl.protocol import Query
from batchicl.studies import shot_counts, spectral
from batchicl.studies.bootstrap import resampled_weights

X, Y = [*TEXTS, "Where is it?", "Lovely staff!"], [*LABELS, "question", "praise"]  # the last is a copy
# For these aggregators, reweighting the examples gives exactly what a fresh fit would.
EXACT = {
    "reader": lambda: ReaderAggregator.from_pretrained(context="zero_shot"),
    "mean": lambda: MeanAggregator(layer=2, calibrate=False),
    "mean, 2 epochs": lambda: MeanAggregator(layer=2, calibrate=False, epochs=2),
    "bayes": lambda: BayesAggregator(beta=0.5, calibrate=False),
}


def is_picture(path):
    return path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", EXACT)
def test_influence_is_what_a_fit_without_the_example_shows(name):
    model = wrap(aggregator=EXACT[name]()).fit(X, Y)
    whole, ours = model.predict_proba(QUERIES), analysis.influence(model, QUERIES)
    for index in (0, 1, 7):
        without = model.fit(X[:index] + X[index + 1 :], Y[:index] + Y[index + 1 :]).predict_proba(QUERIES)
        assert_allclose(ours[:, index], (whole - without)[range(len(QUERIES)), whole.argmax(1)], atol=1e-4)


def test_a_class_cannot_lose_its_only_example(tmp_path):
    model = wrap(aggregator="reader").fit([r"$\bad{ $", *TEXTS[1:]], LABELS)
    ours = analysis.influence(model, QUERIES, examples=[0, 4], plot=tmp_path / "a.png")
    assert np.isfinite(ours[:, 0]).all() and np.isnan(ours[:, 1]).all()
    assert is_picture(tmp_path / "a.png")


@pytest.mark.parametrize("name", EXACT)
@torch.no_grad()
def test_uncertainty_is_that_of_fresh_fits_on_the_resamples(name):
    model = wrap(aggregator=EXACT[name]()).fit(X, Y)
    fit, ours = model.predictor_, analysis.uncertainty(model, QUERIES, resamples=3)
    slow = Aggregator.reweighted(fit.aggregator, fit.lm, fit.state, fit.examples, resampled_weights(fit.examples, 3, 0))
    own = model.predict_proba(QUERIES)
    each = slow([Query((text,)) for text in QUERIES]).softmax(-1).numpy()
    for _ in range(200):  # each class is scaled until the resamples' mean is the model's own answer
        each = each * (own / each.mean(1))[:, None]
        each = each / each.sum(-1, keepdims=True)
    total, expected = entropy(each.mean(1), axis=-1), entropy(each, axis=-1).mean(1)
    assert_allclose(ours["total_entropy"], total, atol=1e-4)
    assert_allclose(ours["expected_entropy"], expected, atol=1e-4)
    assert_allclose(ours["mutual_information"], total - expected, atol=1e-4)
    assert ours["mutual_information"].max() > 1e-4


@pytest.mark.parametrize("aggregator", ["reader", "mean", "bayes", trained_attention()], ids=str)
def test_uncertainty_keeps_the_prediction_and_ignores_order(aggregator, tmp_path):
    model = wrap(aggregator=aggregator).fit(X, Y)
    ours = analysis.uncertainty(model, QUERIES, resamples=3, plot=tmp_path / "a.png")
    assert_allclose(ours["confidence"], model.predict_proba(QUERIES).max(1), atol=1e-5)
    reordered = analysis.uncertainty(model.fit(X[::-1], Y[::-1]), QUERIES, resamples=3)
    assert_array_equal(ours["mutual_information"], reordered["mutual_information"])
    assert is_picture(tmp_path / "a.png")


def test_the_reader_resamples_with_one_pass_of_the_queries(lm, inputs_of):
    model = wrap(lm, "reader").fit(X, Y)
    with inputs_of(lm) as predicting:
        model.predict(QUERIES)
    with inputs_of(lm) as resampling:
        analysis.uncertainty(model, QUERIES)
    assert [ids.tolist() for ids in resampling] == [ids.tolist() for ids in predicting]


@pytest.mark.slow
def test_predict_offers_uncertainty(model_folder, labelled_file, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n1,\n2,Is it late?\n")
    files = ["--examples", labelled_file, "--input", tmp_path / "in.csv", "--output", tmp_path / "out.jsonl"]
    assert main(["predict", "--uncertainty", "--model", *map(str, [model_folder, *files])]) == 0
    empty, row = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert empty["mutual_information"] is None
    rows = pd.read_csv(labelled_file)
    model = AutoBatchICL.from_pretrained(model_folder).fit(rows.text, rows.label)
    probabilities = model.predict_proba(["Is it late?"])[0]
    assert row["total_entropy"] == pytest.approx(-probabilities @ np.log(probabilities), abs=2e-4)
    information = analysis.uncertainty(model, ["Is it late?"])["mutual_information"][0]
    assert 0 < row["mutual_information"] == pytest.approx(information, abs=2e-4)


@pytest.mark.parametrize("aggregator", ["reader", "mean"])
def test_an_odd_label_is_ranked_first_and_a_text_is_nearest_to_its_like(aggregator, tmp_path):
    texts = [f"{n} {text}" for text in (TEXTS[0], TEXTS[2]) for n in range(8)]
    labels = [1] * 8 + [2] * 8
    labels[3] = 2
    model = wrap(aggregator=aggregator).fit(texts, labels)
    ranking = analysis.mislabelled_examples(model, plot=tmp_path / "a.png")
    assert [ranking[key][0] for key in ("example", "label", "likeliest_label")] == [3, 2, 1]
    assert sorted(ranking["example"]) == list(range(16)) and is_picture(tmp_path / "a.png")
    nearest = analysis.nearest_examples(model, [f"9 {TEXTS[2]}", f"9 {TEXTS[0]}"])
    assert (nearest["example"][0] >= 8).all() and (nearest["example"][1] < 8).all()
    assert_array_equal(nearest["label"], np.array(labels)[nearest["example"]])


@torch.no_grad()
def test_meta_gradients_are_differences_of_plain_passes(lm, tmp_path):
    model = wrap(lm).fit(X, Y)
    prompts = model.prompts(QUERIES[0])
    alone, shown = (
        lm(torch.tensor([model.tokenizer.encode(text)]), output_hidden_states=True).hidden_states[2][0, -1]
        for text in (prompts["zero_shot"], prompts["one_shot"][4])
    )
    ours = analysis.meta_gradients(model, QUERIES, [0, 1], plot=tmp_path / "a.png")
    assert_allclose(ours["vectors"][0, 4, 1], shown - alone, atol=1e-3)
    assert ours["relative_norm"][0, 4, 1] == pytest.approx(float((shown - alone).norm() / alone.norm()), abs=1e-4)


def test_the_sweep_is_mean_at_each_layer(tmp_path):
    truth, model = np.array(LABELS[:4]), wrap(aggregator="reader").fit(X, Y)
    sweep = analysis.layer_sweep(model, QUERIES, truth, plot=tmp_path / "a.png")
    for layer in (0, 3):
        mean = model.with_aggregator(MeanAggregator(layer=layer)).fit(X, Y)
        right = mean.predict_proba(QUERIES)[mean.classes_ == truth[:, None]]
        assert sweep["log_loss"][layer] == pytest.approx(-np.log(right).mean(), abs=1e-3)
        assert sweep["accuracy"][layer] == 100 * (mean.predict(QUERIES) == truth).mean()
    assert model.lm.config._attn_implementation == "sdpa" and is_picture(tmp_path / "a.png")


@torch.no_grad()
def test_induction_scores_follow_their_definition(inputs_of):
    lm = tiny_model()
    with inputs_of(lm) as calls:
        ours = analysis.induction_scores(wrap(lm))
    (ids,), period = calls, calls[0].shape[1] // 2
    lm.set_attn_implementation("eager")
    attention = torch.stack(lm(ids, output_attentions=True).attentions)
    assert_array_equal(ids[:, :period], ids[:, period:])
    after_the_first = [attention[..., at, at - period + 1] for at in range(period, 2 * period)]
    assert_allclose(ours, torch.stack(after_the_first).mean((0, 2)), atol=1e-6)
    with pytest.raises(ValueError, match="no induction scores"):
        analysis.induction_scores(wrap(tiny_model("mamba")))


def test_the_control_keeps_the_texts_and_deals_out_their_labels(task_folder):
    methods = ["reader", "zero_shot"]
    report = analysis.evaluate(task_folder("one"), wrap(), methods, shots=6, draws=1, shuffled_labels=True)
    accuracy = {row["method"]: row["accuracy"] for row in report.rows}
    assert list(accuracy) == ["reader", "reader, shuffled labels", "zero_shot"]
    assert accuracy["reader, shuffled labels"] < accuracy["reader"]


def test_divergence_and_knee():
    one, other = torch.tensor([[0.2, 0.8, 0.0], [0.5, 0.25, 0.25]]).double()
    assert shot_counts.jensen_shannon(one, other) == pytest.approx(jensenshannon(one, other) ** 2)
    assert shot_counts.knee([2, 4, 8, 16, 32], [20, 40, 80, 81, 83]) == 8
    assert shot_counts.knee([2, 4], [20, 40]) is None


@pytest.mark.slow
def test_shots_on_reused_latents_equal_fresh_fits(task_folder, monkeypatch):
    arguments = task_folder("one"), wrap(), "reader:zero_shot"
    with pytest.warns(UserWarning, match="Stopping at 4"):
        reused = analysis.shots_needed(*arguments, tau=0.02)
    monkeypatch.setattr(shot_counts, "ReaderAggregator", BayesAggregator)
    assert analysis.shots_needed(*arguments, shots=[1, 2, 4], tau=0.02) == reused
    assert reused["curve"]["examples"] == [4, 8, 16]
    assert analysis.shots_needed(*arguments, shots=[1, 2], tau=1)["stable"] == 4
    assert analysis.shots_needed(*arguments, shots=[1, 2], tau=1e-9)["stable"] is None


@pytest.mark.slow
def test_the_shots_command(labelled_file, model_folder, tmp_path, capsys, monkeypatch):
    estimates = []
    spectral_shots = analysis.spectral_shots

    def recording(*arguments, **options):
        estimates.append(spectral_shots(*arguments, **options))
        return estimates[0]

    monkeypatch.setattr(spectral, "spectral_shots", recording)
    flags = ["--model", model_folder, "--shots", 1, 2, 3, "--rows", 6, "--output", tmp_path]
    assert main(["shots", *map(str, [labelled_file, *flags])]) == 0
    out = capsys.readouterr().out
    assert "bends at 8" in out and f"guesses {estimates[0]['estimate']}." in out
    assert json.loads((tmp_path / "shots.json").read_text())["spectral"] == estimates[0]
    assert is_picture(tmp_path / "shots.png")


@pytest.mark.parametrize(("agreement", "warned"), [([0.95, 0.6, 0.92], True), ([0.95, 0.9, 0.92], False)])
def test_the_shots_command_says_when_early_agreement_does_not_last(agreement, warned, monkeypatch, tmp_path, capsys):
    curve = {"shots": [1, 2, 4], "examples": [2, 4, 8], "agreement": agreement, "accuracy": [60.0, 70.0, 90.0]}
    result = {"stable": 2, "knee": 4, "spectral": None, "curve": curve}
    result |= {"rows": 50, "interval": [80.0, 95.0], "all_labels": None}
    monkeypatch.setattr("batchicl.studies.shot_counts.shots_needed", lambda *_, **__: result)
    assert main(["shots", "task.csv", "--output", str(tmp_path)]) == 0
    out = capsys.readouterr().out
    assert "accuracy is 60%" in out and "At 8, accuracy is 90%" in out
    assert ("lost again at 4" in out) == warned


def test_influence_refuses_a_mask_for_positions():
    with pytest.raises(TypeError, match="boolean mask"):
        analysis.influence(wrap().fit(X, Y), QUERIES, examples=[y == "praise" for y in Y])


def failure_rate(**constants):
    """Return how often a fresh Gaussian sample of the two-stage rule's size misses its eigenvalue."""
    chance, failures = np.random.default_rng(0), []
    for _ in range(40):
        rule = spectral.two_stage(chance.normal(size=(6400, 4)), 0.1, **constants)
        if rule["bound"] and rule["bound"] < 10**5:
            fresh = chance.normal(size=(rule["bound"], 4))
            failures.append(spectral.spectrum(fresh)[0] + rule["rho"] < rule["delta"])
    assert len(failures) >= 10
    return np.mean(failures)


def test_the_two_stage_rule_holds_on_gaussian_data_and_needs_its_margins():
    assert failure_rate() <= 0.1 < failure_rate(delta_share=0.99, first_constant=0, second_constant=0)
    points = np.random.default_rng(0).normal(size=(6400, 4))
    assert "infeasible" in spectral.two_stage(points, 0.1, delta_share=0.9)["reason"]
    assert "needs at least 200" in spectral.two_stage(points[:150], 0.1)["reason"]
