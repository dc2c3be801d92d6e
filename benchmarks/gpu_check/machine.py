"""Names the device and the packages, and fails if any is missing."""

import platform
import re
import sys
import tomllib
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
names = [re.split(r"[^\w-]", requirement)[0] for requirement in project["dependencies"]]
names += ["lightning", "jsonargparse", "matplotlib"]  # for training
found, missing = [f"Python {platform.python_version()}"], []
for name in [*names, "hypothesis", "pytest"]:
    try:
        found.append(f"{name} {version(name)}")
    except PackageNotFoundError:
        missing.append(name)
print(*found, sep="\n")
if missing:
    print("Missing:", *missing)
device = torch.zeros(1, device=sys.argv[1]).device
print("Device:", torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device}, {platform.machine()}")
sys.exit(bool(missing))
