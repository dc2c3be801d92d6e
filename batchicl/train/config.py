"""The arguments of `batchicl train`, and the module, the data module and the trainer that they name."""

import json
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from batchicl.train.base_module import AggregatorModule

# A config may give a class by its bare name only once the class is imported. These files import all the stock ones.
from batchicl.train.on_latents import fine_tuning, tagger  # noqa: F401
from batchicl.train.task_module import TaskModule
from batchicl.train.through_lm import adapter  # noqa: F401

_TRAINER_DEFAULTS = {
    "default_root_dir": "runs/train",
    "max_epochs": 4,
    "devices": 1,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}
# These settings of the data are free text. As a flag's value, "Text: {text}" would be read as YAML.
_TEXT_SETTINGS = ("instruction", "template", "label_column", "label_separator")


class TrainingCLI(LightningCLI):
    """The parsed arguments of a run, with the `model`, `datamodule` and `trainer` that are built from them."""

    def __init__(self, arguments: Sequence[str]) -> None:
        description = f"Train an aggregator. Stock configs: {_stock_names()}."
        super().__init__(
            AggregatorModule,
            TaskModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            args=list(_for_lightning(arguments)),
            run=False,
            seed_everything_default=0,
            save_config_kwargs={"overwrite": True},
            trainer_defaults=dict(_TRAINER_DEFAULTS),
            parser_kwargs={"prog": "batchicl train", "description": description},
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        choices: Any = Literal["last", "best"]
        parser.add_argument(
            "--keep",
            type=choices,
            default="best",
            help="The best of the start and all epochs on held-out data, or the last epoch's weights come what may.",
        )

    def instantiate_classes(self) -> None:
        """Build the classes that the config names. The data come first, so a bad file shows before an LM loads."""
        if self.config.data is None:
            raise ValueError("The config has no data section. Start from a stock one, such as --config finetune.")
        without_model = self.config.clone()
        model = without_model.pop("model")
        try:
            self.config_init = self.parser.instantiate(without_model)
        except ValueError as error:
            # The parser buries a fault of the user's file in a list of the types that it tried.
            raise error.__cause__ or error from None
        self.datamodule = self.config_init["data"]

        module_class = resolve_name(model.class_path)
        try:
            self.model = module_class(**dict(model.init_args))
        except TypeError as error:
            # `options` and `lora` are dicts, whose entries the parser cannot check.
            raise ValueError(f"A setting of the model is wrong: {error}") from error
        self._add_configure_optimizers_method_to_model(None)
        self.trainer = self.instantiate_trainer()


def _for_lightning(arguments: Sequence[str]) -> Iterator[str]:
    """Yield the arguments, with stock configs' names turned into paths, and free text shielded from YAML."""
    remaining = iter(arguments)
    for argument in remaining:
        flag, equals, value = argument.partition("=")
        setting = flag.removeprefix("--data.").removeprefix("init_args.")
        is_config = flag in ("--config", "-c")
        is_text = flag.startswith("--data.") and setting in _TEXT_SETTINGS
        if not is_config and not is_text:
            yield argument
            continue

        if not equals:
            value = next(remaining, "")
        if is_config:
            yield f"--config={_config_path(value)}"
        elif setting == "label_column" and value.startswith("["):  # This is a list of columns.
            yield f"{flag}={value}"
        else:
            yield "--data=" + json.dumps({"init_args": {setting: value}}, ensure_ascii=False)


def _config_path(given: str) -> str:
    """Return the path of a config. A stock config is found in the package, so it works outside a clone too."""
    name = given.removeprefix("configs/").removesuffix(".yaml")
    if name in _stock_names() and not Path(given).is_file():
        return f"{files('batchicl.configs') / name}.yaml"
    return given


def _stock_names() -> list[str]:
    names = [file.name for file in files("batchicl.configs").iterdir()]
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))
