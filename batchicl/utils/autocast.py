"""Confines a caller's `torch.autocast` to the LM. The sums and regressions around it need float32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")
# The caller's dtype for each type of device. Like autocast itself, it belongs to one thread.
_ASKED: ContextVar[dict[str, torch.dtype] | None] = ContextVar("autocast", default=None)


@contextmanager
def suspend(for_lm_too: bool = False) -> Iterator[None]:
    """Switches autocast off, and remembers it for `resume`. It also serves as a decorator."""
    active = {kind: torch.get_autocast_dtype(kind) for kind in _DEVICE_TYPES if torch.is_autocast_enabled(kind)}
    with ExitStack() as undo:
        undo.callback(_ASKED.reset, _ASKED.set(None if for_lm_too else (_ASKED.get() or {}) | active))
        for kind in active:
            undo.enter_context(torch.autocast(kind, enabled=False))
        yield


def asked_dtype(device: torch.device) -> torch.dtype | None:
    """That of the autocast which is suspended on this device, if one is."""
    return (_ASKED.get() or {}).get(device.type)


def resume(device: torch.device, weights: torch.dtype) -> AbstractContextManager[Any]:
    """Not for weights in the other half precision: the two would meet in the residual stream, and fail."""
    dtype = asked_dtype(device)
    return torch.autocast(device.type, dtype) if dtype and weights in (dtype, torch.float32) else nullcontext()
