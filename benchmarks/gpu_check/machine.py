"""A script that names the device and the packages' versions, and fails if any package is missing."""

import platform
import re
import sys
import tomllib
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

TRAINING_PACKAGES = ["lightning", "jsonargparse", "matplotlib"]
TEST_PACKAGES = ["hypothesis", "pytest"]


def needed_packages() -> list[str]:
    """Return the names of the library's dependencies, and of those for training and for the tests."""
    pyproject = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))
    names = [re.split(r"[^\w-]", requirement)[0] for requirement in pyproject["project"]["dependencies"]]
    return names + TRAINING_PACKAGES + TEST_PACKAGES


def main(device_name: str) -> bool:
    """Print the versions and the device, and say whether any package is missing."""
    print(f"Python {platform.python_version()}")
    missing = []
    for name in needed_packages():
        try:
            print(name, version(name))
        except PackageNotFoundError:
            missing.append(name)
    if missing:
        print("Missing:", *missing)

    device = torch.zeros(1, device=device_name).device
    if device.type == "cuda":
        print("Device:", torch.cuda.get_device_name(device))
    else:
        print(f"Device: {device}, {platform.machine()}")
    return bool(missing)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
