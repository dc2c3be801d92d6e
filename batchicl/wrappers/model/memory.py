"""Retrying work in smaller batches when memory runs out."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from batchicl.wrappers.model.backbone import Backbone

# Halving stops at this budget, since by then a batch is a single prompt. It is a rough choice, not tuned.
MIN_BATCH_TOKENS = 16
# Only CUDA's allocator has an exception class for a lack of memory. The CPU, MPS and cuBLAS raise plain errors.
_WORDINGS = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "ALLOC_FAILED",
    "Invalid buffer size",
)

Result = TypeVar("Result")


def ran_out(error: Exception) -> bool:
    """Return whether an error means that memory ran out, on any kind of device."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _WORDINGS)


def attempt(work: Callable[[], Result]) -> Result | None:
    """Return the result of `work`, or None if memory ran out."""
    try:
        return work()
    except Exception as error:
        if not ran_out(error):
            raise
    gc.collect()  # only outside the handler does the traceback no longer hold the tensors
    return None


def in_smaller_batches(backbone: Backbone, work: Callable[[], Result]) -> Result | None:
    """Halve the token budget until `work` fits in memory, and keep that budget. Return None if it never fits."""
    before = backbone.token_ceiling
    while (result := attempt(work)) is None:
        if backbone.batch_tokens <= MIN_BATCH_TOKENS:
            backbone.token_ceiling = before
            break
        backbone.token_ceiling = backbone.batch_tokens // 2
    return result
