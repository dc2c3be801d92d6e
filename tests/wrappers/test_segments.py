"""Attention in segments equals attention under one dense mask, and is used only where it does."""

import pytest
import torch
from numpy.testing import assert_allclose
from tiny import LABELS, QUERIES, TEXTS, tiny_model, wrap

from batchicl.wrappers.routes import segments
from batchicl.wrappers.routes.route import batches_in_order


@pytest.mark.parametrize("aggregator", ["reader", "mean"])
@pytest.mark.parametrize(("length", "folded"), [(1, 512), (40, 8), (10_000, 512)])
def test_segments_of_any_length_equal_the_dense_mask(monkeypatch, aggregator, length, folded):
    monkeypatch.setattr(segments, "SEGMENT_TOKENS", length)
    monkeypatch.setattr(segments, "MAX_FOLDED_TOKENS", folded)
    fast, dense = wrap(aggregator=aggregator), wrap(aggregator=aggregator)
    dense.engine.segmented = False
    assert fast.engine.segmented
    assert_allclose(*(model.fit(TEXTS, LABELS).predict_proba(QUERIES) for model in (fast, dense)), atol=1e-4)


def test_queries_of_unequal_length_are_run_without_padding(lm, inputs_of):
    model = wrap(lm, "reader").fit(TEXTS, LABELS)
    with inputs_of(lm) as together:
        model.predict(QUERIES)
    with inputs_of(lm) as apart:
        for query in QUERIES:
            model.predict([query])
    assert len({ids.numel() for ids in apart}) > 1
    assert sum(ids.numel() for ids in together) == sum(ids.numel() for ids in apart)


@pytest.mark.parametrize("fault", ["eager", "keys", "mask"])
def test_a_model_that_attends_in_its_own_way_keeps_the_dense_mask(monkeypatch, fault):
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
    from transformers.models.llama.modeling_llama import eager_attention_forward

    def attend(module, query, key, value, mask, **options):
        if fault == "eager" and mask is not None and mask.dtype != torch.bool:
            return eager_attention_forward(module, query, key, value, mask, **options)
        key = key * 1.00001 if fault == "keys" else key  # far too little for the trial to notice
        mask = mask.clone() if fault == "mask" and mask is not None else mask
        return sdpa_attention_forward(module, query, key, value, mask, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attend)
    model = wrap(tiny_model())
    assert (model.route, model.engine.segmented) == ("packed", False)


def test_batches_are_in_order_within_budget_and_about_equal():
    assert list(batches_in_order(range(11), lambda _: 10, 100)) == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10]]
    assert list(batches_in_order([0, 1, 2], [5, 500, 5].__getitem__, 100)) == [[0], [1], [2]]
