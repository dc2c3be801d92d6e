"""One battery for every registered aggregator, a user's own included."""

import copy
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tiny import LABELS, QUERIES, TEXTS, tiny_model, tiny_tokenizer, trained_attention, wrap

from batchicl import AutoBatchICL
from batchicl.aggregators import (
    Aggregator,
    BayesAggregator,
    MeanAggregator,
    NearestAggregator,
    ReaderAggregator,
    register,
)
from batchicl.aggregators.registry import REGISTRY
from batchicl.protocol import Query
from batchicl.task.task import Task


@dataclass(frozen=True)
class VoteConfig:
    temperature: float = 1.0


@register("vote")
class VoteAggregator(Aggregator):
    """Stands for a user's class: it uses only public names."""

    config_class = VoteConfig

    def fit(self, lm, examples):
        lm.encode("one_shot")
        return examples.weights / examples.weights.sum()

    def forward(self, lm, state, queries):
        scores = lm.run(queries, context="one_shot", score=True).scores
        return (state @ (scores / self.config.temperature).softmax(-1)).log()


AGGREGATORS = {name: cls.default() for name, cls in REGISTRY.items()} | {
    "mean, all options": MeanAggregator(layer=2, last_tokens=3, site="post_attention", epochs=2, calibrate=False),
    "mean, prompt only": MeanAggregator(epochs=2, every_step=False),
    "reader, zero_shot": ReaderAggregator.from_pretrained(context="zero_shot"),
    "reader, one_shot": ReaderAggregator.from_pretrained(context="one_shot"),
    "reader, small budget": ReaderAggregator.from_pretrained(context_tokens=80),
    "attention, without steering": trained_attention(steer=False),
    "nearest, two": NearestAggregator(shots=2),
    "bayes, uncalibrated": BayesAggregator(calibrate=False),
}
QUICK = ("mean", "bayes", "reader", "nearest", "attention, trained")


def every(kind):
    names = [name for name, aggregator in AGGREGATORS.items() if kind in aggregator.kinds]
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in names]
    )


every_aggregator = every("classification")
every_generator = every("generation")
two_orders = pytest.mark.parametrize("order", [[6, 5, 4, 3, 2, 1, 0], [3, 0, 5, 1, 6, 2, 4]], ids=["reversed", "mixed"])
shared_lm = cache(tiny_model)


@cache
def probed(**options):
    """Routes are tried once for each model, and `with_aggregator` shares what was found."""
    return wrap(shared_lm(), **options)


def fit(name, order=None, kind="classification", **options):
    order = order or range(len(TEXTS))
    model = probed(**options).with_aggregator(AGGREGATORS[name])
    return model.fit([TEXTS[i] for i in order], [LABELS[i] for i in order], kind=kind)


@cache
def expected(name):
    probabilities = fit(name).predict_proba(QUERIES)
    assert np.ptp(probabilities, axis=0).max() > 0.01, "answers that ignore the query would pass every test here"
    return probabilities


@cache
def expected_answers(name):
    return fit(name, kind="generation").generate(QUERIES, 6)


@every_aggregator
@two_orders
def test_shuffling_changes_no_bit(name, order):
    assert_array_equal(fit(name, order).predict_proba(QUERIES), expected(name))


@every_aggregator
@two_orders
def test_sorting_removes_only_rounding_noise(name, order):
    reference = expected(name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Task, "canonical_order", lambda task: list(range(len(task))))
        assert_allclose(fit(name, order).predict_proba(QUERIES), reference, atol=1e-4)


@every_aggregator
def test_subsets_of_many_examples_do_not_depend_on_position(name, monkeypatch):
    monkeypatch.setattr(Task, "canonical_order", lambda task: list(range(len(task))))
    texts, labels = [f"{n} {TEXTS[n % 7]}" for n in range(30)], [LABELS[n % 7] for n in range(30)]
    model = probed().with_aggregator(AGGREGATORS[name])
    forwards = model.fit(texts, labels).predict_proba(QUERIES[:2])
    backwards = model.fit(texts[::-1], labels[::-1]).predict_proba(QUERIES[:2])
    assert_allclose(forwards, backwards, atol=1e-4)


@every_aggregator
@pytest.mark.parametrize(("rows", "batch_tokens"), [([1], 2000), ([3, 0, 0, 2, 1], 40)])
def test_a_result_depends_on_neither_other_queries_nor_the_batch_size(name, rows, batch_tokens):
    probabilities = fit(name, batch_tokens=batch_tokens).predict_proba([QUERIES[row] for row in rows])
    assert_allclose(probabilities, expected(name)[rows], atol=1e-4)


@every_aggregator
@pytest.mark.parametrize("route", ["cached", "plain"])
def test_every_route_agrees(name, route):
    assert_allclose(fit(name, route=route).predict_proba(QUERIES), expected(name), atol=1e-4)


@every_aggregator
def test_predict_is_the_most_probable_class(name):
    model = fit(name)
    assert list(model.predict(QUERIES)) == list(model.classes_[expected(name).argmax(1)])
    assert_allclose(expected(name).sum(1), 1)


@every_aggregator
def test_saving_and_loading_change_no_bit(name, tmp_path, model_folder):
    fit(name).save_pretrained(tmp_path)
    loaded = AutoBatchICL.from_pretrained(tmp_path, base_model=model_folder)
    assert_array_equal(loaded.predict_proba(QUERIES), expected(name))
    assert list(loaded.predict(QUERIES)) == list(loaded.classes_[expected(name).argmax(1)])


@every_aggregator
def test_adding_and_removing_equal_a_fresh_fit(name):
    grown = fit(name, range(3)).add_examples(TEXTS[3:4], LABELS[3:4]).add_examples(TEXTS[4:], LABELS[4:])
    assert_allclose(grown.predict_proba(QUERIES), expected(name), atol=1e-4)
    for removed, kept in (([0, -4], [1, 2, 4, 5, 6]), ([2], [1, 2, 5, 6])):  # the second loses a class
        shrunk = grown.remove_examples(removed).predict_proba(QUERIES)
        assert_allclose(shrunk, fit(name, kept).predict_proba(QUERIES), atol=1e-4)


@every_generator
def test_generation_has_the_same_invariants(name):
    assert len(set(expected_answers(name))) > 1
    assert fit(name, range(len(TEXTS))[::-1], "generation").generate(QUERIES[::-1], 6)[::-1] == expected_answers(name)
    for options in ({"route": "plain"}, {"route": "cached"}, {"batch_tokens": 50}):
        assert fit(name, kind="generation", **options).generate(QUERIES[:2], 6) == expected_answers(name)[:2]


def snapshot(lm, tokenizer):
    modules = [(m.training, list(m._forward_hooks), list(m._forward_pre_hooks), set(vars(m))) for m in lm.modules()]
    weights = [(w.tolist(), w.requires_grad, w.grad) for w in lm.parameters()]
    settings = tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token, tokenizer.padding_side
    return modules, weights, lm.config.to_dict(), lm.config._attn_implementation, settings


@every_aggregator
def test_the_callers_model_and_tokenizer_are_unchanged_even_after_an_exception(name):
    lm, tokenizer = tiny_model(attention_dropout=0.5), copy.deepcopy(tiny_tokenizer())
    lm.train().model.layers[0].eval()
    tokenizer.backend_tokenizer.enable_truncation(5)
    lm(torch.tensor([[5, 6]]))  # whatever a model sets up on its first call is not our doing
    before = snapshot(lm, tokenizer)
    model = wrap(lm, AGGREGATORS[name], tokenizer).fit(TEXTS, LABELS)
    assert_allclose(model.predict_proba(QUERIES), expected(name), atol=1e-4)

    def fail(*args):
        raise KeyboardInterrupt

    with lm.model.layers[1].register_forward_hook(fail):
        for call in (lambda: model.predict(QUERIES), lambda: model.fit(TEXTS[:2], LABELS[:2])):
            with pytest.raises(KeyboardInterrupt):
                call()
    assert snapshot(lm, tokenizer) == before
    assert_allclose(model.predict_proba(QUERIES), expected(name), atol=1e-4)


@every_aggregator
def test_examples_stay_out_of_the_aggregator(name):
    aggregator = copy.deepcopy(AGGREGATORS[name]).eval()
    before = repr([vars(module) for module in aggregator.modules()]), copy.deepcopy(aggregator.state_dict())
    probed().with_aggregator(aggregator).fit(TEXTS, LABELS).predict(QUERIES)
    assert repr([vars(module) for module in aggregator.modules()]) == before[0]  # also one without weights
    torch.testing.assert_close(aggregator.state_dict(), before[1], rtol=0, atol=0)


@every_aggregator
def test_an_example_without_weight_has_no_say(name):
    fitted = fit(name)._predictor
    weights = torch.ones(len(TEXTS))
    weights[fitted.places[3]] = 0
    with torch.no_grad():
        state = fitted.aggregator.fit(fitted.lm, replace(fitted.examples, weights=weights))
        weighted = fitted.aggregator(fitted.lm, state, [Query((text,)) for text in QUERIES[:2]]).softmax(-1)
    assert_allclose(weighted, fit(name, [0, 1, 2, 4, 5, 6]).predict_proba(QUERIES[:2]), atol=1e-4)


def test_a_registered_name_works_like_ours():
    assert_array_equal(wrap(shared_lm(), "vote").fit(TEXTS, LABELS).predict_proba(QUERIES), expected("vote"))
    with pytest.raises(ValueError, match="taken"):
        register("mean")(type("Other", (VoteAggregator,), {}))
