"""Each quick way equals the obvious one, whichever CPU the tests run on."""

import pytest
import torch
from numpy.testing import assert_allclose
from tiny import QUERIES, coded, wrap
from torch.nn.functional import scaled_dot_product_attention

from batchicl.aggregators.probes import fit_dual, fit_primal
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
