"""Twins of an LM, which share the memory of its weights and nothing else."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from batchicl.wrappers.model import bnb


def twin_of(lm: nn.Module, copied: Iterable[Tensor] = ()) -> Any:
    """Return a frozen LM in eval mode, with modules of its own around the same values.

    Moving the twin, converting it or adding an adapter to it leaves `lm` as it is. A change of a weight in place would
    reach both, so the weights in `copied` get memory of their own.
    """
    memo: dict[int, Any] = {id(buffer): buffer.detach() for buffer in lm.buffers()}
    quantised = []
    for weight in lm.parameters():
        weight_class = type(weight)
        if weight_class is not nn.Parameter and issubclass(weight_class, nn.Parameter):
            # The constructors of bitsandbytes' classes take their values to be unquantised.
            memo[id(weight)] = Tensor._make_subclass(weight_class, weight.data, False)
            quantised.append(weight)
        else:
            memo[id(weight)] = nn.Parameter(weight.detach(), requires_grad=False)
    for changing in copied:
        memo[id(changing)] = nn.Parameter(changing.detach().clone(), requires_grad=False)

    # In 8 bits, a weight and its layer's state both refer to the integers again, through other tensors.
    for holder in [*quantised, *(layer.state for layer in bnb.find_layers(lm, "Linear8bitLt"))]:
        for value in vars(holder).values():
            if type(value) is Tensor:
                memo.setdefault(id(value), value.detach())

    twin = copy.deepcopy(lm, memo)
    for weight in quantised:  # Their scales are attributes, which a move changes in place.
        vars(memo[id(weight)]).update(copy.deepcopy(vars(weight), memo))
    return twin.eval()
