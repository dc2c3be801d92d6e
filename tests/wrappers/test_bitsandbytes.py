"""An LM in 4 or 8 bits fits, calibrates, saves and comes back quantised."""

import warnings

import pytest
import torch
from numpy.testing import assert_allclose
from tiny import LABELS, QUERIES, TEXTS, coded, tiny_model, with_lora, wrap, write_checkpoint
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from batchicl import AutoBatchICL

bitsandbytes = pytest.importorskip("bitsandbytes")

QUANTISATIONS = {
    "8": {"load_in_8bit": True, "llm_int8_threshold": 2.0},  # this low, a tiny model has outliers as a real one does
    "4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its rows are whole blocks of 64 weights, as repacking needs."""
    lm = tiny_model(hidden_size=64, intermediate_size=64, head_dim=16, num_hidden_layers=2)
    return write_checkpoint(lm, tmp_path_factory.mktemp("wide"))


@pytest.fixture
def cpu_with_bfloat16(monkeypatch):
    """Make 4-bit layers repack at their first pass. The kernel for that layout is replaced by a plain product."""
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
    monkeypatch.setattr(bitsandbytes.functional, "gemv_4bit", lambda x, _, out, state: x @ torch.ones(state.shape).T)


def load(folder, aggregator="auto", **options):
    return AutoBatchICL.from_pretrained(folder, aggregator, dtype="float32", progress=False, **options)


def quantised(checkpoint, bits, **settings):
    config = BitsAndBytesConfig(**QUANTISATIONS[bits], **settings)
    return AutoModelForCausalLM.from_pretrained(checkpoint, quantization_config=config, device_map="cpu")


@pytest.mark.usefixtures("cpu_with_bfloat16")
@pytest.mark.parametrize("way", ["keyword", "by hand", "with an adapter", "from a quantised checkpoint"])
@pytest.mark.parametrize("bits", QUANTISATIONS)
def test_fit_calibrate_save_and_load(checkpoint, tmp_path, bits, way):
    if way == "keyword":
        model = load(checkpoint, quantization_config=BitsAndBytesConfig(**QUANTISATIONS[bits]))
    elif way == "by hand":
        model = wrap(quantised(checkpoint, bits))
    elif way == "with an adapter":
        model = wrap(with_lora(quantised(checkpoint, bits)))
    else:
        model = load(write_checkpoint(quantised(checkpoint, bits), tmp_path / "lm"), "mean")
    model.fit(*coded(6)).calibrate(*coded(12, start=50), precision=0.5)
    assert model.route == "packed", model.route_reason
    model.save_pretrained(tmp_path / "save")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Fitting again")
        again = load(tmp_path / "save")
    assert getattr(again.lm, f"is_loaded_in_{bits}bit")
    assert_allclose(again.predict_proba(QUERIES), model.predict_proba(QUERIES), atol=1e-5)
    lent = load(tmp_path / "save", base_model=quantised(checkpoint, bits))
    assert_allclose(lent.predict_proba(QUERIES), model.predict_proba(QUERIES), atol=1e-5)


def test_the_caller_can_ask_for_no_quantisation(checkpoint, tmp_path):
    wrap(quantised(checkpoint, "4")).save_pretrained(tmp_path)
    assert not load(tmp_path, quantization_config=None).engine.backbone.layers_in_4_bits


def test_a_dtype_that_a_quantised_checkpoint_ignores_is_reported(checkpoint, tmp_path):
    with pytest.warns(UserWarning, match="runs in torch.float32 and not in torch.bfloat16"):
        AutoBatchICL.from_pretrained(write_checkpoint(quantised(checkpoint, "4"), tmp_path), dtype="bfloat16")


def test_in_8_bits_an_answer_depends_on_no_other_query(checkpoint):
    lm = quantised(checkpoint, "8")
    batch = torch.arange(40, 80).view(4, 10)
    usual = lm(batch).logits
    assert not torch.allclose(usual[:1], lm(batch[:1]).logits, atol=1e-3)
    model = wrap(lm).fit(TEXTS, LABELS)
    alone = [model.predict_proba([query])[0] for query in QUERIES]
    assert_allclose(model.predict_proba(QUERIES), alone, atol=1e-5)
    assert torch.equal(lm(batch).logits, usual)

    twin = AutoModelForCausalLM.from_pretrained(checkpoint)
    weights = lm.state_dict()
    for name, weight in twin.named_parameters():
        if weights[name].dtype == torch.int8:
            weight.data = weights[name] * weights[name.replace("weight", "SCB")][:, None] / 127
    assert_allclose(wrap(twin).fit(TEXTS, LABELS).predict_proba(QUERIES), alone, atol=1e-4)


@pytest.mark.usefixtures("cpu_with_bfloat16")
def test_an_lm_that_has_been_repacked_already(checkpoint):
    lm = quantised(checkpoint, "4", bnb_4bit_compute_dtype="bfloat16")
    state = lm.model.layers[0].mlp.up_proj.weight.quant_state
    with torch.no_grad(), torch.autocast("cpu"):
        lm(torch.tensor([[40, 41]]))
    assert state.packing_format_for_cpu
    model = wrap(lm).fit(*coded(6))
    model.calibrate(*coded(12, start=50), precision=0.5)
    assert model.route == "packed" and not state.packing_format_for_cpu
