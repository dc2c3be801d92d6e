"""The activations that a pass saves for its backward pass: counting them, and how many bytes they may take."""

import math
from itertools import chain

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef

from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.model.memory import free_bytes

# A pass may save this many bytes, which keeps the training of the default LM under 8 GB on a device of any size.
USUAL_LIMIT = 4e9
# On an accelerator, a large LM may save this many times the bytes of its weights, since the usual limit would leave it
# too few tokens to keep the device busy. It is a rough choice, not tuned.
LIMIT_PER_WEIGHT_BYTE = 2
# Saved activations may take this share of the free memory. The rest is for short-lived tensors and for the allocator's
# gaps. It is a rough choice, not tuned.
FREE_SHARE = 0.6


def activation_limit(backbone: Backbone) -> float:
    """Return how many bytes of activations one pass may save, given the memory that is free now."""
    free = free_bytes(backbone.device)
    if free is None:
        return USUAL_LIMIT
    weight_bytes = sum(weight.nbytes for weight in backbone.model.parameters())
    return min(FREE_SHARE * free, max(USUAL_LIMIT, LIMIT_PER_WEIGHT_BYTE * weight_bytes))


class ActivationCount(saved_tensors_hooks):
    """A context that counts the bytes that autograd saves, and raises MemoryError once they exceed `limit`.

    The model's weights do not count, and tensors that share their memory count once.
    """

    def __init__(self, model: nn.Module, limit: float = math.inf) -> None:
        super().__init__(self._count, lambda tensor: tensor)
        self.bytes = 0
        self._limit = limit
        weights = chain(model.parameters(), model.buffers())
        self._seen = {StorageWeakRef(weight.untyped_storage()) for weight in weights}

    def _count(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        reference = StorageWeakRef(storage)
        if reference not in self._seen:
            self._seen.add(reference)
            self.bytes += storage.nbytes()
        if self.bytes > self._limit:
            raise MemoryError(f"The pass saves more than {self._limit:,.0f} bytes of activations.")
        return tensor.detach()  # The tensor itself would form a cycle with the graph that holds it.
