"""Learning from unlabelled texts: on made-up latents, and then through the public calls."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import f1_score, roc_auc_score
from tiny import coded, varied, words, wrap
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize, one_hot

from batchicl import AutoBatchICL, analysis
from batchicl.aggregators import ReaderAggregator
from batchicl.aggregators.probes import Scaler
from batchicl.aggregators.reader import discriminants, em, mixture, subspaces
from batchicl.aggregators.reader.features import Featuriser, LabelledFeatures
from batchicl.aggregators.reader.unlabelled import fit_mixture
from batchicl.app.cli.main import main
from batchicl.prediction.cross_validation import CrossValidation
from batchicl.task.unlabelled import READING_SPEED, sample_unlabelled, to_read
from batchicl.train.on_latents.synthetic import synthetic_bank
from batchicl.utils.hashing import text_number

READER = ReaderAggregator.from_pretrained()
EXAMPLES = coded(6)
SEVERAL = EXAMPLES[0], [[label, "urgent"][: 1 + row % 2] for row, label in enumerate(EXAMPLES[1])]
EITHER_KIND = pytest.mark.parametrize("examples", [EXAMPLES, SEVERAL], ids=["one label", "several"])
FILE = varied(150)
QUERIES = [text.split()[0] + " parcel" for text in coded(5, 900)[0]]


def episode(seed, shares=(1, 1, 1), off_topic=0.0, other_clusters=0.0, notices=0, separation=0.55):
    """Return the logits before and after the mixture, and the truth. Each row is its class's centre plus noise."""
    torch.manual_seed(seed)
    truth = torch.cat([torch.arange(3).repeat(2), torch.multinomial(torch.tensor(shares).float(), 700, True)])
    centres, others = torch.randn(2, 3, 1, 1, 48)
    latents = separation * centres[truth] + other_clusters * others[torch.randint(3, truth.shape)]
    is_off = (torch.rand(len(truth)) < off_topic) & (torch.arange(len(truth)) >= 306)
    latents = torch.where(is_off[:, None, None, None], 0.55 * others[0], latents) + torch.randn(len(truth), 1, 1, 48)
    if notices:
        latents[-notices:] = 0.5 * centres[0] + 2 * others[1] + 0.1 * torch.randn(notices, 1, 1, 48)
    return learn(latents, truth, 6)[:3]


def as_features(states):
    """Return features whose texts are all the same, so that only the latents tell the rows apart."""
    rows = synthetic_bank("any").features[[0] * len(states)]
    return replace(rows, states=states.expand(-1, 2, 9, -1), label_scores=torch.zeros(len(states), 2, 3))


def as_examples(features, truth):
    wordings = as_features(torch.randn(3, 1, 1, features.states.shape[-1]))
    return LabelledFeatures(features, truth, torch.ones(len(truth)), wordings)


def head_and_mixture(texts, labelled):
    head = READER.fit_head(labelled)[0]
    return head, fit_mixture(texts, labelled, head, READER.fit_head)


def learn(latents, truth, examples):
    """The examples come first, then the rows to test, and last 400 unlabelled ones."""
    rows = as_features(latents)
    tested = rows[examples:-400]
    head, fitted = head_and_mixture(rows[-400:], as_examples(rows[:examples], truth[:examples]))
    better = replace(head, mixture=fitted)
    return head.logits(tested), better.logits(tested), truth[examples:-400], head.threshold


@pytest.mark.parametrize(
    ("settings", "least_gain"),
    [
        ({}, 5),
        ({"shares": (7, 2, 1)}, 0),
        ({"off_topic": 0.4}, 3),
        ({"other_clusters": 0.6}, -1),
        ({"notices": 250}, 4),
    ],
)
@torch.no_grad()
def test_it_gains_where_classes_cluster_and_is_safe_elsewhere(settings, least_gain):
    before, after, truth = map(torch.cat, zip(*(episode(seed, **settings) for seed in range(4)), strict=True))
    gain = 100 * ((after.argmax(1) == truth).float() - (before.argmax(1) == truth).float()).mean()
    assert gain >= least_gain
    assert cross_entropy(after, truth) < cross_entropy(before, truth) + 0.05


@torch.no_grad()
def test_a_big_class_is_not_split_to_fill_the_small_ones(monkeypatch):
    def worst_change():
        episodes = (episode(seed, (48, 1, 1), other_clusters=0.8, separation=0.8) for seed in range(4))
        return min(
            float((after.argmax(1) == truth).float().mean() - (before.argmax(1) == truth).float().mean())
            for before, after, truth in episodes
        )

    assert worst_change() > -0.02
    monkeypatch.setattr(mixture, "evenness", lambda shares: 1.0)
    assert worst_change() < -0.05


@pytest.mark.parametrize("shares", [(1, 1, 1), (8, 1, 1), (5, 5, 0.2)])
@torch.no_grad()
def test_the_shares_are_estimated(shares):
    torch.manual_seed(0)
    truth = torch.cat([torch.arange(3).repeat(4), torch.multinomial(torch.tensor(shares).float(), 400, True)])
    rows = as_features(0.7 * torch.randn(3, 1, 1, 48)[truth] + torch.randn(len(truth), 1, 1, 48))
    labelled, texts = as_examples(rows[:12], truth[:12]), rows[12:]
    logits = READER.fit_head(labelled)[0].logits(texts)
    problem = em.MixtureProblem.of(subspaces.Subspaces.fit(texts, labelled), logits, labelled)
    assert_allclose(problem.estimate_shares(), truth[12:].bincount() / 400, atol=0.03)


@torch.no_grad()
def test_it_gains_with_several_labels_and_gives_about_as_many():
    def answers(seed):
        torch.manual_seed(seed)
        truth = torch.cat([torch.eye(3).repeat(3, 1) > 0, torch.rand(700, 3) < 0.3])
        latents = 0.6 * truth.float() @ torch.randn(3, 48) + torch.randn(len(truth), 48)
        *logits, truth, threshold = learn(latents[:, None, None], truth, 9)
        return *logits, *(part.sigmoid() > threshold for part in logits), truth.float()

    before, after, given_before, given, truth = map(torch.cat, zip(*map(answers, range(4)), strict=True))
    assert f1_score(truth, given, average="micro") > f1_score(truth, given_before, average="micro") + 0.03
    assert binary_cross_entropy_with_logits(after, truth) < binary_cross_entropy_with_logits(before, truth)
    assert 0.9 < given.sum() / given_before.sum() < 1.1


@torch.no_grad()
def test_held_out_scores_know_nothing_of_their_examples_labels():
    """The labels are random, so no honest score can beat chance. The rule's own scores do."""
    torch.manual_seed(0)
    own, held_out = [], []
    for _ in range(4):
        rows = as_features(torch.randn(236, 1, 1, 48))
        examples = replace(rows[:36], texts=[(words(n, 3),) for n in range(36)])
        labelled = as_examples(examples, torch.arange(36) % 3)
        fitted = head_and_mixture(rows[36:], labelled)[1]
        scores = torch.stack([fitted.held_out[text_number(text)] for text in examples.texts])
        held_out += (scores.argmax(1) == labelled.targets).tolist()
        own += (fitted.rule.scores(examples).argmax(1) == labelled.targets).tolist()
    assert np.mean(held_out) < 0.43 and np.mean(own) > 0.6


@torch.no_grad()
def test_the_rule_has_no_mean_of_the_texts_and_little_of_what_is_peculiar_to_them(monkeypatch):
    """The attacker knows the directions in which latents vary most, and looks for a text's remainder in the rule."""
    torch.manual_seed(0)
    truth = torch.arange(212) % 3
    usual = (
        0.3 * torch.randn(3, 2, 9, 200)[truth]
        + torch.einsum("rk,k...->r...", torch.randn(212, 8), torch.randn(8, 2, 9, 200)) / 5
    )
    peculiar = 0.6 * torch.randn(212, 2, 9, 200)
    rows = as_features(usual + peculiar)
    labelled = as_examples(rows[:12], truth[:12])
    remainders = torch.cat([part.flatten(1) for part in subspaces.parts_of(as_features(peculiar))], 1)

    def attack():
        rule = head_and_mixture(rows[12:112], labelled)[1].rule
        of_own_class = (remainders * rule.scale @ rule.coef).gather(1, truth[:, None])[12:, 0]
        assert_allclose(
            rule.centre, torch.cat([part.flatten(1) for part in subspaces.parts_of(rows[:12])], 1).mean(0), atol=1e-5
        )
        return roc_auc_score(np.arange(200) < 100, of_own_class)

    sparse = attack()
    monkeypatch.setattr(mixture, "_sparsify", lambda coef, *_: coef)
    assert sparse < attack() - 0.12


def test_the_discriminant_is_scikit_learns(monkeypatch):
    monkeypatch.setattr(discriminants, "SHRINKAGE", 0.0)
    torch.manual_seed(0)
    truth = torch.arange(90) % 3
    points = torch.randn(90, 5).double() + truth[:, None]
    coef, intercepts, _ = discriminants.fit_classes(points, one_hot(truth).double())
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(points, truth).predict_proba(points)
    assert_allclose((points @ coef + intercepts).softmax(1), expected, atol=1e-4)


def test_a_rows_own_scores_are_those_of_means_without_it(monkeypatch):
    monkeypatch.setattr(discriminants, "SHRINKAGE", 0.0)
    torch.manual_seed(0)
    points, members = torch.randn(30, 4).double(), torch.randn(30, 3).double().softmax(1)
    coef, intercepts, own_scores = discriminants.fit_classes(points, members)
    means = members.T @ points / members.sum(0)[:, None]
    gaps = points[:, None] - means  # [rows, classes, components]
    precision = (torch.einsum("rc,rci,rcj->ij", members, gaps, gaps) / 30).inverse()
    for row, point in enumerate(points):
        others = members.index_fill(0, torch.tensor(row), 0)
        moved = point - others.T @ points / others.sum(0)[:, None]
        further = ((moved @ precision) * moved).sum(1) - ((gaps[row] @ precision) * gaps[row]).sum(1)
        assert_allclose(own_scores[row], point @ coef + intercepts - further / 2, atol=1e-4)


def test_a_class_of_few_rows_keeps_its_recall():
    torch.manual_seed(0)
    centres, truth = 0.5 * torch.randn(2, 60).double(), (torch.arange(400) < 5).long()
    coef, intercepts, _ = discriminants.fit_classes(centres[truth] + torch.randn(400, 60), one_hot(truth).double())
    common, rare = (((centres[k] + torch.randn(500, 60)) @ coef + intercepts).argmax(1).eq(k).sum() for k in (0, 1))
    assert rare > 0.93 * common


def test_each_labels_discriminant_is_scikit_learns_for_that_label_alone(monkeypatch):
    monkeypatch.setattr(discriminants, "SHRINKAGE", 0.0)
    torch.manual_seed(0)
    truth = (torch.rand(90, 3) < torch.tensor([0.1, 0.3, 0.6])).double()
    points = torch.randn(90, 5).double() + truth @ torch.randn(3, 5).double()
    scores = discriminants.fit_labels(points, truth, torch.ones(90).double()).own_scores
    expected = [LinearDiscriminantAnalysis(solver="lsqr").fit(points, own).decision_function(points) for own in truth.T]
    assert_allclose(scores.T, expected, atol=1e-3)


def test_notices_that_differ_in_their_numbers_take_one_place_in_the_sample():
    real = [(words(n, 3),) for n in range(50)]
    notices = [(f"Payment #{n}-A of ${n}.50 failed",) for n in range(9_000)]
    sample = sample_unlabelled(notices + real)
    assert set(sample) == {*real, min(notices)}
    assert sample == sample_unlabelled(real + notices[::-1])
    assert len(sample_unlabelled([("我要退款3次",), ("登录失败3次",)])) == 2


def test_no_further_row_makes_the_answers_jump():
    model = wrap(aggregator="reader")
    without = model.fit(*EXAMPLES).predict_proba(QUERIES)

    def answers(rows):
        return model.fit(*EXAMPLES, unlabelled=FILE[:rows]).predict_proba(QUERIES)

    whole_change = abs(answers(150) - without).max()
    assert_array_equal(answers(mixture.FEWEST_TEXTS), without)
    for rows in (mixture.FEWEST_TEXTS, 99, 127):
        assert abs(answers(rows + 1) - answers(rows)).max() < whole_change / 3


@torch.no_grad()
def test_quality_judges_the_mixture_before_and_after_saving(model_folder, tmp_path):
    def held_out(model):
        return np.log([[*each.scores.values()] for each in CrossValidation(model.predictor_).run()])

    model = AutoBatchICL.from_pretrained(model_folder)
    without = held_out(model.fit(*coded(12)))
    expected = held_out(model.fit(*coded(12), unlabelled=FILE))
    assert not np.allclose(expected, without, atol=0.1)
    model.save_pretrained(tmp_path)
    loaded = AutoBatchICL.from_pretrained(tmp_path)
    assert_allclose(held_out(loaded), expected, atol=1e-3)
    report, of_loaded = analysis.quality(model), analysis.quality(loaded)
    assert report.used_unlabelled and of_loaded.used_unlabelled
    assert of_loaded.interval == pytest.approx(report.interval, abs=1e-4)
    for each in (model.fit(*coded(12), unlabelled=FILE), loaded):
        assert_allclose(held_out(pickle.loads(pickle.dumps(each))), expected, atol=1e-3)
    assert len(loaded.remove_examples([0]).state_.mixture.held_out) == 11


@EITHER_KIND
def test_no_order_matters_and_no_other_query(examples):
    model = wrap(aggregator="reader").fit(*examples, unlabelled=FILE)
    expected = model.predict_proba([*QUERIES, FILE[0]])
    assert model.state_.head.mixture_weight > 0
    assert_allclose([model.predict_proba([text])[0] for text in (*QUERIES, FILE[0])], expected, atol=1e-4)
    other = wrap(aggregator="reader").fit(
        *(part[::-1] for part in examples), unlabelled=[*FILE[::-1], *FILE[:9], np.nan, pd.NA]
    )
    assert_array_equal(other.predict_proba([*QUERIES, FILE[0]]), expected)


def test_pairs_get_no_mixture_and_only_a_few_are_read():
    examples, unlabelled = ([(text, "Is it late?") for text in part] for part in (EXAMPLES[0], FILE))
    model = wrap(aggregator="reader").fit(examples, EXAMPLES[1], unlabelled=unlabelled)
    assert model.state_.head.mixture is None
    assert len(model.predictor_.unlabelled_texts) == 128


def test_a_save_has_no_row_gives_the_same_answers_and_takes_corrections(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder).fit(*EXAMPLES, unlabelled=FILE)
    model.save_pretrained(tmp_path / "m")
    loaded = AutoBatchICL.from_pretrained(tmp_path / "m")
    assert_allclose(loaded.predict_proba(QUERIES), model.predict_proba(QUERIES), atol=1e-4)
    assert loaded.identity() == model.identity()

    state = model.state_
    rule = state.mixture.rule
    assert sum(len(key) for path in (tmp_path / "m").glob("*.safetensors") for key in _row_keys(path)) < len(FILE)
    rows = state.featuriser.of_texts(model.predictor_.lm, [(text,) for text in FILE])
    points = torch.cat(subspaces.standardise(rows, Scaler(rule.centre, rule.scale)), 1)
    assert (normalize(points) @ normalize(rule.coef, dim=0)).max() < 0.8

    assert loaded.add_examples(QUERIES[:1], ["login"]).predict(QUERIES[:1]) == ["login"]
    assert loaded.state_.head.mixture_weight > 0
    assert loaded.add_examples(["A new thing"], ["other"]).state_.head.mixture is None


def _row_keys(path):
    return [tensor for name, tensor in load_file(path).items() if name.startswith("memo.") and name.endswith("keys")]


def test_the_time_bounds_the_texts_and_none_is_read_twice(monkeypatch):
    texts = [(f"{n:070}",) for n in range(1000)]
    assert [len(to_read(texts, [], seconds, int(READING_SPEED / 100))) for seconds in (0, 300, 1e9)] == [128, 300, 1000]
    read, run = [], Featuriser._run
    monkeypatch.setattr(Featuriser, "_run", lambda *args: read.extend(args[2]) or run(*args))
    model = wrap(aggregator="reader").fit(*EXAMPLES, unlabelled=FILE, reading_time=0)
    assert len(read) == 6 + 3 + 128
    model.predict(FILE)
    assert len(read) == 6 + 3 + 150
    with pytest.raises(ValueError, match="reading_time is a number of seconds"):
        model.fit(*EXAMPLES, unlabelled=FILE, reading_time=-1)


@EITHER_KIND
def test_fit_learns_from_the_labelled_file_and_predict_only_on_request(examples, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"text": EXAMPLES[0] + FILE + QUERIES}).to_csv("all.csv", index=False)
    records = [
        {"row": at + 2, "file": "all.csv", "text": text, "label": label, "random": True}
        for at, (text, label) in enumerate(zip(*examples, strict=True))
    ]
    (tmp_path / "labels.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = ["--model", str(model_folder), "--examples", "labels.jsonl", "--quiet"]
    model = AutoBatchICL.from_pretrained(model_folder)
    for extra, unlabelled in ((["--unlabelled", "none"], None), ([], FILE + QUERIES)):
        expected = model.fit(*examples, unlabelled=unlabelled).predict_proba(QUERIES)
        main(["fit", *flags, *extra, "--save", "m"])
        assert_allclose(AutoBatchICL.from_pretrained("m").predict_proba(QUERIES), expected, atol=1e-4)
        main(
            [
                "predict",
                *flags,
                *(extra or ["--unlabelled=all.csv"]),
                "--input",
                "all.csv",
                "--output",
                "out.csv",
                "--probabilities",
            ]
        )
        assert_allclose(np.array(pd.read_csv("out.csv").iloc[-5:, -expected.shape[1] :]), expected, atol=1e-3)
