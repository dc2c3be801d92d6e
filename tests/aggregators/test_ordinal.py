import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from tiny import CODES, coded, coded_sets, words, wrap

from batchicl import AutoBatchICL, BatchICLClassifier
from batchicl.aggregators import ReaderAggregator
from batchicl.aggregators.reader.ordinal import OrdinalScale
from batchicl.app.cli.main import main
from batchicl.data.tasks import TaskData, TaskSource

TEXTS, LABELS = coded(9)
ORDER, QUERIES = ["login", "shipping", "billing"], ["ab cd", "invoice password"]


def reader():
    return wrap(aggregator="reader")


def graded(names):
    """A text's words are drawn from around its rank."""
    terms, chance = words(0, 16).split(), np.random.default_rng(0)
    draws = [
        (chance.normal(2 * rank + 3.5, 2, 3).clip(0, 15), name) for rank, name in enumerate(names) for _ in range(12)
    ]
    rows = [(" ".join(terms[int(at)] for at in places), name) for places, name in draws]
    return zip(*rows, strict=True)


def test_a_text_between_two_ranks_goes_to_the_one_between_and_a_sure_answer_stays():
    scale = OrdinalScale(torch.tensor([2.0, 0.0, 1.0]), is_stated=True)
    probabilities = scale(torch.tensor([[0.36, 0.36, 0.28], [0.98, 0.01, 0.01]]).log()).softmax(1)
    assert probabilities.argmax(1).tolist() == [2, 0]
    assert probabilities[1, 0] > 0.98


@pytest.mark.slow
def test_numbers_are_ordered_only_where_the_examples_bear_it_out():
    def is_ordered(names, aggregator="reader"):
        return wrap(aggregator=aggregator).fit(*graded(names)).predictor_.state.head.scale is not None

    assert is_ordered([1, 2, 3, 4, 5])
    assert is_ordered(["-1", "0", "2.5", "9", "10"])
    assert not is_ordered([2, 5, 3, 1, 4])
    assert not is_ordered("abcde")
    assert not is_ordered([1, 2, 3, 4, 5], ReaderAggregator(ordered_numbers=False))


def test_a_stated_order_is_used_saved_and_part_of_the_identity(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder, progress=False)
    plain, identity = model.fit(TEXTS, LABELS).predict_proba(QUERIES), model.predictor_.task.identity()
    ranks = np.array([2, 0, 1])
    expected = plain * np.exp(-2 / 3 * (ranks - (plain @ ranks)[:, None]) ** 2)
    expected /= expected.sum(1, keepdims=True)
    model.fit(TEXTS, LABELS, label_order=["Login", "shipping", "no example yet", "billing"]).save_pretrained(tmp_path)
    assert model.predictor_.task.identity() != identity
    categorical = pd.Series(pd.Categorical(LABELS, ORDER, ordered=True))
    for each in (model, AutoBatchICL.from_pretrained(tmp_path), BatchICLClassifier(model).fit(TEXTS, categorical)):
        assert_allclose(each.predict_proba(QUERIES), expected, atol=1e-4)


def test_a_bad_order_is_refused():
    for order, message in ((ORDER[:2], "lacks 'billing'"), (ORDER * 2, "twice"), (set(CODES), "a set")):
        with pytest.raises(ValueError, match=message):
            reader().fit(TEXTS, LABELS, label_order=order)
    with pytest.raises(ValueError, match="one label"):
        reader().fit(*coded_sets(8), label_order=ORDER)


def test_commands_and_tasks_take_an_order(model_folder, tmp_path):
    pd.DataFrame({"text": TEXTS, "label": LABELS}).to_csv(file := tmp_path / "rows.csv", index=False)
    flags = ["--model", str(model_folder), "--examples", str(file), "--save", str(tmp_path / "m"), "--quiet"]
    assert main(["fit", *flags, "--label-order", *map(str.upper, ORDER)]) == 0
    assert AutoBatchICL.from_pretrained(tmp_path / "m").predictor_.task.class_ranks == [2, 0, 1]
    task = TaskData.load(TaskSource(str(file), label_order=ORDER))
    assert task.task(task.train).class_ranks == [2, 0, 1]
