"""The speed benchmark runs with nothing downloaded, and its baselines compute what the library does."""

import os
import subprocess
import sys
from pathlib import Path

BENCHMARK = Path(__file__).parents[1] / "benchmarks/speed"


def test_the_synthetic_benchmark_runs_offline():
    flags = [
        "--synthetic",
        "tiny",
        "--queries",
        "5",
        "--repeats",
        "1",
        "--dtype",
        "float32",  # in bfloat16, rounding decides a random model's next token
        "--only",
        "sst2",
        "mean",
        "generate",
        "training",
    ]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, BENCHMARK, *flags], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "=> training step / fit and predict" in result.stdout
    assert "equal answers: 1 of 1" in result.stdout
    assert float(result.stdout.partition("largest difference in a probability:")[2].split()[0]) < 0.02
