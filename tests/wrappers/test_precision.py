"""Half precision and autocast reach the LM and nothing else; int8 models are served."""

import inspect
import re
import traceback
import warnings

import numpy as np
import pytest
import torch
from lightning import Callback
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file
from tiny import LABELS, QUERIES, TEXTS, tiny_model, trained_attention, wrap
from torch.utils._python_dispatch import TorchDispatchMode
from training import train

from batchicl import AutoBatchICL, analysis
from batchicl.aggregators import MeanAggregator

AGGREGATORS = ["mean", "bayes", "attention", "reader"]
PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.addmm, torch.ops.aten.mv, torch.ops.aten.dot)


class Products(TorchDispatchMode):
    """This mode records the dtypes of products, up to float32: in the LM's own code, and elsewhere, hooks included."""

    def __init__(self):
        super().__init__()
        self.of_lm, self.others = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in PRODUCTS:
            modules = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(inspect.currentframe()))
            relays = "attention|kernels|segments"  # these modules pass every call on, whoever made it
            pattern = f"batchicl(?!.wrappers.routes.({relays}))|transformers|peft"
            caller = next(name for name in modules if re.match(pattern, name))
            if args[0].dtype != torch.float64:
                (self.others if caller.startswith("batchicl") else self.of_lm).add(args[0].dtype)
        return func(*args, **kwargs or {})


def aggregator(name):
    return trained_attention() if name == "attention" else name


@pytest.mark.parametrize("name", AGGREGATORS)
def test_a_callers_autocast_reaches_only_the_lm(name):
    with torch.autocast("cpu", torch.bfloat16), Products() as products:
        model = wrap(aggregator=aggregator(name)).fit(TEXTS[:4], ["a", "b", "a", "b"])
        inside = model.predict_proba(QUERIES)
        analysis.uncertainty(model, QUERIES[:1], resamples=2), analysis.influence(model, QUERIES[:1])
        if name == "mean":
            analysis.mislabelled_examples(model), analysis.nearest_examples(model, QUERIES[:1])
            analysis.layer_sweep(model, QUERIES[:1], ["a"], [1]), model.latents(QUERIES[:1])
        assert torch.is_autocast_enabled("cpu")
    assert (torch.bfloat16 in products.of_lm, products.others) == (True, {torch.float32})
    assert (model.route, model.engine.segmented) == ("packed", True)
    assert abs(model.predict_proba(QUERIES) - inside).mean() < 0.05


@pytest.mark.parametrize("route", ["packed", "cached", "plain"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_autocast_keeps_close_labels_apart(route, dtype):
    lm = tiny_model("gpt2", tie_word_embeddings=False)
    # All logits get a large part in common, as in GPT-2.
    lm.transformer.ln_f.weight.data[0], lm.transformer.ln_f.bias.data[0], lm.lm_head.weight.data[:, 0] = 0, 32, 32
    model = wrap(lm.to(dtype), MeanAggregator(layer=1, calibrate=False), route=route).fit(TEXTS[:2], ["x", "z"])
    exact = model.predict_proba(QUERIES)
    with torch.autocast("cpu", torch.bfloat16):
        assert_allclose(model.predict_proba(QUERIES), exact, atol=0.03)
    assert_array_equal(model.predict_proba(QUERIES), exact)


class Watcher(Callback):
    """This test looks at the products of each forward pass."""

    products = None

    def on_train_batch_start(self, *unused):
        self.products.__enter__()

    def on_before_backward(self, *unused):
        self.products.__exit__(None, None, None)

    on_validation_batch_start, on_validation_batch_end = on_train_batch_start, on_before_backward


@pytest.mark.parametrize("precision", ["bf16-true", "16-true", "bf16-mixed"])
@pytest.mark.parametrize("config", ["attention", "lora", "finetune", "reader_synthetic"])
@pytest.mark.slow
def test_training_in_half_precision_rounds_only_the_lm(
    model_folder, labelled_file, tmp_path, monkeypatch, config, precision
):
    monkeypatch.setattr(Watcher, "products", Products())
    settings = {"model.base_model": str(model_folder), "data.file": str(labelled_file), "data.episodes": 1}
    if config == "reader_synthetic":
        settings = {"data.synthetic_episodes": 2}
    elif config == "finetune":
        settings["data.cache"] = str(tmp_path / "cache")
    else:
        settings |= {"data.shots": [1, 1], "data.max_classes": 2, "data.queries": 2}
    settings |= {"keep": "last", "trainer.precision": precision, "trainer.callbacks+": "test_precision.Watcher"}
    assert train(config, tmp_path, **settings, **{"data.validation_episodes": 1}) == 0
    assert Watcher.products.others == {torch.float32}
    half = torch.float16 if precision == "16-true" else torch.bfloat16
    assert (half in Watcher.products.of_lm) == (config in ("attention", "lora"))
    for file in (tmp_path / "model").glob("*.safetensors"):
        weights = torch.cat([weight.flatten() for weight in load_file(file).values()])
        assert weights.dtype == torch.float32
        assert weights.isfinite().all()
        assert not torch.equal(weights, weights.to(half).float())


def int8(lm):
    with warnings.catch_warnings(action="ignore"):  # of the package's deprecation
        return torch.ao.quantization.quantize_dynamic(lm, {torch.nn.Linear})


@pytest.mark.parametrize("name", AGGREGATORS)
def test_a_dynamic_int8_model_predicts_in_any_order_and_saves(model_folder, tmp_path, name):
    exact = AutoBatchICL.from_pretrained(model_folder, aggregator(name), device="cpu", dtype="float32")
    model = wrap(int8(exact.lm), aggregator(name))
    probabilities = model.fit(TEXTS, LABELS).predict_proba(QUERIES)
    assert model.route == "packed"
    assert 0 < abs(probabilities - exact.fit(TEXTS, LABELS).predict_proba(QUERIES)).mean() < 0.15
    assert_array_equal(model.fit(TEXTS[::-1], LABELS[::-1]).predict_proba(QUERIES), probabilities)
    assert not any(module._forward_hooks for module in model.lm.modules())
    model.save_pretrained(tmp_path)
    assert np.isfinite(AutoBatchICL.from_pretrained(tmp_path).predict_proba(QUERIES)).all()


def test_a_dynamic_int8_model_generates_and_is_still_probed(monkeypatch):
    model = wrap(int8(tiny_model()), MeanAggregator(site="post_attention")).fit(TEXTS, LABELS, kind="generation")
    assert all(model.generate(QUERIES, 3))
    monkeypatch.setattr(
        "batchicl.wrappers.routes.packing.PackedBatch.sees",
        lambda batch: batch._reaches[:, None] >= batch._reaches[..., None],
    )
    assert "not packed: a trial differed" in wrap(model.lm).route_reason
