"""Torch's dynamically quantised linear layers, which scale their input by its range over the whole batch."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from batchicl.wrappers.model.backbone import Backbone


@contextmanager
def unrounded_inputs(backbone: Backbone) -> Iterator[None]:
    """On this thread, such layers multiply by their weights in float32, so no token's result depends on another's.

    Their rounding is as large as the faults that the probes look for, so no tolerance could tell the two apart.
    """
    thread = threading.get_ident()

    def exact(layer: Any, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if threading.get_ident() != thread:
            return output
        return nn.functional.linear(args[0], layer.weight().dequantize(), layer.bias())

    with backbone.lock, ExitStack() as hooks:
        for module in backbone.model.modules():
            # By name, because torch has deprecated the package.
            if f"{type(module).__module__}.{type(module).__name__}".endswith("quantized.dynamic.modules.linear.Linear"):
                hooks.enter_context(module.register_forward_hook(exact))
        yield
