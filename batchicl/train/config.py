"""The arguments of `batchicl train`, and the module, the data module and the trainer that they name."""

import json
import os
import re
from argparse import ArgumentError
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from batchicl.task.inputs import WrongTypeError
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
# In a dict of settings, each of these may hold a dict of its own.
_SECTIONS = ("model", "data", "trainer")
_AGGREGATOR_FLAGS = ("--model.aggregator", "--model.init_args.aggregator")


class TrainingCLI(LightningCLI):
    """The parsed arguments of a run, with the `model`, `datamodule` and `trainer` that are built from them."""

    def __init__(self, arguments: Sequence[str]) -> None:
        description = f"Train an aggregator. Stock configs: {_stock_names()}."
        try:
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
                parser_kwargs={"prog": "batchicl train", "description": description, "exit_on_error": False},
            )
        except ArgumentError as error:
            raise ValueError(_explain(error)) from None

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


def _explain(error: ArgumentError) -> str:
    """Return the parser's complaint in one line, with what the user can do about it."""
    text = " ".join(str(error).split()).removesuffix(".")
    if unknown := re.search(r"Option '([^']+)' is not accepted", text):
        return f"This config has no setting {unknown[1]!r}. batchicl train --help says how to list its settings."
    if text.startswith('Parser key "config"'):
        return f"{text}. The stock configs are {', '.join(_stock_names())}."
    keys = re.findall(r'Parser key "([^"]+)"', text)
    expected = re.search(r"Expected a <class '(?!NoneType)(\w+)'>", text)
    if keys and expected:
        return f"The setting {'.'.join(keys)} takes a value of the type {expected[1]}."
    return text


def as_flags(arguments: Sequence[str] | Mapping[str, Any]) -> list[str]:
    """Return the arguments of `train` as a command line. A dict's config comes first, so that the rest overrides it."""
    if isinstance(arguments, str) or not isinstance(arguments, Sequence | Mapping):
        raise WrongTypeError(
            "train takes a dict such as {'config': 'lora', 'data.file': 'labelled.csv'}, or a list of flags."
        )
    if isinstance(arguments, Sequence):
        return list(map(str, arguments))
    settings: dict[str, Any] = {}
    for key, value in arguments.items():
        name = str(key).removeprefix("--")
        if name in _SECTIONS and isinstance(value, Mapping) and "class_path" not in value:
            settings |= {f"{name}.{inner_name}": inner for inner_name, inner in value.items()}
        else:
            settings[name] = value
    # The flag of a text setting would take None for the text "null".
    unset_texts = [f"data.{name}" for name in _TEXT_SETTINGS if settings.get(f"data.{name}") is None]
    settings = {name: value for name, value in settings.items() if name not in unset_texts}
    names = sorted(settings, key=lambda name: name != "config")
    return [f"--{name}={_as_text(name, settings[name])}" for name in names]


def _as_text(name: str, value: Any) -> str:
    """Return a setting's value as a flag has it."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    try:
        return json.dumps(value, default=os.fspath, ensure_ascii=False)
    except TypeError:
        raise WrongTypeError(
            f"{name} is a {type(value).__name__}, and train takes only what a config file can hold. To train with "
            "objects, give LMModule and TextEpisodes to a lightning.Trainer."
        ) from None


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
            yield f"--config={_config_path(value, _named_aggregator(arguments))}"
        elif setting == "label_column" and value.startswith("["):  # This is a list of columns.
            yield f"{flag}={value}"
        else:
            yield "--data=" + json.dumps({"init_args": {setting: value}}, ensure_ascii=False)


def _named_aggregator(arguments: Sequence[str]) -> str | None:
    """Return the aggregator that the last such flag names, if there is one."""
    named = None
    for argument, following in zip(arguments, [*arguments[1:], None], strict=False):
        flag, equals, value = argument.partition("=")
        if flag in _AGGREGATOR_FLAGS:
            named = value if equals else following
    return named


def _config_path(given: str, aggregator: str | None) -> str:
    """Return the path of a config. A stock config is found in the package, so it works outside a clone too."""
    name = given.removeprefix("configs/").removesuffix(".yaml")
    if name not in _stock_names() or Path(given).is_file():
        return given
    if name == "finetune" and aggregator not in (None, "reader"):  # Only the reader can train on cached latents.
        name = "finetune_through_lm"
    return f"{files('batchicl.configs') / name}.yaml"


def _stock_names() -> list[str]:
    names = [file.name for file in files("batchicl.configs").iterdir()]
    return sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))
