"""A small, seeded version of `benchmarks/robustness.py`, with a random LM on made-up tasks."""

import importlib
import random
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score, recall_score
from tiny import words, wrap

from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.task.kinds import KINDS

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("robustness")


def made_up_draw(benchmark, classes):
    """Each class favours some letters, which even a random LM's latents show."""
    chance = random.Random(classes)
    letters = "abcdefghilmnoprstu"
    favourites = {name: letters + "".join(chance.sample(letters, 3) * 4) for name in ["red", "blue", "gold"][:classes]}
    labels = chance.choices(list(favourites), k=1_300)
    texts = [" ".join("".join(chance.choices(favourites[label], k=5)) for _ in range(7)) for label in labels]
    rows = Rows([{"text": text} for text in texts], labels)
    task = TaskData(
        f"{classes} classes", KINDS["classification"], None, None, rows.take(range(100, 1_300)), rows.first(100)
    )
    off_topic = [words(row, 3).upper() for row in range(150)]
    foreign = Rows([{"text": f"{words(row, 2)} zweiundvierzig"} for row in range(50)], ["none"] * 50)
    return benchmark.Draw(task, 4, off_topic, foreign)


def change(results, metric):
    return results[f"{metric} with"] - results[f"{metric} without"]


@pytest.mark.slow
def test_a_file_does_no_harm_in_any_condition_and_a_clean_one_helps(benchmark, tmp_path):
    draws = [made_up_draw(benchmark, classes) for classes in (2, 3)]
    conditions = [name for name in benchmark.CONDITIONS if "names only" not in name]  # a random LM knows no names
    with benchmark.cached_latents(tmp_path / "latents.sqlite"):
        runner = benchmark.Runner(wrap(aggregator="reader"))
        results = benchmark.run(runner, draws, conditions, tmp_path).set_index(["condition", "task"])
    gain = change(results, "macro-F1")
    assert benchmark.harm_table(results.reset_index())["worst trial"].min() > -5
    assert gain.groupby("condition").mean().min() > -0.5
    assert gain["clean"].mean() > 2
    assert gain["sorted"].equals(gain["clean"])
    unequal = results.loc[["one class at 90%", "90%, 100 rows", "a class at 2%"]]
    assert (unequal["rare recall with"] >= 0.9 * unequal["rare recall without"]).all()


def test_the_table_shows_what_an_estimated_prior_costs_a_rare_class(benchmark, tmp_path):
    runner = benchmark.Runner(wrap(aggregator="reader"), prior="unlabelled")
    results = benchmark.run(runner, [made_up_draw(benchmark, 2)], ["a class at 2%"], tmp_path)
    assert change(results, "accuracy")[0] > 5 and change(results, "rare recall")[0] < -10


def test_the_weighted_metrics_are_those_of_a_test_set_with_the_trials_shares(benchmark):
    chance = np.random.default_rng(0)
    truth = np.arange(60) % 3
    probabilities = chance.dirichlet([1, 1, 1], 60) + 0.3 * np.eye(3)[truth]
    trial = benchmark.CONDITIONS["clean"](made_up_draw(benchmark, 3))
    trial = type(trial)(trial.examples, [], Rows([{}] * 60, truth.tolist()), {0: 0.7, 1: 0.2, 2: 0.1})
    repeated = np.arange(60).repeat(np.array([7, 2, 1])[truth])
    pair = truth[repeated], probabilities.argmax(1)[repeated]
    expected = accuracy_score(*pair), f1_score(*pair, average="macro"), recall_score(*pair, average=None)[2]
    assert [*benchmark.measure(probabilities, [0, 1, 2], trial).values()][:3] == pytest.approx(100 * np.array(expected))
