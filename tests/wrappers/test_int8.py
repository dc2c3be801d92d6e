"""Products in int8, an LM that is loaded in int8, and the reader's default of int8 beside the exact weights."""

import copy
import gc
import json
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tiny import LABELS, QUERIES, TEXTS, coded, tiny_model, with_lora, wrap, write_checkpoint
from torch.nn.functional import linear
from transformers import AutoModelForCausalLM

from batchicl import AutoBatchICL, analysis
from batchicl.train import LMModule
from batchicl.wrappers.model import int8
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes import rules, trials

pytestmark = pytest.mark.skipif(not int8.can_run(torch.device("cpu")), reason="needs an x86 CPU with AVX2")
EXAMPLES = coded(12)
NEW = [*coded(9, start=50)[0], *QUERIES]


@pytest.fixture
def load(model_folder, monkeypatch):
    """Load as if the tiny LM were large enough to gain from int8, on a CPU with neither AMX nor bfloat16."""
    monkeypatch.setattr(rules, "MIN_INT8_WEIGHTS", 0)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    return lambda name=model_folder, **options: AutoBatchICL.from_pretrained(name, device="cpu", **options)


def precision(model):
    return model.identity()["the dtype"]


@torch.no_grad()
def test_a_layer_is_close_despite_outliers_and_scales_each_token_alone():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(192, 50), torch.randn(9, 192)
    inputs[:, 5] *= 100
    inputs[0] *= 1e4
    layer.weight[:, 5] /= 100
    own = int8.Int8Linear(layer, int8.SharedCoder())
    error = (own(inputs) - layer(inputs)).norm(dim=1) / linear(inputs, layer.weight).norm(dim=1)
    assert error.max() < 0.2
    assert torch.equal(own(inputs[3:4]), own(inputs)[3:4])
    assert torch.equal(pickle.loads(pickle.dumps(own))(inputs), own(inputs))


def test_a_precise_weight_leaves_only_the_inputs_rounding():
    torch.manual_seed(0)
    weight, inputs = torch.randn(300, 128), torch.randn(7, 128)
    coded_inputs = int8.code(inputs)
    rounded = int8._rotated((coded_inputs.codes[:7].float() - int8.ZERO_POINT) * coded_inputs.steps) / 64
    usual, precise = (int8.Int8Weight(weight, each)(coded_inputs, torch.float32) for each in (False, True))
    assert (precise - rounded @ weight.T).norm() < (usual - rounded @ weight.T).norm() / 30


@pytest.mark.slow
@pytest.mark.parametrize("instructions", ["AVX2", "AVX512_CORE", "ALL"])
def test_the_largest_sums_do_not_overflow_with_any_instructions(instructions):
    code = """
import torch
from batchicl.wrappers.model import int8
torch.manual_seed(0)
weight = int8.Int8Weight(torch.randn(200, 960))
for rows in (4, 64):
    codes = torch.full((rows, 960), 255, dtype=torch.uint8)
    slow = (codes.double() - int8.ZERO_POINT) @ weight.codes.double().T * weight.scales
    torch.testing.assert_close(weight.product(codes, torch.float32).double(), slow, atol=0.01, rtol=1e-5)
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"ONEDNN_MAX_CPU_ISA": instructions}, check=True)


def test_an_input_is_coded_again_once_it_has_changed_in_place():
    coder, inputs = int8.SharedCoder(), torch.ones(2, 64)
    first = coder(inputs)
    assert coder(inputs) is first
    assert torch.equal(coder(inputs.mul_(2)).steps, 2 * first.steps)


@torch.no_grad()
def test_the_values_and_the_layers_with_huge_inputs_get_precise_weights():
    lm = tiny_model()
    lm.model.layers[1].mlp.up_proj.weight *= 1_000
    Backbone(lm).convert_to_int8()
    layers = {name: each for name, each in lm.named_modules() if isinstance(each, int8.Int8Linear)}
    precise = {name for name, layer in layers.items() if layer.coded_weight.terms > 1}
    values = {f"model.layers.{block}.self_attn.v_proj" for block in range(len(lm.model.layers))}
    assert precise == values | {"model.layers.1.mlp.down_proj"}


def test_an_lm_in_int8_predicts_generates_and_is_saved_with_an_adapter(model_folder, tmp_path):
    adapted = wrap(with_lora(AutoBatchICL.from_pretrained(model_folder, dtype="float32").lm), "reader")
    adapted.save_pretrained(tmp_path / "adapted")
    model = AutoBatchICL.from_pretrained(tmp_path / "adapted", dtype="int8").fit(*EXAMPLES)
    assert model.route == "packed" and any(isinstance(part, int8.Int8Linear) for part in model.lm.modules())
    assert abs(model.predict_proba(NEW) - adapted.fit(*EXAMPLES).predict_proba(NEW)).mean() < 0.05
    model.save_pretrained(tmp_path / "int8")
    assert_allclose(AutoBatchICL.from_pretrained(tmp_path / "int8").predict_proba(NEW), model.predict_proba(NEW))
    assert len(model.with_aggregator("auto").fit(TEXTS, LABELS, kind="generation").generate(QUERIES, 3)) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's memory maps from /proc")
@pytest.mark.parametrize("release", [Backbone.convert_to_int8, Backbone.free_weights])
def test_the_checkpoint_leaves_the_memory_with_the_exact_weights(tmp_path, release):
    def is_mapped():
        gc.collect()
        return str(tmp_path) in Path("/proc/self/maps").read_text()

    tiny_model().save_pretrained(tmp_path)
    backbone = Backbone(AutoModelForCausalLM.from_pretrained(tmp_path))
    assert is_mapped()
    release(backbone)
    assert not is_mapped()


def test_int8_says_where_it_cannot_help(tmp_path, model_folder):
    write_checkpoint(tiny_model("gpt2"), tmp_path)
    with pytest.warns(UserWarning, match="int8 cannot help"):
        AutoBatchICL.from_pretrained(tmp_path, dtype="int8")
    with pytest.raises(ValueError, match="needs an x86 CPU"):
        AutoBatchICL.from_pretrained(model_folder, dtype="int8", device="meta")


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_the_default_reader_answers_as_an_lm_that_is_loaded_in_int8(load, tmp_path, stored):
    write_checkpoint(tiny_model().to(stored), tmp_path)
    default, converted, exact = (load(tmp_path, dtype=each).fit(*EXAMPLES) for each in (None, "int8", "float32"))
    assert list(map(precision, (default, converted, exact))) == ["int8", "int8", "float32"]
    assert_array_equal(default.predict_proba(NEW), converted.predict_proba(NEW))
    assert 0 < abs(default.predict_proba(NEW) - exact.predict_proba(NEW)).mean() < 0.05


def test_an_answer_depends_on_no_other_query_and_on_no_order(load):
    model = load().fit(*EXAMPLES)
    together = model.predict_proba(NEW)
    assert_allclose([model.predict_proba([text])[0] for text in NEW], together, atol=1e-5)
    texts, labels = EXAMPLES
    assert_array_equal(load().fit(texts[::-1], labels[::-1]).predict_proba(NEW), together)
    grown = load(batch_tokens=50).fit(texts[:7], labels[:7]).add_examples(texts[7:], labels[7:])
    assert_allclose(grown.predict_proba(NEW), together, atol=1e-4)


def test_latents_other_aggregators_and_training_stay_exact(load):
    default, exact = (load(dtype=each).fit(*EXAMPLES) for each in (None, "float32"))
    results = [
        lambda model: model.latents(NEW[:2]),
        lambda model: model.latents(NEW[:2], context="parallel"),
        lambda model: model.latents_without_task(NEW[:2]),
        lambda model: analysis.meta_gradients(model, NEW[:2])["vectors"],
        lambda model: model.with_aggregator("mean").fit(*EXAMPLES).predict_proba(NEW[:2]),
        lambda model: LMModule(model, aggregator="reader").frozen_model().fit(*EXAMPLES).predict_proba(NEW[:2]),
        lambda model: LMModule(model, aggregator="reader").to_model().fit(*EXAMPLES).predict_proba(NEW[:2]),
    ]
    for result in results:
        assert_allclose(result(default), result(exact), atol=1e-5)
    assert precision(default.fit(*EXAMPLES)) == "int8"


def test_the_lm_stays_exact_for_its_owner_even_during_a_pass(load):
    model = load().fit(*EXAMPLES)
    layer = model.lm.model.layers[0].mlp.up_proj
    inputs = torch.randn(3, layer.in_features)
    found = []
    with torch.no_grad(), pytest.raises(KeyError), model.predictor_.lm.engine.backbone.borrowed():
        assert not torch.equal(layer(inputs), linear(inputs, layer.weight))
        other = threading.Thread(target=lambda: found.append(layer(inputs)))
        other.start()
        other.join()
        raise KeyError
    assert all(torch.equal(each, linear(inputs, layer.weight)) for each in (*found, layer(inputs))) and found


def test_a_new_fit_notices_that_the_weights_have_changed(load, tmp_path):
    model = load().fit(*EXAMPLES)
    model.lm.model.layers[0].mlp.up_proj.weight.data *= -2  # as merging an adapter does, which torch does not count
    write_checkpoint(model.lm, tmp_path)
    assert_array_equal(model.fit(*EXAMPLES).predict_proba(NEW), load(tmp_path).fit(*EXAMPLES).predict_proba(NEW))


@pytest.mark.filterwarnings("error:Fitting again")
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_a_save_and_a_copy_keep_their_precision(load, tmp_path, monkeypatch, dtype):
    model = load(dtype=dtype).fit(*EXAMPLES)
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(trials, "keeps_close_in_int8", lambda _: pytest.fail("The save knows the trial's result."))
    for other in (load(tmp_path), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert precision(other) == precision(model) and other.lm.dtype == torch.float32
        assert_allclose(other.predict_proba(NEW), model.predict_proba(NEW), atol=1e-6)


@pytest.mark.filterwarnings("ignore:Fitting again")
def test_a_save_is_exact_if_it_predates_int8_or_the_caller_or_the_cpu_says_so(load, tmp_path, monkeypatch):
    load().fit(*EXAMPLES).save_pretrained(tmp_path)
    assert precision(load(tmp_path, dtype="float32")) == "float32"
    assert precision(load(tmp_path, attn_implementation="eager")) == "float32"
    assert precision(load(tmp_path, route="cached")) == "float32"
    with monkeypatch.context() as patched:
        patched.setattr(int8, "can_run", lambda device: False)
        assert precision(load(tmp_path)) == "float32"
    path = tmp_path / "batchicl_config.json"
    config = json.loads(path.read_text())
    del config["settings"]["offers_int8"]
    path.write_text(json.dumps(config))
    assert precision(load(tmp_path)) == "float32"


@pytest.mark.filterwarnings("ignore:Fitting again")
def test_a_save_in_int8_keeps_its_answers_when_it_is_loaded_with_the_exact_weights(load, tmp_path):
    model = load(dtype="int8").fit(*EXAMPLES)
    model.save_pretrained(tmp_path)
    other = load(tmp_path, dtype="auto")
    assert not any(isinstance(part, int8.Int8Linear) for part in other.lm.modules())
    assert_allclose(other.predict_proba(NEW), model.predict_proba(NEW), atol=1e-6)


def test_the_reader_stays_exact_where_int8_would_not_serve(load, monkeypatch):
    assert precision(wrap(aggregator="reader").fit(*EXAMPLES)) == "float32"  # the caller loaded this LM
    assert precision(load(route="plain").fit(*EXAMPLES)) == "float32"
    monkeypatch.setattr(int8, "INPUT_LIMIT", 1)  # as if this LM were far more sensitive to rounding
    model = load().fit(*EXAMPLES)
    assert precision(model) == "float32" and not model.engine.backbone.int8_layers._forms
    assert np.isfinite(model.predict_proba(NEW)).all()
