"""`make gpu-check` and its speed benchmark run offline, and the baselines compute what the library does."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CHECK = runpy.run_path(str(ROOT / "benchmarks/gpu_check/__main__.py"))


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.slow
def test_the_gpu_check_passes_on_the_cpu(tmp_path):
    variables = ["DEVICE=cpu", f"REPORT_DIR={tmp_path}", f"PYTHON={sys.executable}", "INSTALLED=nowhere"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        ["make", "gpu-check", *variables], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    report = (tmp_path / "report.md").read_text()
    assert report in result.stdout
    assert " passed in " in report
    assert "skipped" not in report
    for config in ROOT.glob("configs/*.yaml"):
        assert f"{config.stem}: passed" in report
    assert "=> training step / fit and predict" in report
    assert "equal answers: 1 of 1" in report
    assert float(report.partition("largest difference in a probability:")[2].split()[0]) < 0.02


def test_a_step_that_fails_or_hangs_is_reported_and_stops_no_other(tmp_path):
    step = CHECK["Step"]
    steps = [
        step("hangs", 1, ["-c", "import threading; threading.Event().wait()"]),
        step("fails", 60, ["-c", "raise SystemExit('a reason')"]),
        step("works", 60, ["-c", "import batchicl.configs as c; print('found', c.__file__)"]),
    ]
    assert CHECK["check"](steps, "cpu", tmp_path) == 1
    report = (tmp_path / "report.md").read_text()
    for words in ("| hangs | FAILED: out of time", "| fails | FAILED: exit code 1", "a reason", "| works | passed"):
        assert words in report
    assert str(ROOT) not in report.partition("found")[2]  # a copy, which needs no installation
