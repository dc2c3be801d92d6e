"""What depends on the kind of device: its free memory, the limit on activations, and the budget for reading.

The GPUs' figures are made up, so these tests show the arithmetic and nothing of a real device.
"""

from types import SimpleNamespace

import pytest
import torch

from batchicl.task.unlabelled import READING_SPEED, to_read
from batchicl.wrappers.model import memory
from batchicl.wrappers.model.activations import ActivationCount, activation_limit

GB = 10**9


def backbone_on(device, weight_bytes=GB):
    model = torch.nn.Linear(weight_bytes // 4, 1, bias=False, device="meta")
    return SimpleNamespace(device=torch.device(device), model=model, token_ceiling=None, batch_tokens=8192)


@pytest.fixture
def mac(monkeypatch):
    """This is a Mac for which 10 GB are recommended. It records each limit that is set."""
    mac = SimpleNamespace(allocated=5 * GB, ratios=[])
    monkeypatch.delenv(memory.MPS_RATIO_VARIABLE, raising=False)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10 * GB)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: mac.allocated)
    monkeypatch.setattr(torch.mps, "set_per_process_memory_fraction", mac.ratios.append)
    return mac


@pytest.mark.parametrize(("unclaimed", "weights", "limit"), [(2, 1, 3), (70, 1, 4), (70, 16, 32), (17, 16, 12)])
def test_on_cuda_the_limit_follows_the_free_and_the_cached_memory(monkeypatch, unclaimed, weights, limit):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (unclaimed * GB, 80 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: (weights + 3) * GB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: weights * GB)
    assert activation_limit(backbone_on("cuda", weights * GB)) == pytest.approx(limit * GB)


def test_a_mac_is_limited_by_its_recommended_memory_and_a_cpu_by_a_fixed_amount(mac):
    assert activation_limit(backbone_on("mps")) == pytest.approx(3 * GB)
    assert activation_limit(backbone_on("cpu", 16 * GB)) == 4 * GB


def test_inference_on_a_mac_runs_out_at_the_recommended_memory(mac, monkeypatch):
    def ratios_during_work(device):
        mac.ratios.clear()
        return memory.in_smaller_batches(backbone_on(device), mac.ratios.copy)

    assert ratios_during_work("mps") == [1.0] and mac.ratios == [1.0, 1.7]
    assert ratios_during_work("cpu") == []
    mac.allocated = 11 * GB  # A model that runs only by swapping must still run.
    assert ratios_during_work("mps") == []
    mac.allocated = GB
    monkeypatch.setenv(memory.MPS_RATIO_VARIABLE, "0.0")
    assert ratios_during_work("mps") == []


def test_the_count_has_each_activation_once_and_no_weight():
    layer = torch.nn.Linear(100, 50)
    inputs = torch.ones(7, 100, requires_grad=True)
    count = ActivationCount(layer)
    with count:
        hidden = layer(inputs)
        _ = hidden * hidden.view(7, 50)
    assert count.bytes == 4 * 7 * (100 + 50)
    with pytest.raises(MemoryError), ActivationCount(layer, count.bytes - 1):
        layer(inputs).square()


def test_a_gpu_reads_more_of_the_same_sample():
    texts = [(f"{n:070}",) for n in range(2000)]
    read = {kind: to_read(texts, [], 150, int(READING_SPEED / 100), kind) for kind in ("cpu", "mps", "cuda", "other")}
    assert read == {"cpu": texts[:150], "mps": texts[:450], "cuda": texts[:1500], "other": texts[:150]}
    assert len(to_read(texts, [], 0, 1, "cuda")) == 128
