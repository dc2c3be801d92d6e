"""Running the layers of bitsandbytes so that a text's result depends on no other text, and no pass changes a weight."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn


def find_layers(model: nn.Module, class_name: str) -> list[Any]:
    """Return the model's layers of a class of bitsandbytes, without importing that optional package."""
    layer_class = getattr(sys.modules.get("bitsandbytes.nn"), class_name, None)
    if layer_class is None:
        return []
    return [module for module in model.modules() if isinstance(module, layer_class)]


def stop_repacking(layers: Sequence[Any]) -> None:
    """Keep 4-bit layers in the layout that they were loaded in, from now on.

    On a CPU with bfloat16, a pass would repack their weights and round their scales. A fit would then belong to weights
    that have gone, and no gradient could pass through the layers.
    """
    for layer in layers:
        layer.support_avx512bf16_for_cpu = False
        if getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False):
            layer.state_dict()  # this undoes the repacking of an earlier pass


@contextmanager
def unrounded_inputs(layers: Sequence[Any]) -> Iterator[None]:
    """Make 8-bit layers expand their weights for each product on this thread, rather than round their inputs.

    They would choose which input columns to round by the largest values in the whole batch.
    """
    with ExitStack() as undo:
        for layer in layers:
            # accelerate's hooks fetch the weights, and then call the layer's method under another name.
            name = "_old_forward" if hasattr(layer, "_hf_hook") else "forward"
            if name in vars(layer):
                undo.callback(setattr, layer, name, getattr(layer, name))
            else:
                undo.callback(delattr, layer, name)
            setattr(layer, name, partial(_multiply, layer, getattr(layer, name), threading.get_ident()))
        yield


def _multiply(layer: Any, usual: Callable[[Tensor], Tensor], thread: int, inputs: Tensor) -> Tensor:
    from bitsandbytes.autograd._functions import MatMul8bitFp

    if threading.get_ident() != thread:
        return usual(inputs)
    if layer.weight.CB is not None:
        layer.init_8bit_state()
    bias = None if layer.bias is None else layer.bias.to(inputs.dtype)
    return MatMul8bitFp.apply(inputs, layer.weight, None, bias, layer.state)
