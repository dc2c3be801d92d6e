"""An override of a model's calls of `linear` and `scaled_dot_product_attention`, for one packed batch row."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from batchicl.wrappers.routes import kernels


class AttentionOverride(TorchFunctionMode):
    """This torch function mode stands in for a `PackedBatch` and its `Past`, on the thread that enters it.

    The model gets a placeholder mask and no past. Its cache hands each layer's new keys and values to `before`, and its
    call of attention then goes to `attend`, which applies the real mask and past.
    """

    length = 0  # the model itself sees no past

    def __init__(self, input_ids: Tensor, positions: Tensor, ends: list[int], dtype: torch.dtype) -> None:
        super().__init__()
        self.input_ids = input_ids
        self.positions = positions
        self.ends = ends
        self._unread_mask = torch.zeros((), dtype=dtype).expand(1, 1, input_ids.numel(), input_ids.numel())
        self._waiting: list[tuple[int, Tensor]] = []  # the running layer's keys, then its values

    @abstractmethod
    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
        """Map [1, heads, tokens, head width] inputs to [1, tokens, heads, head width]. Grouped heads share keys."""

    @property
    def past(self) -> "AttentionOverride":
        return self

    def attention_mask(self) -> Tensor:
        """Return a placeholder mask, which takes no memory and which attention never reads."""
        return self._unread_mask

    def before(self, layer: int, part: int, states: Tensor) -> Tensor:
        """Remember a layer's new keys or values until the model attends, and return them unchanged."""
        if len(self._waiting) != part:
            raise RuntimeError("The model does not attend through scaled_dot_product_attention.")
        self._waiting.append((layer, states))
        return states

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            func = self._attend
        elif func is linear:
            func = kernels.linear
        return func(*args, **(kwargs or {}))

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor, *, scale: float | None = None, **_: Any
    ) -> Tensor:
        (layer, keys), (_layer, values) = self._waiting
        self._waiting = []
        unchanged = attn_mask.data_ptr() == self._unread_mask.data_ptr()
        if not (unchanged and _repeats(key, keys) and _repeats(value, values)):
            raise RuntimeError("The model changes its mask, keys or values between the cache and attention.")
        return self.attend(layer, query, keys, values, scale).transpose(1, 2)  # laid out as the model will want it next


def _repeats(given: Tensor, cached: Tensor) -> bool:
    """Return whether the last token's heads equal the cached heads, which grouped-query attention repeats."""
    repeated = cached[0, :, -1].repeat_interleave(given.shape[1] // cached.shape[1], 0)
    return torch.equal(given[0, :, -1], repeated) or bool(repeated.isnan().any())
