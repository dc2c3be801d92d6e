"""Helpers that run `batchicl train` with some settings overridden."""

import json
from pathlib import Path

from batchicl.app.cli.main import main

CONFIGS = Path(__file__).parents[1] / "configs"


def arguments(config, output, **overrides):
    """Return the command's arguments for one quiet epoch on the CPU, which writes to the folder `output`."""
    defaults = {"trainer.default_root_dir": str(output), "trainer.accelerator": "cpu", "trainer.max_epochs": 1}
    settings = defaults | {"trainer.enable_progress_bar": False} | overrides
    flags = [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in settings.items()]
    return ["train", "--config", config, *flags]


def train(config, output, **overrides):
    """Run the command in this process, and return its exit status."""
    return main(arguments(config, output, **overrides))
