"""The reader on pairs, codes, long texts, corrections, and unlabelled texts that differ from the examples.

The LM is random, so whatever is learned here is learned from the texts themselves.
`test_latents.py` shows that the latents count too.
"""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
import slow
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tiny import LABELS, TEXTS, tiny_model, words, wrap
from torch.nn.functional import normalize

from batchicl import AutoBatchICL, analysis
from batchicl.protocol import Query, Read

UNLABELLED = [words(f"unlabelled {n}", 3) for n in range(20)]


def test_it_learns_whether_two_fields_agree():
    pairs = [(words(n, 4), words(n if n % 2 else -n - 1, 3)) for n in range(56)]
    labels = np.array(["no", "yes"] * 28)
    model = wrap(aggregator="reader").fit(pairs[:16], labels[:16])
    assert np.mean(model.predict(pairs[16:]) == labels[16:]) >= 0.95


@pytest.mark.parametrize("marks", [("😀🎉", "😡💔"), ("ERR-4417", "ZX-90"), ("请退款", "登录失败")])
def test_it_learns_from_marks_that_the_lm_does_not_know(marks):
    texts, labels = [f"{words(n, 2)} {marks[n % 2]} {words(-n - 1, 1)}" for n in range(56)], np.arange(56) % 2
    model = wrap(aggregator="reader").fit(texts[:16], labels[:16])
    assert np.mean(model.predict(texts[16:]) == labels[16:]) >= 0.9


def test_tuples_lists_and_arrays_are_texts_of_several_fields():
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    dicts = [{"text_1": first, "text_2": second} for first, second in pairs]
    expected = wrap(aggregator="reader").fit(dicts, LABELS).predict_proba([("a", "b")])
    for given in (pairs, list(map(list, pairs)), np.array(pairs), pd.DataFrame(pairs)):
        assert_array_equal(wrap(aggregator="reader").fit(given, LABELS).predict_proba([["a", "b"]]), expected)
    with pytest.raises(ValueError, match=r"texts\[1\] must be .* tuple of as many"):
        wrap(aggregator="reader").fit([("a", "b"), ("c",)], [0, 1])


@pytest.mark.parametrize("route", ["packed", "cached", "plain"])
def test_a_fields_state_is_the_mean_over_its_own_tokens(lm, route):
    model = wrap(lm, route=route).fit([("a", "b"), ("c", "d")], [0, 1], template="A:{first}\nB:{second}\nC: {label}")
    fit, text = model.predictor_, ("Hi there", "The app is down")
    prompt = model.prompts(text)["zero_shot"]
    encode = fit.lm.prompter.tokenizer.encode
    states = normalize(slow.run(lm, encode([prompt])[0])[1][1], dim=-1)
    with torch.no_grad():
        latents = fit.lm.run(
            [Query(text), Query(("x", ""))], context="zero_shot", read=Read((1,), pooled=True, fields=True)
        ).latents
    for value, latent in zip(text, latents[0, 0, 2:], strict=True):
        start, stop = map(len, encode([prompt[: prompt.index(value) + edge] for edge in (0, len(value))]))
        assert_allclose(latent, states[start:stop].mean(0), atol=1e-4)
    assert latents.isfinite().all()


@pytest.mark.parametrize("classes", [2, 8])
@pytest.mark.slow
def test_the_invariants_hold_with_pairs_an_encoder_and_unlabelled_texts(
    model_folder, encoder_folder, tmp_path, classes
):
    pairs, labels = [(words(n, 2), words(n % 5, 2)) for n in range(17)], [n % classes for n in range(17)]
    unlabelled = [(text, f"{text[:5]} 7 7 7 7 {n}") for n, text in enumerate(UNLABELLED)]
    queries = [*unlabelled[:2], ("[SEP]", ""), (words(0, 90), "a")]
    model = AutoBatchICL.from_pretrained(model_folder, encoder=encoder_folder, dtype="float32")
    expected = model.fit(pairs, labels, unlabelled=unlabelled).predict_proba(queries)
    assert_allclose(np.concatenate([model.predict_proba([query]) for query in queries]), expected, atol=1e-4)
    assert_allclose(analysis.uncertainty(model, queries, resamples=2)["confidence"], expected.max(1), atol=1e-4)
    model.save_pretrained(tmp_path)
    assert_allclose(AutoBatchICL.from_pretrained(tmp_path).predict_proba(queries), expected, atol=1e-4)
    assert_array_equal(
        model.fit(pairs[::-1], labels[::-1], unlabelled=unlabelled[::-1]).predict_proba(queries), expected
    )
    model.fit([*pairs[:16], ("a", "b")], labels, unlabelled=unlabelled).remove_examples([16])
    assert_allclose(model.add_examples(pairs[16:], labels[16:]).predict_proba(queries), expected, atol=1e-4)
    without = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(pairs, labels, unlabelled=unlabelled)
    assert abs(without.predict_proba(queries) - expected).max() > 1e-3
    assert not any(UNLABELLED[0].encode() in path.read_bytes() for path in tmp_path.iterdir())


def test_an_encoder_that_is_missing_is_a_clear_error(model_folder, encoder_folder, tmp_path):
    AutoBatchICL.from_pretrained(model_folder, encoder=encoder_folder).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "batchicl_config.json").read_text())
    assert config["encoder"]["name"] == str(encoder_folder)
    config["encoder"]["name"] = str(tmp_path / "gone")
    (tmp_path / "batchicl_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="Say where it is with encoder="):
        AutoBatchICL.from_pretrained(tmp_path)


def test_a_correction_sticks_unless_the_examples_disagree_and_is_still_doubted():
    texts, labels = [f"{words(n, 1)} {'aaaaaa' if n % 2 else 'zzzzzz'}" for n in range(25)], [n % 2 for n in range(25)]
    model = wrap(aggregator="reader").fit(texts[:24], labels[:24])
    assert model.predict(texts[24:]) == [0]
    assert model.add_examples(texts[24:], [1]).predict_proba(texts[24:])[0, 1] >= 0.99
    assert analysis.mislabelled_examples(model)["example"][0] == 24
    assert analysis.influence(model, texts[24:], examples=[24])[0, 0] > 0.5
    with pytest.warns(UserWarning, match="different labels"):
        assert 0.01 < model.fit([*texts, texts[24]], [*labels, 1]).predict_proba(texts[24:])[0, 1] < 0.98


def test_the_end_of_a_text_past_the_window_counts_in_queries_and_examples():
    model, long = wrap(tiny_model("gpt2"), "reader"), words(0, 600)
    with warnings.catch_warnings(action="error"):
        for texts in (["aaaa", "zzzz"], [f"{long} aaaa", f"{long} zzzz"]):
            first, second = model.fit(texts, [0, 1]).predict_proba([f"{long}. aaaa aaaa", f"{long}. zzzz zzzz"])
            assert first[0] > second[0]
    assert model.state_.labelled.features.states.diff(dim=0).abs().max() > 1e-4
    assert len(model.predictor_.lm.pieces(Query((long,)))) > 1
