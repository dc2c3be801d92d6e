"""The conclusions of the experiments in examples/."""

import runpy
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose


def example(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / f"examples/{name}.py")))


@pytest.mark.slow
def test_only_the_prefix_mask_reaches_least_squares_in_any_order(tmp_path):
    regression = example("linear_regression")
    inputs, targets = regression.sample()
    best = np.linalg.lstsq(inputs, targets)[0]
    prefix, causal = (
        [regression.coef(inputs[::step], targets[::step], masked) for step in (1, -1)] for masked in (False, True)
    )
    assert_allclose([layers[-1] for layers in prefix], [best, best], atol=1e-8)
    assert min(np.linalg.norm(causal[0][-1] - other) for other in (best, causal[1][-1])) > 0.5
    assert_allclose(prefix[0][0], regression.mean_of_one_shot(inputs, targets))
    regression.main(tmp_path / "a.png")
    assert (tmp_path / "a.png").exists()


@pytest.mark.slow
def test_the_forward_algorithm_sums_over_every_path():
    language = example("ginc").Language(np.random.default_rng(0))
    tokens = language.sample(np.array([2]), 3)[0]
    paths = product(*(np.flatnonzero(language.emitted == token) for token in tokens))
    slow = sum(language.start[a] * language.moves[:, a, b] * language.moves[:, b, c] for a, b, c in paths)
    assert_allclose(language.likelihoods(tokens[:2])[:, tokens[2]], slow)
    assert_allclose(language.moves.sum(-1), 1)


@pytest.mark.slow
def test_on_ginc_every_method_learns_from_examples_and_none_beats_exact_bayes(tmp_path):
    results = example("ginc").main(tmp_path / "a.png")
    exact = results.pop("exact Bayes")
    for accuracy in results.values():
        assert accuracy[0] + 3 < accuracy[-1] < exact[-1] + 3
        assert accuracy[-1] > exact[-1] - 10
