"""The processes that share a job: one, or those that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class ProcessGroup:
    device: Any
    rank: int = 0
    size: int = 1

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, by rank. They need no shared disk."""
        values = [value] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(values, value)
        return values


@contextmanager
def joined(device: str | None) -> Iterator[ProcessGroup]:
    if not torch.distributed.is_available() or not torch.distributed.is_torchelastic_launched():
        yield ProcessGroup(device)
        return
    if device not in (None, "cpu", "cuda"):
        raise ValueError("Under torchrun each process takes a device of its own: pass --device cpu or cuda, or none.")
    from lightning.fabric import Fabric

    local, world = (int(os.environ[name]) for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE"))
    accelerator = device or ("cuda" if torch.cuda.is_available() else "cpu")
    fabric = Fabric(accelerator=accelerator, strategy="ddp", devices=local, num_nodes=world // local)
    fabric.launch()
    yield ProcessGroup(fabric.device, fabric.global_rank, fabric.world_size)
