"""A training run, from a config to a folder of weights."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from lightning.pytorch.cli import LightningCLI

from batchicl.train.data import EpisodeData
from batchicl.train.module import ReaderModule


def train(arguments: Sequence[str]) -> Path:
    """Train as `batchicl train` does, and return the folder that `ReaderAggregator.from_pretrained` loads."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "LightningCLI's args parameter")  # the command line holds our subcommand too
        warnings.filterwarnings("ignore", ".*does not have many workers")  # episodes are in memory
        warnings.filterwarnings("ignore", ".*treespec")  # a deprecation inside Lightning
        warnings.filterwarnings("ignore", ".*tensorboardX")  # without it, Lightning logs to CSV
        cli = LightningCLI(
            ReaderModule,
            EpisodeData,
            args=list(arguments),
            run=False,
            seed_everything_default=0,
            trainer_defaults={"default_root_dir": "runs/reader", "max_epochs": 4, "devices": 1},
            parser_kwargs={"prog": "batchicl train", "description": "Train the reader."},
        )
        folder = Path(cli.trainer.default_root_dir)
        folder.mkdir(parents=True, exist_ok=True)
        cli.trainer.fit(cli.model, cli.datamodule)
    if cli.trainer.is_global_zero:
        cli.model.reader.save_pretrained(folder)
        for name, value in cli.trainer.callback_metrics.items():
            print(f"{name}: {value:.4f}")
        print(f"Load the result with ReaderAggregator.from_pretrained({str(folder)!r}).")
    return folder
