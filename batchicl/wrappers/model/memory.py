"""A device's free memory, and retrying work in smaller batches when memory runs out."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
# By default, torch lets MPS allocate this many times the memory that macOS recommends, which can exceed the RAM.
MPS_DEFAULT_RATIO = 1.7
# With this environment variable, the user chooses that ratio.
MPS_RATIO_VARIABLE = "PYTORCH_MPS_HIGH_WATERMARK_RATIO"
# With less than this share of the recommended memory free, no batch may fit in it, and swapping is better than failing.
# It is a rough choice, not tuned.
MPS_MIN_FREE_SHARE = 0.1

Result = TypeVar("Result")


def free_bytes(device: torch.device) -> int | None:
    """Return how many more bytes of tensors a GPU can hold without swapping, or None for another kind of device."""
    if device.type == "cuda":
        unclaimed, _ = torch.cuda.mem_get_info(device)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return unclaimed + cached
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return None


@contextmanager
def without_swapping(device: torch.device) -> Iterator[None]:
    """Make MPS run out of memory at the recommended amount within this context, so that a retry precedes swapping."""
    is_ours_to_limit = device.type == "mps" and MPS_RATIO_VARIABLE not in os.environ
    if not is_ours_to_limit or (free_bytes(device) or 0) < MPS_MIN_FREE_SHARE * torch.mps.recommended_max_memory():
        yield
        return
    torch.mps.set_per_process_memory_fraction(1.0)
    try:
        yield
    finally:
        torch.mps.set_per_process_memory_fraction(MPS_DEFAULT_RATIO)  # torch cannot tell what the ratio was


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
    with without_swapping(backbone.device):
        while (result := attempt(work)) is None:
            if backbone.batch_tokens <= MIN_BATCH_TOKENS:
                backbone.token_ceiling = before
                break
            backbone.token_ceiling = backbone.batch_tokens // 2
    return result
