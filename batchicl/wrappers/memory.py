"""Trying again with less, when memory runs out."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from batchicl.wrappers.backbone import Backbone

MIN_BATCH_TOKENS = 16

Result = TypeVar("Result")


def attempt(work: Callable[[], Result]) -> Result | None:
    """None if memory ran out. Only CUDA has an exception class for that; the CPU and MPS raise plain errors."""
    try:
        return work()
    except (MemoryError, RuntimeError) as error:
        known = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not known and not any(words in str(error) for words in ("can't allocate memory", "out of memory")):
            raise
    gc.collect()  # out here, where the traceback no longer holds the tensors
    return None


def in_smaller_batches(backbone: Backbone, work: Callable[[], Result]) -> Result | None:
    """Tries `work` with ever fewer tokens in a batch. The budget that served is kept; None if none did."""
    before = backbone.token_ceiling
    while (result := attempt(work)) is None:
        if backbone.batch_tokens <= MIN_BATCH_TOKENS:
            backbone.token_ceiling = before
            break
        backbone.token_ceiling = backbone.batch_tokens // 2
    return result
