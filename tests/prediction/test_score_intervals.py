"""The intervals of scores, against the exact methods that they extend, and by simulation through `compare`."""

import numpy as np
import pytest
from scipy.stats import binomtest
from scripted import CLASSES, scripted

from batchicl import analysis
from batchicl.prediction import intervals
from batchicl.prediction.intervals import estimate_difference, estimate_score


def terms(right):
    return np.stack([right, np.ones(len(right))], 1)


@pytest.mark.parametrize(("right", "rows"), [(0, 5), (1, 1), (36, 40), (40, 40), (700, 1000)])
def test_accuracy_has_the_interval_of_clopper_and_pearson(right, rows):
    exact = binomtest(right, rows).proportion_ci(0.9)
    estimate = estimate_score(terms(np.arange(rows) < right))
    assert estimate == pytest.approx((right / rows, *exact), abs=0.02 * (exact.high - exact.low))


@pytest.mark.parametrize(("better", "worse"), [(0, 0), (0, 4), (0, 5), (1, 6), (1, 7), (10, 18), (10, 22)])
def test_a_difference_is_clear_when_mcnemars_exact_test_rejects(better, worse):
    old, new = terms([0] * better + [1] * worse + [1] * 30), terms([1] * better + [0] * worse + [1] * 30)
    rejects = bool(worse) and binomtest(better, better + worse, alternative="less").pvalue < 0.05
    assert (estimate_difference(old, new).high < 0) == rejects == (estimate_difference(new, old).low > 0)


def population(generator, several, old_error, new_error, copies):
    """Gives two models and 2,000 labelled texts, whose hard ones are hard for both, with how often each is copied."""
    texts = [f"text {number}" for number in range(2_000)]
    hardness = generator.random(len(texts))
    truth = generator.random((len(texts), 3)) < 0.4 if several else np.eye(3, dtype=bool)[np.arange(len(texts)) % 3]

    def labels_of(table):
        sets = [[name for name, is_given in zip(CLASSES, row, strict=True) if is_given] for row in table]
        return sets if several else [name for (name,) in sets]

    models = {}
    for name, error in (("old", old_error), ("new", new_error)):
        is_wrong = np.where(generator.random(len(texts)) < 0.5, hardness, generator.random(len(texts))) < error
        wrong = truth ^ (generator.random(truth.shape) < 0.6) if several else np.roll(truth, 1, 1)
        answers = labels_of(np.where(is_wrong[:, None], wrong, truth))
        models[name] = scripted(dict(zip(texts, answers, strict=True)), several=several)
    return models, texts, labels_of(truth), generator.integers(1, copies + 1, len(texts))


def simulate(rows, several, old_error, new_error, copies=1, trials=100):
    """Gives how often the score's and the difference's intervals hold, and how often the new model is clearly worse."""
    generator = np.random.default_rng(0)
    models, texts, labels, times = population(generator, several, old_error, new_error, copies)

    def compared(chosen):
        chosen = np.repeat(chosen, times[chosen])
        return analysis.compare(models, [texts[at] for at in chosen], [labels[at] for at in chosen]).models["new"]

    truth = compared(np.arange(len(texts)))
    results = [compared(generator.choice(len(texts), rows, replace=False)) for _ in range(trials)]
    return (
        np.mean([each.score.low <= truth.score.value <= each.score.high for each in results]),
        np.mean([each.difference.low <= truth.difference.value <= each.difference.high for each in results]),
        np.mean([each.is_clearly_worse for each in results]),
    )


@pytest.mark.parametrize(("several", "copies"), [(False, 1), (False, 6), (True, 1)])
def test_the_intervals_hold_their_level_and_a_large_fall_is_caught(several, copies, monkeypatch):
    monkeypatch.setattr(intervals, "DRAWS", 1_000)
    score_holds, difference_holds, caught = simulate(60, several, 0.1, 0.45, copies)
    assert 0.87 <= score_holds < 1 and 0.87 <= difference_holds < 1 and caught > 0.8
