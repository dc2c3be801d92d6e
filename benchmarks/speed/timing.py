"""Interleaved timings, peak memory and the machine's rate of matrix products."""

import ctypes
import statistics
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from batchicl import AutoBatchICL
from batchicl.data.tasks import TaskData


@dataclass
class Bench:
    model: AutoBatchICL
    task: Callable[[str], TaskData]
    queries: int
    repeats: int
    cappr_python: str | None
    encoder: Any = None

    def seconds(self, work: Callable[[], Any]) -> tuple[float, Any]:
        self._wait()
        start = time.perf_counter()
        result = work()
        self._wait()
        return time.perf_counter() - start, result

    def once(self, name: str, work: Callable[[], Any]) -> tuple[float, Any]:
        """For a fit, which is too long to repeat."""
        peak, (seconds, result) = self._peak(lambda: self.seconds(work))
        print(f"  {name}: {seconds:.2f} s, peak +{peak:.0f} MB", flush=True)
        return seconds, result

    def race(self, methods: dict[str, tuple[Callable[[list], Any], list]]) -> tuple[dict[str, float], dict[str, Any]]:
        """Each method's median seconds a query, and its results. A method is a function with its queries."""
        times: dict[str, list[float]] = {name: [] for name in methods}
        peaks, results = {}, {}
        for repeat in range(self.repeats):
            for name, (method, queries) in methods.items():

                def timed(method=method, queries=queries):
                    return self.seconds(lambda: method(queries))

                if repeat == 0:
                    peaks[name], (seconds, results[name]) = self._peak(timed)
                else:
                    seconds, _ = timed()
                times[name].append(seconds / len(queries))
        medians = {name: statistics.median(values) for name, values in times.items()}
        for name, values in times.items():
            print(
                f"  {name}: {1000 * medians[name]:.1f} ms a query ({1000 * min(values):.1f} to "
                f"{1000 * max(values):.1f}; {len(methods[name][1])} queries), peak +{peaks[name]:.0f} MB",
                flush=True,
            )
        return medians, results

    def product_rate(self) -> float:
        """Operations a second in large matrix products, at best."""
        size = 2048 if self.model.lm.device.type == "cpu" else 8192
        matrix = torch.randn(size, size, device=self.model.lm.device, dtype=self.model.lm.dtype)
        return 2 * size**3 / min(self.seconds(lambda: matrix @ matrix)[0] for _ in range(8))

    def _wait(self) -> None:
        if self.model.lm.device.type != "cpu":
            torch.accelerator.synchronize()

    def _peak(self, work: Callable[[], Any]) -> tuple[float, Any]:
        """Megabytes above those in use at the start: of a GPU's tensors, or else of this process."""
        if self.model.lm.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before, result = torch.cuda.memory_allocated(), work()
            return (torch.cuda.max_memory_allocated() - before) / 2**20, result
        if sys.platform == "linux":
            ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier work freed would hide this work's
        process, done = psutil.Process(), threading.Event()
        samples = [process.memory_info().rss]

        def sample() -> None:
            while not done.wait(0.05):
                samples.append(process.memory_info().rss)

        threading.Thread(target=sample, daemon=True).start()
        try:
            result = work()
        finally:
            done.set()
        return (max(samples) - samples[0]) / 2**20, result
