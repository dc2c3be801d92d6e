"""Which of an LM's layers run in int8, and how their int8 forms stand in for them or replace them."""

import statistics
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from batchicl.wrappers.model.int8 import Int8Linear, SharedCoder

# A layer's inputs count as huge if they are this many times as long as those of the same layer in the median block.
# In SmolLM2, three or four layers are at 25 to 400, and the others under 15.
HUGE_INPUTS = 20
# This many of each weight's first values are watched, to notice training or a merged adapter. It is a rough choice.
WATCHED_VALUES = 8


class Int8Layers:
    """The int8 forms of the plain linear layers in some blocks. They are made when they are first needed.

    Two sorts of layer get precise weights, since they would cause much of the error. One has huge inputs, with which
    it writes the first token's state. The other projects the values: most attention rests on that token, whose value
    is near zero only because its terms cancel.

    The methods take `probe`, which runs the exact model on a few tokens. Their caller must hold the model's lock.
    """

    def __init__(self, blocks: list[nn.Module]) -> None:
        self._blocks = blocks
        self._forms: dict[nn.Linear, Int8Linear] = {}
        self._made_from: list[float] = []

    def __reduce__(self) -> tuple[type, tuple[list[nn.Module]]]:
        return type(self), (self._blocks,)  # a copy makes its forms again, from its own weights

    @property
    def weights(self) -> int:
        """The layers that can run in int8 have this many weights."""
        return sum(layer.weight.numel() for _, _, layer in self._find())

    @property
    def are_most_weights(self) -> bool:
        """This is true if those layers hold most of the blocks' weights."""
        return self.weights >= sum(weight.numel() for block in self._blocks for weight in block.parameters()) / 2

    @contextmanager
    def standing_in(self, probe: Callable[[], object]) -> Iterator[None]:
        """Open a context in which the layers compute in int8, on this thread. They keep their exact weights."""
        self._make(probe)
        thread = threading.get_ident()

        def forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
            is_ours = threading.get_ident() == thread
            return self._forms[layer].forward(inputs) if is_ours else nn.Linear.forward(layer, inputs)

        try:
            for layer in self._forms:
                vars(layer)["forward"] = partial(forward, layer)
            yield
        finally:
            for layer in self._forms:
                vars(layer).pop("forward", None)

    def replace(self, probe: Callable[[], object]) -> None:
        """Put the int8 forms in the layers' places for good, which frees the exact weights."""
        self._make(probe)
        for block, name, layer in list(self._find()):
            block.set_submodule(name, self._forms[layer])
        self.forget()

    def forget(self) -> None:
        """Free the int8 forms."""
        self._forms = {}

    def _find(self) -> Iterator[tuple[nn.Module, str, nn.Linear]]:
        """Yield each layer that can run in int8, after its block and its name in that block."""
        for block in self._blocks:
            for name, module in block.named_modules():
                is_plain = type(module) is nn.Linear and "forward" not in vars(module)  # accelerate wraps that method
                if is_plain and not _must_stay_float(block, name):
                    assert isinstance(module, nn.Linear)
                    yield block, name, module

    def _make(self, probe: Callable[[], object]) -> None:
        """Make the int8 forms, unless those of the present weights are there."""
        if self._forms and self._watched_values() == self._made_from:
            return
        self.forget()
        names = {layer: name for _, name, layer in self._find()}
        with_huge_inputs = _find_huge_inputs(names, probe)
        coder = SharedCoder()
        self._forms = {
            layer: Int8Linear(layer, coder, precise=layer in with_huge_inputs or "v_proj" in name)
            for layer, name in names.items()
        }
        self._made_from = self._watched_values()

    def _watched_values(self) -> list[float]:
        return [value for layer in self._forms for value in layer.weight[0, :WATCHED_VALUES].tolist()]


def _must_stay_float(block: nn.Module, name: str) -> bool:
    """Return whether the named layer is LoRA's, is a router, or has an owner that reads its weight directly."""
    owner = type(block.get_submodule(name.rpartition(".")[0])).__name__
    owner_reads_weight = "Mamba" in owner or "Rwkv" in owner
    return owner_reads_weight or "lora_" in name or name.endswith((".gate", "router"))


def _find_huge_inputs(names: dict[nn.Linear, str], probe: Callable[[], object]) -> set[nn.Module]:
    """Return the layers whose longest input in the probe's pass is far longer than in the layers of the same name."""
    longest: dict[str, dict[nn.Module, float]] = defaultdict(dict)
    thread = threading.get_ident()

    def record(name: str, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread and args and args[0].numel():
            longest[name][layer] = float(args[0].float().norm(dim=-1).max())

    with ExitStack() as hooks:
        for layer, name in names.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        probe()
    found = set()
    for lengths in longest.values():
        limit = HUGE_INPUTS * statistics.median(lengths.values())
        found |= {layer for layer, length in lengths.items() if length > limit}
    return found
