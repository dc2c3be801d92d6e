"""Confinement of a caller's `torch.autocast` to the LM. The sums and regressions around the LM need float32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")
# This holds the caller's dtype for each type of device. Like autocast itself, it belongs to one thread.
_ASKED: ContextVar[dict[str, torch.dtype] | None] = ContextVar("autocast", default=None)


@contextmanager
def suspend(for_lm_too: bool = False) -> Iterator[None]:
    """Switch autocast off, and remember it for `resume` unless `for_lm_too`. This also serves as a decorator."""
    active = {kind: torch.get_autocast_dtype(kind) for kind in _DEVICE_TYPES if torch.is_autocast_enabled(kind)}
    already_suspended = _ASKED.get() or {}
    with ExitStack() as undo:
        token = _ASKED.set(None if for_lm_too else already_suspended | active)
        undo.callback(_ASKED.reset, token)
        for kind in active:
            undo.enter_context(torch.autocast(kind, enabled=False))
        yield


def asked_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype of the autocast that is suspended on this device, or None if there is none."""
    return (_ASKED.get() or {}).get(device.type)


def resume(device: torch.device, weights: torch.dtype) -> AbstractContextManager[Any]:
    """Return a context that switches the suspended autocast back on, for an LM whose weights have this dtype.

    Autocast stays off for weights in the other half precision: the two would meet in the residual stream, and fail.
    """
    dtype = asked_dtype(device)
    if dtype and weights in (dtype, torch.float32):
        return torch.autocast(device.type, dtype)
    return nullcontext()
