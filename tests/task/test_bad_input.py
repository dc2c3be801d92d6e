import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from tiny import LABELS, QUERIES, TEXTS, tiny_config, tiny_model, tiny_tokenizer, wrap
from transformers import AutoModel, BertForMaskedLM, BertLMHeadModel, T5ForConditionalGeneration

from batchicl import AutoBatchICL
from batchicl.aggregators import BayesAggregator, MeanAggregator

TWO = ["a", "b"]
BAD_FITS = [
    ([], [], {}, "no examples"),
    (TWO, ["x", "x"], {}, "two classes"),
    (TWO, ["x"], {}, "2 texts but 1 labels"),
    *[(TWO, ["x", missing], {}, r"labels\[1\] is missing") for missing in (None, np.nan, pd.NA, " ")],
    (TWO, [["x"], ["x", "y"]], {}, "not multi_label"),
    (TWO, np.eye(2), {}, "not multi_label"),
    (TWO, [1, "1"], {}, "mix numbers and strings"),
    (TWO, ["a_b", "a b"], {}, "both read"),
    (TWO, [0, 1], {"label_names": {"0": "no", "1": "yes"}}, "No key of label_names"),
    ("ab", TWO, {}, "must be a list"),
    (["a", None], TWO, {}, r"texts\[1\] is missing"),
    (["a", {"b"}], TWO, {}, r"texts\[1\] must be a string"),
    ([{"a": "1", "b": "2"}, {"a": "1"}], TWO, {}, r"texts\[1\] lacks the template field 'b'"),
    (TWO, TWO, {"template": "{a} {b} {label}"}, "must be a dict"),
    (TWO, TWO, {"template": "Text: {text}"}, "label"),
    (TWO, TWO, {"template": "{label}: {text}"}, "after all other fields"),
    (TWO, TWO, {"template": "Label: {label}"}, "field for the input"),
    (TWO, TWO, {"template": "{text}{label}"}, "something between"),
    (TWO, TWO, {"template": "{text {label}"}, "brace"),
    (TWO, TWO, {"kind": "regression"}, "kind must be"),
    (TWO, TWO, {"instruction": "word " * 600}, "no room"),
]


@pytest.mark.parametrize(("texts", "labels", "options", "message"), BAD_FITS)
def test_a_bad_fit_is_refused_before_any_model_call(lm, inputs_of, texts, labels, options, message):
    with inputs_of(lm) as calls, pytest.raises((ValueError, TypeError), match=message):
        wrap(lm).fit(texts, labels, **options)
    assert not calls


def test_a_failed_change_leaves_the_previous_fit_usable():
    model = wrap().fit(TEXTS, LABELS)
    before = model.predict_proba(QUERIES)
    failures = [
        (lambda: model.fit(TWO, ["x", "x"]), "two classes"),
        (lambda: model.add_examples(["a"], [3]), "mix"),
        (lambda: model.add_examples(["a", "b"], ["x"]), "2 texts but 1"),
        (lambda: model.remove_examples(range(1, len(TEXTS))), "two classes"),
        (lambda: model.remove_examples([99]), "no example 99"),
        (lambda: model.remove_examples([True, False]), "boolean"),
    ]
    for call, message in failures:
        with pytest.raises((ValueError, TypeError, IndexError), match=message):
            call()
    assert_array_equal(model.predict_proba(QUERIES), before)


def test_a_layer_out_of_range_is_refused_before_any_model_call(lm, inputs_of):
    model = wrap(lm).fit(TEXTS, LABELS)
    with inputs_of(lm) as calls:
        with pytest.raises(ValueError, match=r"out of range.*0 to 3"):
            wrap(lm, MeanAggregator(layer=4)).fit(TEXTS, LABELS)
        with pytest.raises(ValueError, match="out of range"):
            model.latents(QUERIES, layers=[4])
    assert not calls


@pytest.mark.parametrize(
    "options", [{"layer": -1}, {"layer": 1.5}, {"site": "mlp"}, {"epochs": 0}, {"last_tokens": 0}, {"layers": 2}]
)
def test_bad_aggregator_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        MeanAggregator(**options)


def test_other_bad_settings_are_named():
    for call, message in [
        (lambda: BayesAggregator(beta=-1), "beta"),
        (lambda: wrap(aggregator="median"), "Unknown aggregator.*'mean'"),
        (lambda: wrap(route="fast"), "route"),
        (lambda: wrap(chat=True), "no chat template"),
        (lambda: wrap(batch_tokens=0), "batch_tokens"),
        (lambda: wrap(blocks="model.norm"), "model.layers"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_calls_that_need_a_fit_or_another_kind_of_fit():
    model = wrap()
    assert not hasattr(model, "classes_")
    for method in (model.predict, model.predict_proba, model.generate, model.latents, model.remove_examples):
        with pytest.raises(ValueError, match="Call fit"):
            method(QUERIES)
    with pytest.raises(ValueError, match="kind='generation'"):
        model.fit(TEXTS, LABELS).generate(QUERIES)
    with pytest.raises(ValueError, match="Call generate"):
        model.fit(TEXTS, LABELS, kind="generation").predict(QUERIES)


def test_one_string_is_not_a_list_of_characters_and_no_queries_are_no_error():
    model = wrap().fit(TEXTS, LABELS)
    with pytest.raises(TypeError, match=r"pass \[value\]"):
        model.predict("text")
    assert model.predict_proba([]).shape == (0, 4)
    assert model.predict([]).shape == (0,)


@pytest.mark.parametrize(
    "build",
    [
        lambda: BertForMaskedLM(tiny_config("bert", is_decoder=False)),
        lambda: BertLMHeadModel(tiny_config("bert", is_decoder=False)),
        lambda: T5ForConditionalGeneration(tiny_config("t5", is_decoder=False)),
        lambda: AutoModel.from_config(tiny_config("llama")),
    ],
)
def test_a_model_that_is_not_a_causal_lm_is_refused(build):
    with pytest.raises(ValueError, match="not a causal language model"):
        AutoBatchICL(build(), tiny_tokenizer())


def test_a_decoder_switched_to_attend_both_ways_is_refused():
    with pytest.raises(ValueError, match="attends to later tokens"):
        wrap(tiny_model(is_causal=False)).fit(TEXTS, LABELS)
