"""Copies to a device that do not wait for it."""

import torch
from torch import Tensor


def placed(tensor: Tensor, device: torch.device) -> Tensor:
    """For a tensor on the host. A plain copy to CUDA would first wait for all queued work."""
    return tensor.to(device, non_blocking=device.type == "cuda")
