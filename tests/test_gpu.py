"""These run on a CUDA GPU, or on the device that BATCHICL_DEVICE names."""

import os

import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file
from tiny import LABELS, QUERIES, TEXTS, coded, tagged, tiny_model, trained_attention, varied, wrap
from training import train

from batchicl import AutoBatchICL, analysis
from batchicl.train.through_lm.adapter import AdapterModule
from batchicl.train.through_lm.data import TextEpisodes
from batchicl.wrappers.model import activations

DEVICE = os.environ.get("BATCHICL_DEVICE") or ("cuda" if torch.cuda.is_available() else None)

pytestmark = pytest.mark.skipif(DEVICE is None, reason="needs a CUDA GPU, or BATCHICL_DEVICE")


@pytest.mark.parametrize("name", ["mean", "bayes", "reader", "attention"])
def test_each_aggregator_agrees_with_the_cpu_and_runs_in_bfloat16(model_folder, tmp_path, name):
    def fitted(device, dtype, step=1):
        aggregator = trained_attention() if name == "attention" else name
        model = AutoBatchICL.from_pretrained(model_folder, aggregator, device=device, dtype=dtype)
        return model.fit(TEXTS[::step], LABELS[::step])

    expected, full = fitted("cpu", "float32").predict_proba(QUERIES), fitted(DEVICE, "float32")
    assert_allclose(full.predict_proba(QUERIES), expected, atol=1e-3)
    with torch.autocast(full.lm.device.type, torch.bfloat16):
        assert abs(full.predict_proba(QUERIES) - expected).mean() < 0.1
    half = fitted(DEVICE, "bfloat16")
    assert full.route == half.route == "packed"
    assert abs(half.predict_proba(QUERIES) - expected).mean() < 0.1
    assert_array_equal(fitted(DEVICE, "bfloat16", -1).predict_proba(QUERIES), half.predict_proba(QUERIES))
    half.save_pretrained(tmp_path)
    loaded = AutoBatchICL.from_pretrained(tmp_path, device=DEVICE, dtype="bfloat16")
    assert_array_equal(loaded.predict_proba(QUERIES), half.predict_proba(QUERIES))


@pytest.mark.parametrize("route", ["packed", "cached", "plain"])
def test_each_route_agrees_with_the_cpu_under_a_sliding_window(route):
    host, device = (wrap(tiny_model("qwen3").to(place), route=route) for place in ("cpu", DEVICE))
    assert_allclose(*(m.fit(TEXTS[:4], LABELS[:4]).predict_proba(QUERIES) for m in (host, device)), atol=1e-3)
    expected, answers = (m.fit(TEXTS[:2], LABELS[:2], kind="generation").generate(QUERIES, 3) for m in (host, device))
    assert answers == expected


@pytest.mark.parametrize(
    ("config", "precision"), [("lora", "bf16-mixed"), ("lora", "16-mixed"), ("attention", "bf16-true")]
)
def test_training_steps_with_lora(model_folder, labelled_file, tmp_path, config, precision):
    settings = {"model.base_model": str(model_folder), "data.file": str(labelled_file), "model.lora": {"r": 2}}
    settings |= {"data.validation_episodes": 1, "data.shots": [1, 1], "data.max_classes": 2, "data.queries": 2}
    # Loss scaling skips steps, halving its scale from 2^16, until the gradients fit in float16.
    settings["data.episodes"] = 20 if precision == "16-mixed" and DEVICE != "cpu" else 1
    settings |= {"keep": "last", "trainer.accelerator": torch.device(DEVICE).type, "trainer.precision": precision}
    assert train(config, tmp_path, **settings) == 0
    adapter = load_file(tmp_path / "model/adapter_model.safetensors")
    assert any(weight.any() for key, weight in adapter.items() if "lora_B" in key)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", ["classification", "generation"])
def test_an_adapter_trains_on_the_rows_of_one_task(model_folder, labelled_file, tmp_path, kind, checkpointing):
    settings = {"model.base_model": str(model_folder), "data.file": str(labelled_file), "data.kind": kind}
    settings |= {"keep": "last", "trainer.accelerator": torch.device(DEVICE).type, "data.episodes": 2}
    assert train("lora", tmp_path, **settings, **{"model.gradient_checkpointing": checkpointing}) == 0
    adapter = load_file(tmp_path / "model/adapter_model.safetensors")
    assert all(weight.any() and weight.isfinite().all() for weight in adapter.values())


@pytest.mark.parametrize("kind", ["classification", "generation"])
def test_a_step_that_exceeds_the_limit_is_split_and_has_the_same_gradients(
    model_folder, labelled_file, monkeypatch, kind
):
    settings = {"lora": {"r": 2}, "base_model": str(model_folder), "start_from": "shipped", "dtype": "float32"}
    module = AdapterModule(**settings).to(DEVICE)
    module.take_task(TextEpisodes(file=str(labelled_file), kind=kind).train_tasks[0])
    weights = [weight for weight in module.lm.parameters() if weight.requires_grad]
    whole = torch.autograd.grad(module.loss_of_rows([0, 1, 2]), weights)
    assert module.splitter.max_tokens is None
    monkeypatch.setattr(activations, "free_bytes", lambda device: 1)
    split = torch.autograd.grad(module.loss_of_rows([0, 1, 2]), weights)
    assert module.splitter.checkpointed_from == min(module.objective.pass_tokens[:3])
    torch.testing.assert_close(split, whole, atol=1e-3, rtol=1e-2)


def test_learning_from_unlabelled_texts_agrees_with_the_cpu_and_survives_a_save(model_folder, tmp_path):
    def fitted(device, dtype, step=1):
        model = AutoBatchICL.from_pretrained(model_folder, device=device, dtype=dtype)
        return model.fit(*(part[::step] for part in coded(6)), unlabelled=varied(120)[::step])

    expected, half = fitted("cpu", "float32").predict_proba(QUERIES), fitted(DEVICE, "bfloat16")
    assert half.state_.head.mixture_weight > 0
    assert_allclose(fitted(DEVICE, "float32").predict_proba(QUERIES), expected, atol=1e-3)
    assert_array_equal(fitted(DEVICE, "bfloat16", -1).predict_proba(QUERIES), half.predict_proba(QUERIES))
    half.save_pretrained(tmp_path)
    loaded = AutoBatchICL.from_pretrained(tmp_path, device=DEVICE, dtype="bfloat16")
    assert_allclose(loaded.predict_proba(QUERIES), half.predict_proba(QUERIES), atol=1e-4)


def test_spans_agree_with_the_cpu():
    models = (wrap(tiny_model().to(place), "auto").fit(*tagged(12)) for place in ("cpu", DEVICE))
    found = (
        [[span["start"], span["score"]] for row in model.extract(tagged(4, 50)[0]) for span in row] for model in models
    )
    assert_allclose(*found, atol=1e-2)


def test_suggestions_quality_and_a_student_agree_with_the_cpu(model_folder):
    def results(device):
        model = AutoBatchICL.from_pretrained(model_folder, device=device, dtype="float32").fit(*coded(18, start=900))
        texts = coded(60)[0]
        assert len(set(model.suggest(texts, 8))) == 8
        return analysis.quality(model).accuracy, model.distill(texts).predict_proba(coded(9, start=500)[0])

    for found, expected in zip(results(DEVICE), results("cpu"), strict=True):
        assert_allclose(found, expected, atol=0.06)
