"""Interleaved timings, peak memory and the machine's rate of matrix products."""

import ctypes
import statistics
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import torch

from batchicl import AutoBatchICL
from batchicl.data.tasks import TaskData

# Products of square matrices of these sizes are large enough to reach a device's best rate. The best of a few is
# taken. All three numbers are rough choices.
CPU_MATRIX_SIZE = 2048
ACCELERATOR_MATRIX_SIZE = 8192
PRODUCT_REPEATS = 8
# A process's memory is sampled this often, which is rare enough not to slow the work. It is a rough choice.
SAMPLE_SECONDS = 0.05
MEGABYTE = 2**20


@dataclass
class Bench:
    """A bench holds the model and the settings that all scenarios share, and times work on the model's device."""

    model: AutoBatchICL
    task: Callable[[str], TaskData]
    queries: int
    repeats: int
    cappr_python: str | None
    encoder: Any = None

    def seconds(self, work: Callable[[], Any]) -> tuple[float, Any]:
        """Return the seconds that the work takes, with its result."""
        self._wait()
        start = time.perf_counter()
        result = work()
        self._wait()
        return time.perf_counter() - start, result

    def once(self, name: str, work: Callable[[], Any]) -> tuple[float, Any]:
        """Time work that is too long to repeat, such as a fit, and print its seconds and its peak memory."""
        peak, (seconds, result) = self._peak(lambda: self.seconds(work))
        print(f"  {name}: {seconds:.2f} s, peak +{peak:.0f} MB", flush=True)
        return seconds, result

    def race(self, methods: dict[str, tuple[Callable[[list], Any], list]]) -> tuple[dict[str, float], dict[str, Any]]:
        """Time the methods in turns, and return each one's median seconds a query, and its results.

        A method is a function with the queries to give it. Memory is measured in the first turn only.
        """
        times: dict[str, list[float]] = {name: [] for name in methods}
        peaks = {}
        results = {}
        for repeat in range(self.repeats):
            for name, (method, queries) in methods.items():
                timed = partial(self.seconds, partial(method, queries))
                if repeat == 0:
                    peaks[name], (seconds, results[name]) = self._peak(timed)
                else:
                    seconds, _ = timed()
                times[name].append(seconds / len(queries))

        medians = {name: statistics.median(values) for name, values in times.items()}
        for name, (_, queries) in methods.items():
            spread = f"{1000 * min(times[name]):.1f} to {1000 * max(times[name]):.1f}"
            print(
                f"  {name}: {1000 * medians[name]:.1f} ms a query ({spread}; {len(queries)} queries), "
                f"peak +{peaks[name]:.0f} MB",
                flush=True,
            )
        return medians, results

    def product_rate(self) -> float:
        """Return the device's best rate of operations a second in large matrix products."""
        lm = self.model.lm
        size = CPU_MATRIX_SIZE if lm.device.type == "cpu" else ACCELERATOR_MATRIX_SIZE
        matrix = torch.randn(size, size, device=lm.device, dtype=lm.dtype)
        quickest = min(self.seconds(lambda: matrix @ matrix)[0] for _ in range(PRODUCT_REPEATS))
        return 2 * size**3 / quickest

    def _wait(self) -> None:
        if self.model.lm.device.type != "cpu":
            torch.accelerator.synchronize()

    def _peak(self, work: Callable[[], Any]) -> tuple[float, Any]:
        """Return the peak megabytes that the work adds, to a GPU's tensors or else to this process, and its result."""
        if self.model.lm.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            result = work()
            return (torch.cuda.max_memory_allocated() - before) / MEGABYTE, result
        if sys.platform == "linux":
            ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier work freed would hide this work's
        process = psutil.Process()
        done = threading.Event()
        samples = [process.memory_info().rss]

        def sample() -> None:
            while not done.wait(SAMPLE_SECONDS):
                samples.append(process.memory_info().rss)

        threading.Thread(target=sample, daemon=True).start()
        try:
            result = work()
        finally:
            done.set()
        return (max(samples) - samples[0]) / MEGABYTE, result
