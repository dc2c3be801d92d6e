"""A model that is called gives what a text-classification pipeline gives."""

import json
import math
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from tfidf import LABELS, TEXTS, TfidfPredictor
from tiny import coded, coded_sets, tiny_config, tiny_tokenizer, wrap
from transformers import AutoModelForSequenceClassification, pipeline

from batchicl import BatchICLClassifier, Student
from batchicl.prediction.model import Model

PAIR = {"text": "my invoice", "text_pair": "the password"}
PAIRS = [{"title": text, "body": text.upper()} for text in TEXTS]


def shape_of(result):
    if isinstance(result, dict):
        return {key: type(value) for key, value in result.items()}
    assert type(result) is list
    return list(map(shape_of, result))


@pytest.fixture(scope="module")
def real_pipeline():
    classifier = AutoModelForSequenceClassification.from_config(tiny_config("llama", num_labels=2))
    return pipeline("text-classification", classifier, tokenizer=tiny_tokenizer(), device="cpu")


@pytest.mark.parametrize("options", [{}, {"top_k": 1}, {"top_k": 2}, {"top_k": 5}, {"top_k": None}], ids=str)
def test_the_results_are_nested_as_those_of_a_real_pipeline(options, real_pipeline):
    single, paired = Model(TfidfPredictor()), Model(TfidfPredictor(PAIRS))
    for inputs in ("my invoice", ["my invoice"], TEXTS, {"text": "my invoice"}, [{"text": "my invoice"}]):
        assert shape_of(single(inputs, **options)) == shape_of(real_pipeline(inputs, **options))
    for inputs in (PAIR, [PAIR, PAIR]):
        assert shape_of(paired(inputs, **options)) == shape_of(real_pipeline(inputs, **options))


def test_labels_and_scores_are_plain_and_are_those_of_predict():
    texts, labels = coded(9)
    numbered = wrap(aggregator="reader").fit(texts, np.unique(labels, return_inverse=True)[1])
    student = Student.from_pretrained(Path(__file__).parents[1] / "format_3/student")
    queries = coded(4, start=50)[0]
    for model in (numbered, student):
        probabilities = model.predict_proba(queries)
        best = json.loads(json.dumps(model(pd.Series(queries))))
        assert [each["label"] for each in best] == list(model.predict(queries))
        assert [each["score"] for each in best] == list(probabilities.max(1))
        for ranked, row in zip(model(queries, top_k=None), probabilities, strict=True):
            assert {each["label"]: each["score"] for each in ranked} == dict(zip(model.classes_, row, strict=True))
            assert [each["score"] for each in ranked] == sorted(row, reverse=True)
        assert model([]) == []


def test_several_labels_each_have_their_own_probability():
    model = wrap(aggregator="reader").fit(*coded_sets(16))
    text = coded_sets(4, start=50)[0][3]
    ranked = model(text, top_k=None)
    assert [each["score"] for each in ranked] == sorted(model.predict_proba([text])[0], reverse=True)
    assert sorted(each["label"] for each in ranked[:2]) == model.predict([text])[0] == ["billing", "login"]
    assert model(text) == ranked[:1]


def test_a_pair_fills_the_fields_in_order_and_no_part_is_dropped():
    model = wrap().fit(PAIRS, LABELS)
    swapped_keys = {"text_pair": "the password", "text": "my invoice"}
    assert model(swapped_keys) == model({"title": "my invoice", "body": "the password"})
    assert model(swapped_keys) != model({"body": "my invoice", "title": "the password"})
    with pytest.raises(ValueError, match=r"fields \['text'\], not \['text', 'text_pair'\]"):
        Model(TfidfPredictor())([PAIR])


def test_a_text_that_cannot_be_read_has_no_label():
    with pytest.warns(UserWarning, match="no answer"):
        unread, read = Model(TfidfPredictor())(["x " * 60_000, "my invoice"])
    assert unread["label"] is None and math.isnan(unread["score"]) and read["label"] == "billing"


@pytest.mark.parametrize("top_k", [0, -1, 1.5, True, "all"])
def test_a_bad_top_k_is_refused(top_k):
    with pytest.raises(ValueError, match="top_k must be"):
        Model(TfidfPredictor())("my invoice", top_k=top_k)


def test_a_model_with_no_labels_says_what_to_call():
    with pytest.raises(ValueError, match="Call fit"):
        wrap()("a")
    with pytest.raises(ValueError, match="Call generate"):
        wrap().fit(TEXTS, LABELS, kind="generation")("a")


@pytest.mark.parametrize("batched", [False, True])
def test_mapping_a_model_over_a_data_set_does_not_overwrite_its_labels(batched):
    rows = datasets.Dataset.from_dict({"text": TEXTS, "label": LABELS})
    model = Model(TfidfPredictor())
    with pytest.raises(ValueError, match="BatchPredictor"):
        rows.map(model, batched=batched)
    assert model(rows) == model(TEXTS)


def test_a_model_is_not_taken_for_a_function():
    model = wrap(aggregator="reader").fit(*coded(9))
    with pytest.raises(TypeError, match="pass its predict"):
        model.learn_from(model, coded(60, start=100)[0])
    assert clone(BatchICLClassifier(model)).model is model
    assert model.device == model.lm.device
