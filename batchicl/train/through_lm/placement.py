"""The device and the dtype in which an LM is loaded for training, before a trainer has said where it will run."""

import torch

from batchicl.utils.location import LM_CONFIG, Location
from batchicl.utils.records import read_json
from batchicl.wrappers.model import loading


def loading_device() -> torch.device:
    """Return the device that a trainer takes by default. With several GPUs it is the CPU, as each rank has its own."""
    if torch.cuda.device_count() > 1:
        return torch.device("cpu")
    return loading.best_device()


def training_dtype(device: torch.device, base: Location) -> torch.dtype:
    """Return the dtype of the frozen weights on a device. It is never float16, in which gradients would underflow."""
    if loading.best_dtype(device) != torch.bfloat16 or _is_stored_in_float16(base):
        return torch.float32
    return torch.bfloat16


def _is_stored_in_float16(base: Location) -> bool:
    """Tell whether the LM's checkpoint is in float16, of which bfloat16 would lose three bits."""
    path = base.resolve().file(LM_CONFIG)
    config = read_json(path) if path else None
    return isinstance(config, dict) and "float16" in (config.get("dtype"), config.get("torch_dtype"))
