"""Run the GPU tests, each stock training config and the checks of memory and speed, offline, and write one report."""

import argparse
import os
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# The report shows this many of a log's last lines. It is a rough choice, not tuned.
REPORTED_LINES = 150
# On the CPU, which may be slow and busy with other tests, each step gets this many times as long.
CPU_PATIENCE = 4


class Step(NamedTuple):
    """A step is one run of Python, with a time limit."""

    name: str
    limit: int
    """The step fails after this many seconds."""
    arguments: list[str]
    """Python is started with these arguments."""


def steps(device: str) -> list[Step]:
    """Return the steps of the check. On the CPU, the last two are small versions."""
    if device == "cpu":
        # In bfloat16, rounding decides a random model's next token.
        size = "tiny --queries 5 --repeats 1 --dtype float32 --only sst2 prompting mean generate training"
    else:
        size = "1b --queries 256"
    patience = CPU_PATIENCE if device == "cpu" else 1
    tests = ["-m", "pytest", "-q", "--tb=short", "--show-capture=no", "--disable-warnings", "tests/test_gpu.py"]
    return [
        Step("machine", 30 * patience, [str(HERE / "machine.py"), device]),
        Step("tests", 120 * patience, tests),
        Step("training", 110 * patience, [str(HERE / "training.py"), device]),
        Step("memory", 120 * patience, [str(HERE / "peak_memory.py"), device]),
        Step("speed", 190 * patience, ["benchmarks/speed", "--device", device, "--synthetic", *size.split()]),
    ]


def check(steps: list[Step], device: str, folder: Path) -> int:
    """Run the steps, and return the exit code. The report is written after each, in case the run is cut short."""
    folder.mkdir(parents=True, exist_ok=True)
    table = [f"# GPU check on {device}\n", "| step | result | seconds | limit |", "|---|---|---|---|"]
    sections = []
    results = []
    with TemporaryDirectory() as scratch:
        environment = _environment(device, site=_install(Path(scratch)))
        for step in steps:
            print(f"Running {step.name}, for at most {step.limit} s.", flush=True)
            log = folder / f"{step.name}.log"
            start = time.monotonic()
            results.append(_run(step, environment, log))
            table.append(f"| {step.name} | {results[-1]} | {time.monotonic() - start:.0f} | {step.limit} |")
            sections += [f"\n## {step.name}\n", "```", *_last_lines(log), "```"]
            report = "\n".join(table + sections) + "\n"
            (folder / "report.md").write_text(report, encoding="utf-8")
    print(f"\n{report}\nThis report is {folder / 'report.md'}.")
    return 0 if set(results) == {"passed"} else 1


def _environment(device: str, site: str) -> dict[str, str]:
    """Return the steps' environment, which is offline and imports the library from `site`."""
    paths = [site]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    return os.environ | {
        "BATCHICL_DEVICE": device,
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join(paths),
    }


def _last_lines(log: Path) -> list[str]:
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    if len(lines) <= REPORTED_LINES:
        return lines
    return [f"(the start is in {log.name})", *lines[-REPORTED_LINES:]]


def _install(site: Path) -> str:
    """Lay this checkout out as pip would, with its configs and its version, so that it need not be installed."""
    shutil.copytree(ROOT / "batchicl", site / "batchicl")
    shutil.copytree(ROOT / "configs", site / "batchicl/configs")
    version = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["version"]
    metadata = site / f"batchicl-{version}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: batchicl\nVersion: {version}\n")
    return str(site)


def _run(step: Step, environment: dict[str, str], log: Path) -> str:
    """Run a step with its output in `log`, and return its result in words."""
    # -P keeps the working directory off the path, where the checkout would hide its installed copy.
    command = [sys.executable, "-P", *step.arguments]
    with log.open("wb") as output:
        try:
            done = subprocess.run(command, cwd=ROOT, env=environment, stdout=output, stderr=output, timeout=step.limit)
        except subprocess.TimeoutExpired:
            return "FAILED: out of time"
    return f"FAILED: exit code {done.returncode}" if done.returncode else "passed"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "mps", "cpu"], default="cuda", help="cpu runs a small version")
    parser.add_argument("--folder", type=Path, default=Path("runs/gpu-check"), help="for the report and the logs")
    flags = parser.parse_args()
    sys.exit(check(steps(flags.device), flags.device, flags.folder))
