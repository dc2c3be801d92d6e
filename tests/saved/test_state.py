"""Loading and correcting without reading the examples again."""

import warnings

import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tiny import coded, tiny_model, tiny_tokenizer, wrap

from batchicl import AutoBatchICL
from batchicl.aggregators import ReaderAggregator, probes
from batchicl.wrappers import engine
from batchicl.wrappers.model.backbone import Backbone

TEXTS, LABELS = coded(30)
QUERIES = coded(20, start=100)[0]
STATE = "batchicl_state.safetensors"


@pytest.fixture
def passes(monkeypatch):
    calls, forward = [], Backbone.forward
    monkeypatch.setattr(
        Backbone, "forward", lambda self, ids, *a, **k: calls.append(ids) or forward(self, ids, *a, **k)
    )
    return calls


@pytest.fixture
def saved(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(TEXTS[:9], LABELS[:9])
    model.save_pretrained(tmp_path)
    return model.predict_proba(QUERIES)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["classification", "generation"])
def test_loading_runs_no_pass_and_changes_no_bit(model_folder, encoder_folder, tmp_path, passes, kind, dtype):
    def answers(model):
        if kind == "generation":
            return model.generate(QUERIES[:2], 3, return_confidence=True)[1]
        return [*model.predict_proba(QUERIES).T, model.in_scope(QUERIES)]

    # A fit keeps the latents of its own unlabelled texts, which another batch would round otherwise.
    others = {} if kind == "generation" else {"unlabelled": [f"{text} z" for text in QUERIES], "off_topic": ["qq"]}
    model = AutoBatchICL.from_pretrained(model_folder, encoder=encoder_folder, dtype=dtype)
    model.fit(TEXTS[:9], LABELS[:9], kind=kind, **others).add_examples(TEXTS[9:11], LABELS[9:11])
    model.save_pretrained(tmp_path)
    passes.clear()
    loaded = AutoBatchICL.from_pretrained(tmp_path, dtype=dtype)
    assert not passes
    assert_array_equal(answers(loaded), answers(model))


@pytest.mark.parametrize(
    "cause", ["the dtype", "the model", "the tokenizer", "the reader's version", "damaged", "missing"]
)
def test_a_state_that_does_not_hold_is_not_used_and_the_cause_is_named(saved, tmp_path, monkeypatch, passes, cause):
    options = {"dtype": "float64"} if cause == "the dtype" else {}
    if cause in ("the model", "the tokenizer"):
        lm = tiny_model()
        lm.model.layers[1].mlp.up_proj.weight.data[0, 0] += 1e-5 * (cause == "the model")
        (
            lm.save_pretrained(tmp_path / "lm"),
            tiny_tokenizer(bos=cause == "the tokenizer").save_pretrained(tmp_path / "lm"),
        )
        options["base_model"] = tmp_path / "lm"
    monkeypatch.setattr(engine, "FEATURES_VERSION", engine.FEATURES_VERSION + (cause == "the reader's version"))
    if cause == "damaged":
        (tmp_path / STATE).write_bytes((tmp_path / STATE).read_bytes()[:-4] + b"1234")
    elif cause == "missing":
        (tmp_path / STATE).unlink()
    passes.clear()
    with pytest.warns(UserWarning) as caught:
        loaded = AutoBatchICL.from_pretrained(tmp_path, **options)
    assert passes and any("Fitting again" in str(own.message) and cause in str(own.message) for own in caught)
    assert (abs(loaded.predict_proba(QUERIES) - saved).max() < 1e-3) == (cause != "the tokenizer")


@pytest.mark.parametrize("option", ["include_examples", "include_state"])
def test_it_goes_only_with_the_examples_and_can_be_left_out(saved, tmp_path, option):
    AutoBatchICL.from_pretrained(tmp_path).save_pretrained(tmp_path, **{option: False})
    assert not (tmp_path / STATE).exists()
    with warnings.catch_warnings(action="error"):
        loaded = AutoBatchICL.from_pretrained(tmp_path)
    if option == "include_state":
        assert_array_equal(loaded.predict_proba(QUERIES), saved)


def test_nothing_of_a_removed_example_is_saved():
    changed, fresh = wrap(aggregator="reader"), wrap(aggregator="reader").fit(TEXTS[1:9], LABELS[1:9])
    changed.fit(TEXTS[:9], LABELS[:9]).remove_examples([0])
    torch.testing.assert_close(
        changed._predictor.lm.as_tensors(), fresh._predictor.lm.as_tensors(), atol=1e-4, rtol=1e-4
    )


def test_a_correction_reads_one_text_unless_it_changes_the_context(passes):
    reader, few = ReaderAggregator.from_pretrained(context_tokens=100), 0
    model = wrap(aggregator=reader).fit(TEXTS[:24], LABELS[:24])
    for row in range(24, 30):
        passes.clear()
        model.add_examples([TEXTS[row]], [LABELS[row]])
        few += [ids.numel() < 40 for ids in passes] == [True]
    assert few >= 3
    assert_allclose(
        model.predict_proba(QUERIES), wrap(aggregator=reader).fit(TEXTS, LABELS).predict_proba(QUERIES), atol=1e-4
    )


def test_a_state_from_before_the_weights_changed_is_not_saved(lm, tmp_path):
    model = wrap(lm, "reader").fit(TEXTS[:6], LABELS[:6])
    lm.model.layers[2].mlp.up_proj.weight.data *= 1.1
    model.save_pretrained(tmp_path)
    assert not (tmp_path / STATE).exists()
    expected = wrap(lm, "reader").fit(TEXTS[:7], LABELS[:7]).predict_proba(QUERIES)
    assert_array_equal(model.add_examples(TEXTS[6:7], LABELS[6:7]).predict_proba(QUERIES), expected)


def test_loading_solves_no_regression_and_a_changed_label_does(saved, tmp_path, monkeypatch):
    solved, fit_dual = [], probes.fit_dual
    monkeypatch.setattr(probes, "fit_dual", lambda *problem: solved.append(1) or fit_dual(*problem))
    loaded = AutoBatchICL.from_pretrained(tmp_path, "reader:zero_shot")
    loaded.save_pretrained(tmp_path)
    solved.clear()
    loaded = AutoBatchICL.from_pretrained(tmp_path)
    assert not solved
    changed = loaded.add_examples(TEXTS[:1], LABELS[1:2]).predict_proba(QUERIES)
    fresh = loaded.with_aggregator("reader:zero_shot").fit(TEXTS[:9], [LABELS[1], *LABELS[1:9]])
    assert_allclose(changed, fresh.predict_proba(QUERIES), atol=1e-4)
