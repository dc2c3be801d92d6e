"""The processes that share a job under torchrun. A job without torchrun is a group of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ProcessGroup:
    """This process's device and rank, among the `size` processes that share a job."""

    device: Any
    rank: int = 0
    size: int = 1

    def gather(self, value: Any) -> list[Any]:
        """Return every process's value, by rank. The processes need no shared disk for this."""
        values = [value] * self.size
        if self.size > 1:
            from torch.distributed import all_gather_object

            all_gather_object(values, value)
        return values


@contextmanager
def join_processes(device: str | None) -> Iterator[ProcessGroup]:
    """Join the processes that torchrun has started, if any, and give this one a device of its own."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield ProcessGroup(device)
        return
    if device not in (None, "cpu", "cuda"):
        raise ValueError("Under torchrun each process takes a device of its own: pass --device cpu or cuda, or none.")
    import torch

    on_gpu = device == "cuda" or (device is None and torch.cuda.is_available())
    if on_gpu:
        wanted = int(os.environ["LOCAL_WORLD_SIZE"])
        gpus = torch.cuda.device_count()
        if wanted > gpus:
            raise ValueError(f"torchrun started {wanted} processes on this machine, which has {gpus} GPUs.")
    torch.distributed.init_process_group("gloo")  # only answers are exchanged, and those are on the CPU
    try:
        device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu"
        yield ProcessGroup(device, torch.distributed.get_rank(), torch.distributed.get_world_size())
    finally:
        torch.distributed.destroy_process_group()
