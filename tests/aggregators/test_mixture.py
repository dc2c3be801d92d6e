"""Learning from unlabelled texts: on made-up latents, and then through the public calls."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import f1_score
from tiny import coded, wrap
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize, one_hot

from batchicl import AutoBatchICL
from batchicl.aggregators import ReaderAggregator
from batchicl.aggregators.reader import mixture
from batchicl.aggregators.reader.aggregator import _learn_unlabelled
from batchicl.aggregators.reader.features import Featuriser, LabelledFeatures
from batchicl.cli import main
from batchicl.task.unlabelled import READING_SPEED, to_read
from batchicl.train.on_latents.synthetic import synthetic_bank

READER = ReaderAggregator.from_pretrained()
EXAMPLES = coded(6)
SEVERAL = EXAMPLES[0], [[label, "urgent"][: 1 + row % 2] for row, label in enumerate(EXAMPLES[1])]
EITHER_KIND = pytest.mark.parametrize("examples", [EXAMPLES, SEVERAL], ids=["one label", "several"])
FILE = coded(150, 100)[0]
QUERIES = [text.split()[0] + " parcel" for text in coded(5, 900)[0]]


def episode(seed, shares=(1, 1, 1), off_topic=0.0, other_clusters=0.0):
    """Logits before and after the mixture, and the truth. Every row is a noisy copy of its class's centre."""
    torch.manual_seed(seed)
    truth = torch.cat([torch.arange(3).repeat(2), torch.multinomial(torch.tensor(shares).float(), 700, True)])
    centres, others = torch.randn(2, 3, 1, 1, 48)
    latents = 0.55 * centres[truth] + other_clusters * others[torch.randint(3, truth.shape)]
    is_off = (torch.rand(len(truth)) < off_topic) & (torch.arange(len(truth)) >= 306)
    latents = torch.where(is_off[:, None, None, None], 0.55 * others[0], latents) + torch.randn(len(truth), 1, 1, 48)
    return learn(latents, truth, 6)[:3]


def learn(latents, truth, examples):
    """The examples come first, then the rows to test, and last 400 unlabelled ones."""

    def features(states):
        rows = synthetic_bank("any").features[[0] * len(states)]
        return replace(rows, states=states.expand(-1, 2, 9, -1), label_scores=torch.zeros(len(states), 2, 3))

    rows = features(latents)
    tested, texts = rows[examples:-400], rows[-400:]
    wordings = features(torch.randn(3, 1, 1, 48))
    labelled = LabelledFeatures(rows[:examples], truth[:examples], torch.ones(examples), wordings)
    head, loo_scores = READER.fit_head(labelled)
    better = _learn_unlabelled(head, labelled, loo_scores, texts, {})
    return head.logits(tested), better.logits(tested), truth[examples:-400], head.threshold


@pytest.mark.parametrize(
    ("settings", "least_gain"),
    [({}, 5), ({"shares": (7, 2, 1)}, 0), ({"off_topic": 0.4}, 3), ({"other_clusters": 0.6}, -1)],
)
@torch.no_grad()
def test_it_gains_where_classes_cluster_and_is_safe_elsewhere(settings, least_gain):
    before, after, truth = map(torch.cat, zip(*(episode(seed, **settings) for seed in range(4)), strict=True))
    gain = 100 * ((after.argmax(1) == truth).float() - (before.argmax(1) == truth).float()).mean()
    assert gain >= least_gain
    assert cross_entropy(after, truth) < cross_entropy(before, truth) + 0.05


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


def test_examples_that_contradict_the_clusters_take_their_weight_away():
    bank = synthetic_bank("weights")
    classes = len(bank.wordings)
    labelled = LabelledFeatures(bank.features, bank.targets, torch.ones(len(bank.targets)), bank.wordings)
    right = 2.0 * one_hot(bank.targets)
    fitted = mixture.Mixture.fit(bank.features, right, labelled, right)
    few = labelled.take(list(range(4 * classes)))
    scores = fitted.scores(few.features)
    assert fitted.choose_weight(few, right, -9 * scores) < 0.02 < 0.1 < fitted.choose_weight(few, right, scores)


def test_a_rule_that_only_remembers_the_examples_gets_no_weight():
    torch.manual_seed(0)
    rows = synthetic_bank("any").features[[0] * 400]
    rows = replace(rows, states=torch.randn(400, 2, 9, 48))
    labelled = LabelledFeatures(rows[:200], torch.arange(200) % 40, torch.ones(200), rows[:40])
    loo_logits = 2 * labelled.truth + torch.randn(200, 40)
    fitted = mixture.Mixture.fit(rows[200:], 2 * torch.randn(200, 40), labelled, loo_logits)
    scores = fitted.scores(labelled.features)
    assert (scores.argmax(1) == labelled.targets).float().mean() > 0.5
    assert fitted.choose_weight(labelled, loo_logits, scores) < 0.05


def test_the_discriminant_is_scikit_learns(monkeypatch):
    monkeypatch.setattr(mixture, "SHRINKAGE", 0.0)
    torch.manual_seed(0)
    truth = torch.arange(90) % 3
    points = torch.randn(90, 5).double() + truth[:, None]
    coef, intercepts = mixture._fit_discriminant(points, one_hot(truth).double())
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(points, truth).predict_proba(points)
    assert_allclose((points @ coef + intercepts).softmax(1), expected, atol=1e-4)


def test_each_labels_discriminant_is_scikit_learns_for_that_label_alone(monkeypatch):
    monkeypatch.setattr(mixture, "SHRINKAGE", 0.0)
    torch.manual_seed(0)
    truth = (torch.rand(90, 3) < torch.tensor([0.1, 0.3, 0.6])).double()
    points = torch.randn(90, 5).double() + truth @ torch.randn(3, 5).double()
    coef, intercepts = mixture._fit_binary_discriminants(points, truth)
    expected = [LinearDiscriminantAnalysis(solver="lsqr").fit(points, own).decision_function(points) for own in truth.T]
    assert_allclose((points @ coef + intercepts).T, expected, atol=1e-3)


@EITHER_KIND
def test_no_order_matters_and_no_other_query(examples):
    model = wrap(aggregator="reader").fit(*examples, unlabelled=FILE)
    expected = model.predict_proba([*QUERIES, FILE[0]])
    assert model.state_.head.mixture_weight > 0
    assert_allclose([model.predict_proba([text])[0] for text in (*QUERIES, FILE[0])], expected, atol=1e-4)
    other = wrap(aggregator="reader").fit(*(part[::-1] for part in examples), unlabelled=FILE[::-1] + FILE[:9])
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

    state, fitted = model.state_, model.state_.head.mixture
    assert sum(len(key) for path in (tmp_path / "m").glob("*.safetensors") for key in _row_keys(path)) < len(FILE)
    rows = state.featuriser.of_texts(model.predictor_.lm, [(text,) for text in FILE])
    points = torch.cat(mixture._standardise(rows, mixture.Scaler(fitted.centre, fitted.scale)), 1)
    assert (normalize(points) @ normalize(fitted.coef, dim=0)).max() < 0.8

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
def test_commands_learn_from_the_file_that_they_are_given(examples, model_folder, tmp_path, monkeypatch):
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
        main(["predict", *flags, *extra, "--input", "all.csv", "--output", "out.csv", "--probabilities"])
        assert_allclose(np.array(pd.read_csv("out.csv").iloc[-5:, -expected.shape[1] :]), expected, atol=1e-3)
