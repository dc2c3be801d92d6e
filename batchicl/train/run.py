"""A training run, from a config to a folder that `AutoBatchICL.from_pretrained` loads."""

import json
import warnings
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal
from zipfile import BadZipFile, ZipFile

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from batchicl.files import writing
from batchicl.fingerprint import digest_of
from batchicl.train.base_module import AggregatorModule
from batchicl.train.on_latents.data import LatentEpisodes
from batchicl.train.on_latents.module import ReaderModule
from batchicl.train.task_module import TaskModule
from batchicl.train.through_lm.data import TextEpisodes
from batchicl.train.through_lm.module import LMModule

LOSS = "validation/log_loss"
_EPISODES_OF = {ReaderModule: LatentEpisodes, LMModule: TextEpisodes}
_START_WON = {
    "best": "the start won, and its weights are what was saved.",
    "last": "the start is the better choice, which --keep best would save.",
}
_TEXT_SETTINGS = ("instruction", "template", "label_column")
_HARMLESS_WARNINGS = (
    "You have overridden `transfer_batch_to_device`",
    "LightningCLI's args parameter",  # the command line holds our subcommand too
    ".*does not have many workers",  # episodes are cheap to draw
    ".*treespec",  # a deprecation inside Lightning
    ".*tensorboardX",  # without it, Lightning logs to CSV
    ".*in eval mode at the start",  # the LM always runs without dropout
    ".*exists and is not empty",  # as it is when a run resumes
    ".*number of training batches",  # measures are logged by epoch
    ".*it is recommended to use `Trainer.devices=1",  # validating on several ranks
    "This .* is untrained",
)


class _CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        keep: Any = Literal["last", "best"]
        parser.add_argument(
            "--keep",
            type=keep,
            default="last",
            help="The last epoch's weights, or the best of all epochs and the start.",
        )

    def before_instantiate_classes(self) -> None:
        if self.config.data is None:
            raise ValueError("The config has no data section. Start from a stock one, such as --config finetune.")


def train(arguments: Sequence[str]) -> Path:
    """Train as `batchicl train` does with these arguments, and return the folder with the result."""
    with warnings.catch_warnings():
        for message in _HARMLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        cli = _CLI(
            AggregatorModule,
            TaskModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            args=list(_for_lightning(arguments)),
            run=False,
            seed_everything_default=0,
            save_config_kwargs={"overwrite": True},
            trainer_defaults={
                "default_root_dir": "runs/train",
                "max_epochs": 4,
                "devices": 1,
                "num_sanity_val_steps": 0,
            },
            parser_kwargs={"prog": "batchicl train", "description": f"Train an aggregator. Stock configs: {_stock()}."},
        )
        with writing(Path(cli.trainer.default_root_dir)):
            return _run(cli)


def _run(cli: LightningCLI) -> Path:
    trainer: Any = cli.trainer
    module, data = cli.model, cli.datamodule
    for module_class, data_class in _EPISODES_OF.items():
        if isinstance(module, module_class) and not isinstance(data, data_class):
            raise ValueError(f"{module_class.__name__} trains on {data_class.__name__}, not {type(data).__name__}.")
    root = Path(trainer.default_root_dir)
    root.mkdir(parents=True, exist_ok=True)
    (before,) = trainer.validate(module, data, verbose=False)
    start = module.trained_state()
    # Other settings, weights or data get other checkpoints, so a run resumes only itself.
    key = digest_of(cli.parser.dump(cli.config), module.fingerprint(), data.fingerprint())
    best = _fit(cli, root / "checkpoints" / key[:12])
    if cli.config.keep == "best" and best:
        module.load_state_dict(torch.load(best, "cpu", weights_only=True)["state_dict"], strict=False)
    (after,) = trainer.validate(module, data, verbose=False)
    improved = after[LOSS] < before[LOSS]
    if cli.config.keep == "best" and not improved:
        module.load_state_dict(start, strict=False)
    if trainer.is_global_zero:
        module.snapshot(_only_task(data)).save(root / "model")
        for name in after:
            print(f"{name}: {before[name]:.4f} before, {after[name]:.4f} after")
        if not improved:
            print("Training did not lower the validation loss:", _START_WON[cli.config.keep])
        print(f"Load the result with AutoBatchICL.from_pretrained({str(root / 'model')!r}).")
    return root / "model"


def _fit(cli: LightningCLI, checkpoints: Path) -> str:
    """Trains, from where any earlier run ended. Returns the best epoch's checkpoint, if there is one."""
    trainer: Any = cli.trainer
    common: dict[str, Any] = {"enable_version_counter": False, "save_on_train_epoch_end": True}
    best, last = ModelCheckpoint(checkpoints, "best", LOSS, **common), ModelCheckpoint(checkpoints, "last", **common)
    if trainer.checkpoint_callback:
        own = [callback for callback in trainer.callbacks if type(callback) is not ModelCheckpoint or callback.dirpath]
        trainer.callbacks = [*own, best, last]
    for path in checkpoints.glob("*.ckpt"):
        if not _is_whole(path):
            raise ValueError(f"The checkpoint {path} is truncated or damaged. Delete its folder to train afresh.")
    resume = checkpoints / "last.ckpt"
    trainer.fit(cli.model, cli.datamodule, ckpt_path=resume if resume.exists() else None, weights_only=True)
    return best.best_model_path


def _is_whole(checkpoint: Path) -> bool:
    try:
        with ZipFile(checkpoint) as archive:
            return archive.testzip() is None
    except BadZipFile:
        return False


def _only_task(data: TaskModule) -> dict[str, Any] | None:
    """Weights trained on a single task come with its wording."""
    if len(data.train_tasks) != 1:
        return None
    (task,) = data.train_tasks
    return task.task(task.train).record()


def _stock() -> list[str]:
    return sorted(Path(file.name).stem for file in files("batchicl.configs").iterdir() if file.name.endswith(".yaml"))


def _for_lightning(arguments: Sequence[str]) -> Iterator[str]:
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        key = flag.removeprefix("--data.").removeprefix("init_args.")
        if flag not in ("--config", "-c") and not (flag.startswith("--data.") and key in _TEXT_SETTINGS):
            yield argument
            continue
        value = value if equals else next(remaining, "")
        name = value.removeprefix("configs/").removesuffix(".yaml")
        if key in _TEXT_SETTINGS:  # as a flag's value, "Text: {text}" would be read as YAML
            yield "--data=" + json.dumps({"init_args": {key: value}}, ensure_ascii=False)
        elif name in _stock() and not Path(value).is_file():  # so that stock configs work outside a clone too
            yield f"--config={files('batchicl.configs') / name}.yaml"
        else:
            yield f"--config={value}"
