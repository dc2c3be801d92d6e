"""A training run, from a config to a folder that `AutoBatchICL.from_pretrained` loads."""

import json
import logging
import math
import shlex
import signal
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from importlib.resources import files
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal
from zipfile import BadZipFile, ZipFile

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor

from batchicl.pretrained.save import write_trained_rows
from batchicl.saved.card import training_table
from batchicl.saved.folder import EXAMPLES, SavedFolder
from batchicl.saved.schema import TrainingRecord
from batchicl.saved.writing import save
from batchicl.task.spec import TaskSpec
from batchicl.train import one_task
from batchicl.train.base_module import LOSS, AggregatorModule, Measures, find_start
from batchicl.train.on_latents.data import LatentEpisodes
from batchicl.train.on_latents.module import ReaderModule
from batchicl.train.on_latents.tagger import SpanEpisodes, TaggerModule
from batchicl.train.outcome import Curves, compare, has_improved
from batchicl.train.task_module import TaskModule
from batchicl.train.through_lm.adapter import AdapterModule
from batchicl.train.through_lm.data import TextEpisodes
from batchicl.train.through_lm.module import LMModule
from batchicl.utils import drawing
from batchicl.utils.files import write_whole, writing
from batchicl.utils.hashing import digest_of, row_digest
from batchicl.utils.location import Location
from batchicl.utils.tensors import fingerprint

_EPISODES_OF = {ReaderModule: LatentEpisodes, LMModule: TextEpisodes, TaggerModule: SpanEpisodes}
_START_WON = {
    "best": "the start won, and its weights are what was saved.",
    "last": "the start is the better choice, which leaving out --keep last would save.",
}
_TEXT_SETTINGS = ("instruction", "template", "label_column", "label_separator")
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
)


class _CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        keep: Any = Literal["last", "best"]
        parser.add_argument(
            "--keep",
            type=keep,
            default="best",
            help="The best of the start and all epochs on held-out data, or the last epoch's weights come what may.",
        )

    def instantiate_classes(self) -> None:
        """The data come first, since they decide which module trains on them."""
        if self.config.data is None:
            raise ValueError("The config has no data section. Start from a stock one, such as --config finetune.")
        others = self.config.clone()
        model = others.pop("model")
        try:
            self.config_init = self.parser.instantiate(others)
        except ValueError as error:  # the parser buries a fault of the user's file in a list of the types that it tried
            raise error.__cause__ or error from None
        self.datamodule = self.config_init["data"]
        try:
            self.model = _build_module(resolve_name(model.class_path), dict(model.init_args), self.datamodule)
        except TypeError as error:  # `options` and `lora` are dicts, whose entries the parser cannot check
            raise ValueError(f"A setting of the model is wrong: {error}") from error
        self._add_configure_optimizers_method_to_model(None)
        self.trainer = self.instantiate_trainer()


def train(arguments: Sequence[str]) -> Path:
    """Run `batchicl train` from Python.

    Args:
        arguments: Those of the command.

    Returns:
        The folder of the trained model, for `AutoBatchICL.from_pretrained`.

    Example:
        >>> folder = train(["--config", "lora", "--data.file", "labelled.csv"])  # doctest: +SKIP
    """
    with _quietly():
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
                "enable_model_summary": False,
            },
            parser_kwargs={"prog": "batchicl train", "description": f"Train an aggregator. Stock configs: {_stock()}."},
        )
        with writing(Path(cli.trainer.default_root_dir)), _passing_on_signals():
            return _run(cli)


@contextmanager
def _passing_on_signals() -> Iterator[None]:
    """Lightning ends with status 0 on SIGTERM. It turns Ctrl-C into status 1, and from then on ignores it."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, on_interrupt)
        raise stop.__context__ from None


@contextmanager
def _quietly() -> Iterator[None]:
    """Without Lightning's tips and its list of hardware."""
    levels = {log: log.level for log in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric"))}
    with warnings.catch_warnings():
        for message in _HARMLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        try:
            for log in levels:
                log.setLevel(logging.WARNING)
            yield
        finally:
            for log, level in levels.items():
                log.setLevel(level)


def _build_module(cls: type[AggregatorModule], settings: dict[str, Any], data: Any) -> AggregatorModule:
    """A lone task is learned from all of its rows where the config allows it, and anything else from episodes."""
    for module_class, data_class in _EPISODES_OF.items():
        if issubclass(cls, module_class) and not isinstance(data, data_class):
            raise ValueError(f"{module_class.__name__} trains on {data_class.__name__}, not {type(data).__name__}.")
    start = find_start(settings["start_from"])
    if start and data.has_one_task:
        data.train_tasks = [data.train_tasks[0].for_saved(start.config.task)]
    adapts = cls is LMModule and _adapts_reader(settings)
    if adapts and all(task.kind.has_spans for task in data.train_tasks):
        module = LMModule(**settings)
        module.aggregator = module.aggregator_for(data.train_tasks[0].kind).train()
        return module
    if not (data.by_rows and (adapts or (issubclass(cls, ReaderModule) and settings["start_from"]))):
        return cls(**settings)
    (task,) = data.train_tasks
    hold_out = partial(one_task.with_held_out, task, data.rows_of(task), start.trained_rows if start else ())
    lone = AdapterModule(hold_out(), **settings) if adapts else cls(**settings)
    lone.lone_task = data.lone_task = lone.task if isinstance(lone, AdapterModule) else hold_out()
    return lone


def _adapts_reader(settings: dict[str, Any]) -> bool:
    """Whether the reader may be left as it is, on the prompts that an adapter for one task is trained on."""
    is_ready = settings["start_from"] and (settings["options"] or {}).get("context", "zero_shot") == "zero_shot"
    return bool(is_ready) and settings["lora"] is not None and settings["aggregator"] == "reader"


def _run(cli: Any) -> Path:
    trainer, module, data = cli.trainer, cli.model, cli.datamodule
    began = time.monotonic()
    root = Path(trainer.default_root_dir)
    run = [digest_of(cli.parser.dump(cli.config), digest_of(*map(asdict, data.train_tasks + data.validation_tasks)))]
    _check_free(root / "model", run)
    root.mkdir(parents=True, exist_ok=True)
    trainer.callbacks.append(curves := Curves())

    trainer.validate(module, data, verbose=False)
    before = module.measure(trained=False)
    start = module.trained_state()
    # Other settings, weights or data get other checkpoints, so a run resumes only itself.
    run.append(fingerprint(module, run, data.lm_identities, repr(module.aggregator.config)))
    _check_free(root / "model", run)

    best = _fit(trainer, module, data, root / "checkpoints" / run[-1][:12])
    after, kept = _keep_if_better(cli, best, before, start)
    is_usable = kept or module.start_from is not None

    if trainer.is_global_zero:
        measured_on = f"{len(data.lone_task.test):,} held-out rows" if data.lone_task else "validation episodes"
        minutes = round((time.monotonic() - began) / 60, 1)
        figures = TrainingRecord(
            measured_on=measured_on, measures=compare(before, after), minutes=minutes, kept=kept, run=run
        )
        _check_free(root / "model", run)
        if is_usable:
            _save(module, data, figures, root / "model")
        drawing.draw(root / "curves.png", curves.paint)
        print("", training_table(figures), sep="\n")
        if not is_usable:
            raise ValueError(
                f"Training did not improve on the initial weights, so no model is saved. See {root / 'curves.png'}, "
                "and try more episodes or another learning rate. --keep last saves the weights come what may."
            )
        if not has_improved(before, after):
            print("Training did not help on the held-out data:", _START_WON["last" if kept else "best"])
        print(f"The curves are in {root / 'curves.png'}.", _next_step(module, data, root), sep="\n")
    return root / "model"


def _keep_if_better(cli: Any, best: str, before: Measures, start: dict[str, Tensor]) -> tuple[Measures, bool]:
    """The trained model's measures, and whether the module still has its weights."""
    module = cli.model
    if cli.config.keep == "best" and best and module.keeps_best_epoch:
        module.load_state_dict(torch.load(best, "cpu", weights_only=True)["state_dict"], strict=False)
    if diverged := not math.isfinite(cli.trainer.validate(module, cli.datamodule, verbose=False)[0][LOSS]):
        warnings.warn("Training diverged, so its weights are of no use. Lower the learning rate.", stacklevel=2)
    after = before if diverged else module.measure(trained=True)
    kept = has_improved(before, after) or (cli.config.keep == "last" and not diverged)
    if not kept:
        module.restore(start)
    return after, kept


def _save(module: AggregatorModule, data: TaskModule, figures: TrainingRecord, target: Path) -> None:
    rows = set(start.trained_rows if (start := module.saved_start()) else ())
    for task in data.train_tasks if figures.kept else ():
        # A lone task's held-out rows have settled the last weights, so they count too.
        rows.update(row_digest(text.values()) for text in (data.rows_of(task) if data.lone_task else task.train).texts)

    def write(folder: Path) -> dict[str, Any]:
        write_trained_rows(folder, rows)
        return module.write(folder) | {"task": _only_task(data), "training": figures}

    save(target, write)


def _check_free(folder: Path, run: list[str]) -> None:
    """A run may replace only its own earlier result. `run` has as many of its digests as are known so far."""
    if not (folder.is_dir() and (saved := SavedFolder.find(Location(str(folder))))):
        return
    if saved.has(EXAMPLES) or (saved.config.training.run if saved.config.training else [])[: len(run)] != run:
        held = "a fitted model" if saved.has(EXAMPLES) else "the model of another run"
        raise FileExistsError(
            f"{folder} holds {held}, which this run would replace. Move it, or train into another folder with "
            "--trainer.default_root_dir."
        )


def _next_step(module: AggregatorModule, data: TaskModule, root: Path) -> str:
    """A lone task's rows are written beside the model, and not into it, in a form that needs no flags."""
    examples = "YOUR_EXAMPLES"
    command = data.train_tasks[0].kind.method if data.train_tasks else "predict"
    if len(data.train_tasks) == 1:
        (task,) = data.train_tasks
        rows = one_task.as_examples(task, data.rows_of(task))
        lines = [text | {"label": label} for text, label in zip(rows.texts, rows.labels, strict=True)]
        examples = str(root / "model_examples.jsonl")
        if not (data.file and Path(data.file).resolve() == Path(examples).resolve()):
            content = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            write_whole(Path(examples), content.encode(errors="replace"))
    flags = ["--model", str(root / "model"), "--examples", examples, "--input", "YOUR_FILE", "--output", "answers.csv"]
    if not (cls := type(module.aggregator)).__module__.startswith("batchicl."):
        flags += ["--aggregator", f"{cls.__module__.replace('__main__', 'YOUR_MODULE')}:{cls.__name__}"]
    return f"Next: batchicl {command} {shlex.join(flags)}"


def _fit(trainer: Any, module: AggregatorModule, data: Any, checkpoints: Path) -> str:
    """Trains, from where any earlier run ended. Returns the best epoch's checkpoint, if there is one."""
    common: dict[str, Any] = {"enable_version_counter": False, "save_on_train_epoch_end": True}
    best = ModelCheckpoint(checkpoints, "best", LOSS, **common)
    last = ModelCheckpoint(checkpoints, "last", **common)
    if trainer.checkpoint_callback:
        others = [
            callback for callback in trainer.callbacks if type(callback) is not ModelCheckpoint or callback.dirpath
        ]
        trainer.callbacks = [*others, best, last]
    for path in checkpoints.glob("*.ckpt"):
        if not _is_whole(path):
            raise ValueError(f"The checkpoint {path} is truncated or damaged. Delete its folder to train afresh.")
    resume = checkpoints / "last.ckpt"
    trainer.fit(module, data, ckpt_path=resume if resume.exists() else None, weights_only=True)
    return best.best_model_path


def _is_whole(checkpoint: Path) -> bool:
    try:
        with ZipFile(checkpoint) as archive:
            return archive.testzip() is None
    except BadZipFile:
        return False


def _only_task(data: TaskModule) -> TaskSpec | None:
    """Weights trained on a single task come with its wording."""
    if len(data.train_tasks) != 1:
        return None
    (task,) = data.train_tasks
    return task.task(task.train).saved_spec()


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
        if key == "label_column" and value.startswith("["):  # several columns
            yield f"{flag}={value}"
        elif key in _TEXT_SETTINGS:  # as a flag's value, "Text: {text}" would be read as YAML
            yield "--data=" + json.dumps({"init_args": {key: value}}, ensure_ascii=False)
        elif name in _stock() and not Path(value).is_file():  # so that stock configs work outside a clone too
            yield f"--config={files('batchicl.configs') / name}.yaml"
        else:
            yield f"--config={value}"
