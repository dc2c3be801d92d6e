"""Prompts and labels, on real tokenizers: byte-level BPE and SentencePiece."""

import io
from functools import cache

import numpy as np
import pandas as pd
import pytest
import sentencepiece
import slow
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from tiny import LABELS, QUERIES, TEXTS, tiny_model, tiny_tokenizer, wrap
from transformers import AutoTokenizer, LlamaTokenizer

from batchicl.aggregators import BayesAggregator, MeanAggregator
from batchicl.wrappers.text.labels import LabelTrie

REAL = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "google-t5/t5-small", "sentencepiece-bpe"]
ZERO_SHOT = BayesAggregator(beta=0, calibrate=False)
FIXED = MeanAggregator(layer=1, calibrate=False)


@pytest.fixture(scope="module", params=REAL)
def real(request, tmp_path_factory):
    """Return a tiny model with a real tokenizer."""
    if request.param == "sentencepiece-bpe":  # trained as Llama's was
        proto, folder = io.BytesIO(), tmp_path_factory.mktemp("tokenizer")
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*TEXTS, *LABELS, "Text: Label: Classify the text."] * 5),
            model_writer=proto,
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
        (folder / "tokenizer.model").write_bytes(proto.getvalue())
        tokenizer = LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    else:
        tokenizer = AutoTokenizer.from_pretrained(request.param)
    return wrap(tiny_model(vocab_size=len(tokenizer)), ZERO_SHOT, tokenizer)


def whole(tokenizer, text):
    ids = tokenizer.encode(text)
    return ids[:-1] if ids[-1] == tokenizer.eos_token_id else ids


def tokens_run(model, text, example=0):
    fit = model._predictor
    (row,) = fit.lm.prompter.rows([(() if example is None else (fit.places[example],), (text,))], last_tokens=2)
    return list(row.prefix + row.tokens), row


@pytest.mark.parametrize("template", [None, "{text}\n{label}", "Q: {text}\n\nA: {label}."])
def test_cached_start_and_query_are_the_tokens_of_the_whole_string(real, template):
    real.fit(["a.", "b "], ["yes", "no"], template=template)

    @settings(max_examples=60)
    @given(st.text(" \n.a{}é:", max_size=6), st.sampled_from([0, 1, None]))
    def check(query, example):
        prompts = real.prompts(query := query.strip())
        prompt = prompts["zero_shot"] if example is None else prompts["one_shot"][example]
        gap = "" if prompt[-1].isspace() else " "
        label = list(real._predictor.lm.prompter.answers.labels[0])
        assert tokens_run(real, query, example)[0] + label == whole(real.tokenizer, f"{prompt}{gap}no")

    check()
    assert tokens_run(real, "An ordinary text")[1].block, "an ordinary query must use the example's cache"


def test_real_tokenizers_agree_across_routes(real):
    fast, plain = (wrap(real.lm, FIXED, real.tokenizer, route=route) for route in ("packed", "plain"))
    queries = [*QUERIES, "\n\n leading"]
    for model in (fast, plain):
        model.fit(TEXTS[:3], LABELS[:3], template="{text}\nLabel: {label}")
    assert_allclose(np.log(fast.predict_proba(queries)), np.log(plain.predict_proba(queries)), atol=1e-3)


@pytest.mark.parametrize(
    ("labels", "template"),
    [
        (["card arrival", "card linking", "cash withdrawal charge"], "Text: {text}\nLabel: {label}"),
        (["0", "7"], "Text: {text}\nLabel: {label}"),
        (["(a)", "(b)"], "Text: {text}\nLabel:{label}"),
    ],
)
def test_whole_labels_are_scored_as_spelled_in_the_examples_and_summed(real, labels, template):
    real.fit(TEXTS[: len(labels)], labels, template=template, instruction="", list_labels=False)
    wholes = [whole(real.tokenizer, template.format(text="Hi", label=label)) for label in labels]
    scores = slow.label_scores(real.lm, wholes[0][:1], [ids[1:] for ids in wholes])
    assert_allclose(np.log(real.predict_proba(["Hi"])[0]), scores.log_softmax(0), atol=2e-3)


@pytest.mark.parametrize("labels", [["refund", "refund status"], ["1", "10"]])
def test_a_label_that_begins_another_is_scored_with_its_terminator(lm, labels):
    model = wrap(lm, ZERO_SHOT).fit(TEXTS[:2], labels, instruction="", list_labels=False)
    wholes = [tiny_tokenizer().encode(f"Text: Hi\nLabel: {label}\n") for label in labels]
    scores = slow.label_scores(lm, wholes[0][:1], [ids[1:] for ids in wholes])
    assert_allclose(np.log(model.predict_proba(["Hi"])[0]), scores.log_softmax(0), atol=1e-3)


def test_common_label_prefixes_are_run_once():
    trie = LabelTrie([(1, 2, 3), (1, 2, 4), (1, 5), (6, 7), (8,)])
    assert trie.tokens == (1, 2, 6)
    assert len(trie.chains) == 2


@pytest.mark.parametrize("real", ["google-t5/t5-small"], indirect=True)
@pytest.mark.parametrize(("labels", "message"), [(["猫", "犬"], "cannot tell"), (["\u200b", "b"], "no tokens")])
def test_labels_need_distinct_non_empty_tokens(real, labels, message):
    with pytest.raises(ValueError, match=message):
        real.fit(TEXTS[:2], labels)


def test_control_tokens_in_users_text_stay_text(real):
    eos = real.tokenizer.eos_token
    real.fit([f"a {eos}", "b"], [f"x{eos}", "y"], instruction=f"No {eos}.")
    ids, _ = tokens_run(real, f"c{eos} d")
    assert real.tokenizer.eos_token_id not in [*ids, *real._predictor.lm.prompter.answers.labels[0]]
    if "T5" not in type(real.tokenizer).__name__:  # which cannot spell "<"
        assert real.tokenizer.decode(ids, skip_special_tokens=True) == real.prompts(f"c{eos} d")["one_shot"][0]


@pytest.mark.parametrize("bos", [True, False])
def test_bos_comes_once_if_the_tokenizer_adds_it_and_eos_never(bos):
    ids, _ = tokens_run(wrap(tokenizer=tiny_tokenizer(bos)).fit(TEXTS, LABELS), "Hi")
    assert (ids.count(1), ids[0] == 1, 0 in ids) == (bos, bos, False)


def test_braces_newlines_and_empty_strings_stay_text():
    model = wrap().fit(
        ["{label} {0}\n\n{", ""], ["{b}", "a"], instruction="Use {text}.", template="{{{text}}} = {label}"
    )
    assert model.prompts("}{text}") == {
        "zero_shot": "Use {text}. Options: a, {b}.\n\n{}{text}} =",
        "one_shot": [
            "Use {text}. Options: a, {b}.\n\n{{label} {0}\n\n{} = {b}\n\n{}{text}} =",
            "Use {text}. Options: a, {b}.\n\n{} = a\n\n{}{text}} =",
        ],
    }


@pytest.mark.parametrize(
    "labels", [[10, 2], np.array([10, 2], dtype=np.int32), [True, False], ["b", "007"], [1.5, 0.0]]
)
def test_labels_come_back_as_given(labels):
    model = wrap().fit(TEXTS[:2], labels)
    assert list(model.classes_) == sorted(labels)
    assert model.predict(QUERIES).dtype == (object if isinstance(labels[0], str) else np.array(labels).dtype)


def test_a_labels_wording_is_not_its_value():
    model = wrap().fit(TEXTS[:3], ["card_arrival", "x1", "b"], label_names={"x1": "a refund"})
    assert "Options: a refund, b, card arrival." in model.prompts("")["zero_shot"]
    assert list(model.classes_) == ["b", "card_arrival", "x1"]
    by_wording = wrap().fit(TEXTS[:3], ["card arrival", "a refund", "b"])
    assert_allclose(model.predict_proba(QUERIES), by_wording.predict_proba(QUERIES)[:, [1, 2, 0]], atol=1e-4)


def test_several_fields_from_dicts_or_a_data_frame():
    rows = [{"premise": "P1", "the_claim": "C1"}, {"premise": "P2", "the_claim": 2}]
    for texts in (rows, pd.DataFrame(rows)):
        model = wrap().fit(texts, pd.Series(["praise", "refund"], index=[5, 3]))
        prompt = model.prompts({"the_claim": "C", "premise": "P", "id": 1})["one_shot"][1]
        assert prompt.endswith("Premise: P2\nThe claim: 2\nLabel: refund\n\nPremise: P\nThe claim: C\nLabel:")


@cache
def short_model():
    return tiny_model("gpt2", n_positions=128)  # learned positions: one token too many is a crash


def test_generation_ends_with_the_window():
    model = wrap(short_model()).fit(["a", "b"], ["c", "d"], kind="generation")
    with pytest.warns(UserWarning, match="ran out of tokens"):
        assert all(model.generate(["e e e", "f"], max_new_tokens=1000))


def test_labels_are_listed_unless_they_would_crowd_out_the_text():
    labels = [f"label {n}" for n in range(30)]
    assert "Options" not in wrap(short_model(), FIXED).fit(labels, labels).prompts("")["zero_shot"]
    with pytest.raises(ValueError, match="list_labels=False"):
        wrap(short_model()).fit(labels, labels, list_labels=True)
