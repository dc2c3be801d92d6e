"""What goes wrong on other hardware, shown without any."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from tiny import LABELS, QUERIES, TEXTS, tiny_model, wrap
from torch.utils import backend_registration

from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes.packed import PackedRoute
from batchicl.wrappers.routes.packing import PackedBatch, PackedSequence
from batchicl.wrappers.text.labels import LabelTrie

BACKBONE = Backbone(tiny_model())
tokens = st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple)


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch has no way to register a device from Python",
)
@pytest.mark.slow
def test_everything_runs_on_a_strict_stand_in_device():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).parent.with_name("on_stand_in.py")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]


@settings(max_examples=50)
@given(st.lists(tokens, min_size=1, max_size=3), st.lists(tokens, min_size=1, max_size=5, unique=True), st.booleans())
def test_a_token_sees_just_the_text_that_leads_up_to_it(texts, labels, together):
    nodes = sorted({label[:length] for label in labels for length in range(1, len(label))})
    # A token's path is its piece's number, followed by all the text up to the token.
    paths = [
        [(number, *text[: end + 1]) for end in range(len(text))] + [(number, *text, *node) for node in nodes]
        for number, text in enumerate(texts)
    ]
    batch_rows = [[path for piece in paths for path in piece]] if together else paths
    width = max(map(len, batch_rows))
    batch_rows = [
        batch_row + [("padding", place) for place in range(len(batch_row), width)] for batch_row in batch_rows
    ]
    expected = [
        [[row[: len(column)] == column for column in batch_row] for row in batch_row] for batch_row in batch_rows
    ]
    pieces = [PackedSequence([], text, 0) for text in texts]
    assert PackedBatch(BACKBONE, pieces, LabelTrie(labels), together).sees().tolist() == expected


@pytest.mark.parametrize("segmented", [False, True])
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes."),
        RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_a_lack_of_memory_in_a_trial_does_not_demote_the_route(monkeypatch, error, segmented):
    errors, run = [error], PackedRoute.run

    def failing_once(route, rows, plan):
        if errors and route.segmented == segmented:
            raise errors.pop()
        return run(route, rows, plan)

    monkeypatch.setattr(PackedRoute, "run", failing_once)
    model = wrap(tiny_model()).fit(TEXTS[:2], LABELS[:2])
    assert (errors, model.route, model.engine.segmented) == ([], "packed", True)


@pytest.mark.parametrize("route", ["packed", "cached", "plain"])
def test_a_change_of_dtype_asks_for_a_new_fit(lm, route):
    model = wrap(lm, "reader", route=route).fit(TEXTS[:4], LABELS[:4])
    lm.bfloat16()
    with pytest.raises(ValueError, match=r"fitted on cpu in float32, but .* now on cpu in bfloat16\. Call fit again"):
        model.predict(QUERIES)
    expected = wrap(lm, "reader", route=route).fit(TEXTS[:6], LABELS[:6]).predict_proba(QUERIES)
    assert_array_equal(model.fit(TEXTS[:6], LABELS[:6]).predict_proba(QUERIES), expected)


def test_examples_added_after_a_change_of_dtype_are_all_encoded_again(lm):
    model = wrap(lm, "reader").fit(TEXTS[:5], LABELS[:5])
    expected = wrap(lm.bfloat16(), "reader").fit(TEXTS[:6], LABELS[:6]).predict_proba(QUERIES)
    assert_array_equal(model.add_examples(TEXTS[5:6], LABELS[5:6]).predict_proba(QUERIES), expected)
