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
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal
from zipfile import BadZipFile, ZipFile

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import SIGTERMException

from batchicl.format.folder import EXAMPLES, SavedFolder
from batchicl.format.location import Location
from batchicl.format.schema import TaskRecord, TrainingRecord
from batchicl.options import takes_default_encoder
from batchicl.saved.training import Training, table, training_of
from batchicl.train import one_task
from batchicl.train.base_module import LOSS, AggregatorModule
from batchicl.train.on_latents.data import LatentEpisodes
from batchicl.train.on_latents.module import ReaderModule
from batchicl.train.on_latents.tagger import SpanEpisodes, TaggerModule
from batchicl.train.on_latents.task_scores import TaskScores
from batchicl.train.outcome import Curves, compared, improved
from batchicl.train.task_module import TaskModule
from batchicl.train.through_lm.adapter import AdapterModule
from batchicl.train.through_lm.data import TextEpisodes
from batchicl.train.through_lm.module import LMModule
from batchicl.train.through_lm.rows import RowBatches
from batchicl.utils import drawing
from batchicl.utils.files import write_whole, writing
from batchicl.utils.hashing import digest_of, row_digest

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

    def before_instantiate_classes(self) -> None:
        if self.config.data is None:
            raise ValueError("The config has no data section. Start from a stock one, such as --config finetune.")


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


def _run(cli: LightningCLI) -> Path:
    trainer: Any = cli.trainer
    began, root, curves, source = time.monotonic(), Path(trainer.default_root_dir), Curves(), cli.datamodule
    earlier = cli.model.saved_start()
    trained_before = training_of(earlier) if earlier else Training()
    if earlier and source.has_one_task:
        source.train_tasks = [source.train_tasks[0].for_saved(earlier.config.task)]
    run = [digest_of(cli.parser.dump(cli.config), TaskModule.fingerprint(source))]  # which needs no LM
    _check_free(root / "model", run)
    module, data = _module_and_data(cli.model, source, trained_before.rows)
    root.mkdir(parents=True, exist_ok=True)
    trainer.callbacks.append(curves)
    trainer.validate(module, data, verbose=False)
    before, start = module.judged(trained=False), module.trained_state()
    # Other settings, weights or data get other checkpoints, so a run resumes only itself.
    run.append(key := digest_of(run, module.fingerprint(), data.fingerprint()))
    _check_free(root / "model", run)
    best = _fit(trainer, module, data, root / "checkpoints" / key[:12])
    if cli.config.keep == "best" and best and module.keeps_best_epoch:
        module.load_state_dict(torch.load(best, "cpu", weights_only=True)["state_dict"], strict=False)
    if diverged := not math.isfinite(trainer.validate(module, data, verbose=False)[0][LOSS]):
        warnings.warn("Training diverged, so its weights are of no use. Lower the learning rate.", stacklevel=2)
    after = before if diverged else module.judged(trained=True)
    kept = improved(before, after) or (cli.config.keep == "last" and not diverged)
    if not kept:
        module.restore(start)
    if trainer.is_global_zero:
        minutes, measures = round((time.monotonic() - began) / 60, 1), compared(before, after)
        figures = TrainingRecord(measured_on=module.measured_on, measures=measures, minutes=minutes, kept=kept, run=run)
        # Held-out rows have settled the last weights, so they count too.
        seen = [task.train if data is source else source.rows_of(task) for task in source.train_tasks] * kept
        rows = trained_before.rows | {row_digest(text.values()) for part in seen for text in part.texts}
        _check_free(root / "model", run)
        replace(module.snapshot(_only_task(source)), training=Training(figures, rows)).save(root / "model")
        drawing.draw(root / "curves.png", curves.paint)
        print("", table(figures), sep="\n")
        if not improved(before, after):
            print("Training did not help on the held-out data:", _START_WON["last" if kept else "best"])
        print(f"The curves are in {root / 'curves.png'}.", _next_step(source, root), sep="\n")
    return root / "model"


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


def _module_and_data(module: Any, data: Any, trained_before: frozenset[str]) -> tuple[AggregatorModule, Any]:
    """A lone task is learned from all of its rows where the config allows it, and anything else from episodes."""
    for module_class, data_class in _EPISODES_OF.items():
        if isinstance(module, module_class) and not isinstance(data, data_class):
            raise ValueError(f"{module_class.__name__} trains on {data_class.__name__}, not {type(data).__name__}.")
    adapts, tunes = isinstance(module, LMModule) and module.adapts_reader, isinstance(module, ReaderModule)
    if adapts and all(task.kind.has_spans for task in data.train_tasks):
        module.aggregator = module.aggregator_for(data.train_tasks[0].kind).train()
        return module, data
    if not (data.by_rows and (adapts or (tunes and module.start_from))):
        return module, data
    task = one_task.with_held_out(data.train_tasks[0], data.rows_of(data.train_tasks[0]), trained_before)
    classes = len(task.train.classes()) if task.kind.has_classes else 0
    module.task_takes_encoder = bool(classes) and takes_default_encoder(classes, len(task.train.texts[0]))
    if adapts:
        return AdapterModule(module, batches := RowBatches(data, task)), batches
    module.for_one_task(scores := TaskScores(data, task))
    return module, scores


def _next_step(data: TaskModule, root: Path) -> str:
    """A lone task's rows are written beside the model, and not into it, in a form that needs no flags."""
    examples, command = "YOUR_EXAMPLES", data.train_tasks[0].kind.method if data.train_tasks else "predict"
    if len(data.train_tasks) == 1:
        (task,) = data.train_tasks
        rows = one_task.as_examples(task, data.rows_of(task))
        lines = [text | {"label": label} for text, label in zip(rows.texts, rows.labels, strict=True)]
        examples = str(root / "model_examples.jsonl")
        if not (data.file and Path(data.file).resolve() == Path(examples).resolve()):
            content = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            write_whole(Path(examples), content.encode(errors="replace"))
    flags = ["--model", str(root / "model"), "--examples", examples, "--input", "YOUR_FILE", "--output", "answers.csv"]
    return f"Next: batchicl {command} {shlex.join(flags)}"


def _fit(trainer: Any, module: AggregatorModule, data: Any, checkpoints: Path) -> str:
    """Trains, from where any earlier run ended. Returns the best epoch's checkpoint, if there is one."""
    common: dict[str, Any] = {"enable_version_counter": False, "save_on_train_epoch_end": True}
    best, last = ModelCheckpoint(checkpoints, "best", LOSS, **common), ModelCheckpoint(checkpoints, "last", **common)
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


def _only_task(data: TaskModule) -> TaskRecord | None:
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
        if key == "label_column" and value.startswith("["):  # several columns
            yield f"{flag}={value}"
        elif key in _TEXT_SETTINGS:  # as a flag's value, "Text: {text}" would be read as YAML
            yield "--data=" + json.dumps({"init_args": {key: value}}, ensure_ascii=False)
        elif name in _stock() and not Path(value).is_file():  # so that stock configs work outside a clone too
            yield f"--config={files('batchicl.configs') / name}.yaml"
        else:
            yield f"--config={value}"
