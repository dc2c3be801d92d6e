"""A training run, from a config to a folder that `AutoBatchICL.from_pretrained` loads."""

import logging
import math
import signal
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from batchicl.saved.card import training_table
from batchicl.saved.schema import TrainingRecord
from batchicl.train.base_module import LOSS, AggregatorModule, Measures
from batchicl.train.config import TrainingCLI, as_flags
from batchicl.train.curves import Curves
from batchicl.train.outcome import compare, has_improved
from batchicl.train.result import check_replaceable, next_command, save_examples
from batchicl.train.task_module import TaskModule
from batchicl.utils import drawing
from batchicl.utils.files import writing
from batchicl.utils.hashing import digest_of
from batchicl.utils.tensors import fingerprint

# A run's checkpoints lie in a folder that is named by this many digits of the run's digest.
CHECKPOINT_FOLDER_DIGITS = 12
_HARMLESS_WARNINGS = (
    "LightningCLI's args parameter",  # The command line holds our subcommand too.
    ".*treespec",  # This is a deprecation inside Lightning.
    ".*tensorboardX",  # Without that package, Lightning logs to CSV.
    ".*exists and is not empty",  # A run that resumes has checkpoints already.
    ".*number of training batches",  # Measures are logged by epoch.
    ".*it is recommended to use `Trainer.devices=1",  # Validation runs on all ranks.
)


def train(arguments: Sequence[str] | Mapping[str, Any]) -> Path:
    """Run `batchicl train` from Python.

    Args:
        arguments: The command's arguments after `train`, or a dict from each flag's name to its value.

    Returns:
        The folder of the trained model, for `AutoBatchICL.from_pretrained`.

    Example:
        >>> folder = train({"config": "lora", "data.file": "labelled.csv"})  # doctest: +SKIP
    """
    with _quietly():
        run = _Run(TrainingCLI(as_flags(arguments)))
        with writing(run.root), _passing_on_signals():
            run.execute()
    return run.model_folder


class _Run:
    """A run measures the start, trains, keeps the better of the start and the result, and saves that."""

    def __init__(self, cli: TrainingCLI) -> None:
        self.trainer: Any = cli.trainer
        self.module: AggregatorModule = cli.model
        self.data: TaskModule = cli.datamodule
        self.keep: str = cli.config.keep
        self.settings = cli.parser.dump(cli.config)
        self.root = Path(self.trainer.default_root_dir)
        self.model_folder = self.root / "model"
        self.curves = Curves()
        self.trainer.callbacks.append(self.curves)  # type: ignore[attr-defined]

    def execute(self) -> None:
        began = time.monotonic()
        # Two digests identify a run. The first is known at once, so most clashes show before any long work.
        digests = [self._digest_of_inputs()]
        check_replaceable(self.model_folder, digests)
        self.root.mkdir(parents=True, exist_ok=True)

        self._validate()
        before = self.module.measure_start()
        start_state = self.module.trained_state()
        digests.append(self._digest_of_start(digests))
        check_replaceable(self.model_folder, digests)

        # Other settings, weights or data get other checkpoints, so a run resumes only itself.
        self._fit(self.root / "checkpoints" / digests[-1][:CHECKPOINT_FOLDER_DIGITS])
        has_diverged = not math.isfinite(self._validate())
        if has_diverged:
            warnings.warn("Training diverged, so its weights are of no use. Lower the learning rate.", stacklevel=2)
        after = before if has_diverged else self.module.finish()
        kept = has_improved(before, after) or (self.keep == "last" and not has_diverged)
        if not kept:
            self.module.restore(start_state)

        if self.trainer.is_global_zero:
            record = TrainingRecord(
                measured_on=self.data.describe_validation(),
                measures=compare(before, after),
                minutes=round((time.monotonic() - began) / 60, 1),
                kept=kept,
                run=digests,
            )
            self._save_and_report(record, before, after)

    def _digest_of_inputs(self) -> str:
        tasks = self.data.train_tasks + self.data.validation_tasks
        return digest_of(self.settings, digest_of(*map(asdict, tasks)))

    def _digest_of_start(self, earlier_digests: list[str]) -> str:
        """Return a digest of what is known only after the setup: all weights, and any wording from the start."""
        reworded = [asdict(task) for task in self.data.train_tasks if task.saved]
        options = repr(self.module.aggregator.config)
        return fingerprint(self.module, earlier_digests, self.data.lm_identities, options, *reworded)

    def _validate(self) -> float:
        """Run the validation, and return its loss."""
        return self.trainer.validate(self.module, self.data, verbose=False)[0][LOSS]

    def _fit(self, checkpoints: Path) -> None:
        """Train from where any earlier run ended, and leave the module with the weights of the epoch to judge."""
        common: dict[str, Any] = {"enable_version_counter": False, "save_on_train_epoch_end": True}
        best = ModelCheckpoint(checkpoints, "best", LOSS, **common)
        last = ModelCheckpoint(checkpoints, "last", **common)
        if self.trainer.checkpoint_callback:
            others = [callback for callback in self.trainer.callbacks if not _is_default_checkpointer(callback)]
            self.trainer.callbacks = [*others, best, last]
        for path in checkpoints.glob("*.ckpt"):
            if not _is_whole(path):
                raise ValueError(f"The checkpoint {path} is truncated or damaged. Delete its folder to train afresh.")

        resume = checkpoints / "last.ckpt"
        self.trainer.fit(self.module, self.data, ckpt_path=resume if resume.exists() else None, weights_only=True)
        if self.keep == "best" and best.best_model_path and self.module.keeps_best_epoch:
            checkpoint = torch.load(best.best_model_path, "cpu", weights_only=True)
            self.module.load_state_dict(checkpoint["state_dict"], strict=False)

    def _save_and_report(self, record: TrainingRecord, before: Measures, after: Measures) -> None:
        check_replaceable(self.model_folder, record.run)
        has_trained_start = self.module.start_from is not None and self.module.aggregator.is_trained
        is_usable = record.kept or has_trained_start
        if is_usable:
            self.module.figures = record
            self.module.write(self.model_folder)
        picture = self.root / "curves.png"
        drawing.draw(picture, self.curves.paint)
        print("", training_table(record), sep="\n")
        if not is_usable:
            raise ValueError(
                f"Training did not improve on the initial weights, so no model is saved. See {picture}, "
                "and try more episodes or another learning rate. --keep last saves the weights come what may."
            )

        if not has_improved(before, after):
            if record.kept:
                verdict = "the start is the better choice, which leaving out --keep last would save."
            else:
                verdict = "the start won, and its weights are what was saved."
            print("Training did not help on the held-out data:", verdict)
        examples = save_examples(self.data, self.root / "model_examples.jsonl")
        print(f"The curves are in {picture}.")
        print("Next:", next_command(self.module.aggregator, self.data, self.model_folder, examples))


def _is_default_checkpointer(callback: Any) -> bool:
    return type(callback) is ModelCheckpoint and not callback.dirpath


def _is_whole(checkpoint: Path) -> bool:
    try:
        with ZipFile(checkpoint) as archive:
            return archive.testzip() is None
    except BadZipFile:
        return False


@contextmanager
def _passing_on_signals() -> Iterator[None]:
    """Let SIGTERM and Ctrl-C end a run as they would end any other command.

    Lightning exits with status 0 on SIGTERM. It turns Ctrl-C into status 1, and from then on ignores that signal.
    """
    interrupt_handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, interrupt_handler)
        raise stop.__context__ from None


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence Lightning's tips, its list of hardware and its harmless warnings."""
    loggers = [logging.getLogger("lightning.pytorch"), logging.getLogger("lightning.fabric")]
    levels = {logger: logger.level for logger in loggers}
    with warnings.catch_warnings():
        for message in _HARMLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)
