"""Each quick way equals the obvious one, whichever CPU the tests run on."""

import os
import subprocess
import sys

import pytest
import torch
from numpy.testing import assert_allclose
from tiny import LABELS, QUERIES, TEXTS, coded, tiny_model, with_lora, wrap
from torch.nn.functional import linear, scaled_dot_product_attention

from batchicl import AutoBatchICL
from batchicl.aggregators.probes import fit_dual, fit_primal
from batchicl.wrappers.model.int8 import Int8Linear
from batchicl.wrappers.routes import kernels

x86 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs an x86 CPU with AVX2")
pytestmark = pytest.mark.filterwarnings("ignore:This CPU has bfloat16")


@x86
@torch.no_grad()
def test_the_kernels_equal_torchs_own(monkeypatch):
    monkeypatch.setattr(kernels, "mkl_is_slow", lambda: True)
    monkeypatch.setattr(kernels, "has_bfloat16", lambda: True)
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(24, 40), torch.randn(1, 24, 33).mT
    torch.testing.assert_close(kernels.linear(inputs, layer.weight, layer.bias), layer(inputs))
    parts = [torch.randn(2, count, 8).bfloat16() for count in (6, 40, 40)]
    mask = torch.randn(6, 40).masked_fill(torch.rand(6, 40) < 0.3, -torch.inf).bfloat16()
    for scale in (None, 0.6):
        expected = scaled_dot_product_attention(*(part.float() for part in (*parts, mask)), scale=scale)
        torch.testing.assert_close(kernels.attention(*parts, mask, scale).float(), expected, atol=0.05, rtol=0)


def test_a_past_that_is_laid_out_once_serves_calls_of_any_size_and_mode():
    texts, labels = coded(15)
    with torch.inference_mode():
        fast = wrap(aggregator="reader").fit(texts, labels)
    plain = wrap(aggregator="reader", route="plain").fit(texts, labels)
    assert fast._predictor.lm.route._prefix_buffer is not None
    for queries in (QUERIES, QUERIES[:1], ["word " * 70]):
        assert_allclose(fast.predict_proba(queries), plain.predict_proba(queries), atol=1e-4)


def test_the_narrow_regression_equals_the_kernels():
    torch.manual_seed(0)
    points, targets, penalties = torch.randn(50, 6), torch.randn(50, 3), torch.rand(50) + 0.1
    coefficients, left_out = fit_dual(points.double() @ points.double().T, targets, penalties)
    expected = points.T @ coefficients, left_out
    torch.testing.assert_close(fit_primal(points, targets, penalties), expected, atol=1e-4, rtol=0)


@x86
@torch.no_grad()
def test_an_int8_layer_is_close_despite_outliers_and_scales_each_token_alone():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(192, 50), torch.randn(9, 192)
    inputs[:, 5] *= 100
    inputs[0] *= 1e4
    layer.weight[:, 5] /= 100
    own = Int8Linear(layer, 63)
    error = (own(inputs) - layer(inputs)).norm(dim=1) / linear(inputs, layer.weight).norm(dim=1)
    assert error.max() < 0.2
    torch.testing.assert_close(own(inputs[3:4]), own(inputs)[3:4], atol=1e-3, rtol=0)


@x86
@pytest.mark.slow
def test_without_vnni_the_sums_do_not_overflow():
    code = """
import torch
from batchicl.wrappers.model import int8
torch.cpu.get_capabilities = lambda: {}
block = torch.nn.Sequential(torch.nn.Linear(128, 64)).requires_grad_(False)
inputs = torch.randn(200, 128)
expected = block(inputs)
int8.quantise([block])
assert isinstance(block[0], int8.Int8Linear) and (block(inputs) - expected).norm() < 0.03 * expected.norm()
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)


@x86
def test_int8_predicts_generates_and_is_saved_with_an_adapter(model_folder, tmp_path):
    (texts, labels), queries = coded(12), coded(9, start=50)[0]
    adapted = wrap(with_lora(AutoBatchICL.from_pretrained(model_folder, dtype="float32").lm), "reader")
    adapted.save_pretrained(tmp_path / "adapted")
    model = AutoBatchICL.from_pretrained(tmp_path / "adapted", dtype="int8").fit(texts, labels)
    assert model.route == "packed" and any(isinstance(part, Int8Linear) for part in model.lm.modules())
    assert abs(model.predict_proba(queries) - adapted.fit(texts, labels).predict_proba(queries)).mean() < 0.05
    model.save_pretrained(tmp_path / "int8")
    assert_allclose(
        AutoBatchICL.from_pretrained(tmp_path / "int8").predict_proba(queries), model.predict_proba(queries)
    )
    assert len(model.with_aggregator("auto").fit(TEXTS, LABELS, kind="generation").generate(QUERIES, 3)) == 4


@x86
def test_int8_says_where_it_cannot_help(tmp_path, model_folder):
    tiny_model("gpt2").save_pretrained(tmp_path)
    wrap().tokenizer.save_pretrained(tmp_path)

    with pytest.warns(UserWarning, match="int8 cannot help"):
        AutoBatchICL.from_pretrained(tmp_path, dtype="int8")
    with pytest.raises(ValueError, match="needs an x86 CPU"):
        AutoBatchICL.from_pretrained(model_folder, dtype="int8", device="meta")
