"""The files of a saved model: finding and reading them."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors import SafetensorError

from batchicl.options import LoadOptions
from batchicl.prediction.abstention import AbstentionThreshold
from batchicl.prediction.calibration import CalibrationRow, CalibrationSet
from batchicl.saved.migrate import FORMAT, migrate_config, migrate_examples, migrate_unlabelled
from batchicl.saved.schema import Config, ExamplesFile
from batchicl.task.kinds import kind_named
from batchicl.task.origins import Origin
from batchicl.task.spec import TaskSpec
from batchicl.task.task import Task
from batchicl.task.unlabelled import UnlabelledSummary
from batchicl.utils.held_files import HeldFiles
from batchicl.utils.location import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, LOADER_KEYWORDS, WEIGHTS, Location
from batchicl.utils.records import Parsed, Record, validate

CODE = "batchicl_aggregator.py"
EXAMPLES = "batchicl_examples.json"
STATE = "batchicl_state.safetensors"
TRAINED_ROWS = "batchicl_trained_rows.json"
UNLABELLED = "batchicl_unlabelled.safetensors"
TOKENIZER = "batchicl_tokenizer.json"
STUDENT = "batchicl_student.safetensors"
STUDENT_TOKENIZER = "batchicl_student_tokenizer.json"
STUDENT_ENCODER = "batchicl_student_encoder.onnx"
ENCODER_TOKENIZER = "batchicl_student_encoder_tokenizer.json"
STUDENT_FILES = (STUDENT, STUDENT_TOKENIZER, STUDENT_ENCODER, ENCODER_TOKENIZER)
# Nothing but batchicl writes files of these names.
OWN_FILES = (WEIGHTS, CODE, EXAMPLES, STATE, TRAINED_ROWS, UNLABELLED, TOKENIZER, *STUDENT_FILES)
# A save may have any of these files beside its config.
OPTIONAL_FILES = (*OWN_FILES, ADAPTER_CONFIG, ADAPTER_WEIGHTS)
# While a save replaces the files, this subfolder holds the earlier ones, and they are what loads.
PREVIOUS = ".batchicl_previous"
# An attempt to hold a save's files fails only if another save moves on meanwhile. The limit is for file systems that
# give a file no lasting identity, and is a rough choice, not tuned.
_TRIES_TO_HOLD = 100
# A migration raises these for a damaged file. They are ignored, since the schema then names the damage.
_MIGRATION_ERRORS = (TypeError, KeyError, AttributeError)


class _Version(Record):
    """The part of a config that every format has."""

    format: int


@dataclass(frozen=True)
class SavedFolder:
    """A saved model, whose files are checked as they are read. A later save to the same place does not change it.

    It can stand for its own name, so that a command that looks at a save and then loads it gets the same one.
    """

    location: Location
    config: Config
    raw_config: dict[str, Any]

    @classmethod
    def find(cls, location: Location) -> "SavedFolder | None":
        """Return the save in a folder or Hub repo, or None if that holds something else, such as a plain LM."""
        folder = location.folder
        if folder and not location.held:
            location = replace(location, held=_hold_one_save(folder))
        path = location.file(CONFIG)
        if path is None:
            has_other_files = folder and any(location.file(file) for file in (WEIGHTS, EXAMPLES))
            if not has_other_files:
                return None
        path = _existing(path, location, CONFIG)

        data = _parse_json(location.read(path), path)
        number = validate(_Version, data, path).format
        if number > FORMAT:
            raise ValueError(f"{path} has format {number}, but this batchicl reads up to {FORMAT}. Upgrade batchicl.")
        with suppress(*_MIGRATION_ERRORS):
            data = migrate_config(data)
        # The other files come from the config's own commit, so that a push in between cannot mix two saves.
        return cls(location.pinned(), validate(Config, data, path), data)

    def __fspath__(self) -> str:
        return self.location.name

    @property
    def is_student(self) -> bool:
        """Whether the save is a student, which needs no LM."""
        return self.config.student is not None

    @cached_property
    def trained_rows(self) -> frozenset[str]:
        """The digests of the texts that the model's weights were trained on."""
        if self.config.student:
            return frozenset(self.config.student.trained_rows)
        return frozenset(self.json(TRAINED_ROWS, list[str]) if self.has(TRAINED_ROWS) else ())

    @cached_property
    def examples(self) -> ExamplesFile | None:
        """The contents of the examples file in the current format, or None if the save has no such file."""
        if not self.has(EXAMPLES):
            return None
        data = self.json(EXAMPLES, dict[str, Any])
        with suppress(*_MIGRATION_ERRORS):
            data = migrate_examples(data, self.raw_config)
        return validate(ExamplesFile, data, self.path(EXAMPLES))

    @cached_property
    def task(self) -> Task | None:
        """The saved task, or None if the model was saved without its examples. A student's task has no examples."""
        spec = self.config.task
        if spec and self.is_student:
            return bare_task(spec)
        file = self.examples
        if file is None:
            return None
        unlabelled: Any = file.unlabelled
        if summary := file.unlabelled_summary:
            arrays = migrate_unlabelled(self.tensors(UNLABELLED, "numpy"))
            unlabelled = UnlabelledSummary(summary.digest, summary.wordings, arrays)
        with self.error_context(f"{EXAMPLES}, or the task in the config,"):
            if spec is None:
                raise ValueError("there are examples, but no task")
            return _parse_task(file, spec, unlabelled)

    def calibration(self, identity: dict[str, Any] | None = None) -> CalibrationSet | None:
        """Return any saved calibration rows, with their threshold only if it was set for a model of this `identity`."""
        record = self.examples.calibration if self.examples else None
        if record is None:
            return None
        threshold = None
        saved = record.threshold
        if saved and identity and saved.identity.items() <= identity.items():
            threshold = AbstentionThreshold(record.precision, saved.threshold, saved.answered)
        return CalibrationSet(record.precision, tuple(CalibrationRow(*row) for row in record.rows), threshold)

    def has(self, file: str) -> bool:
        """Tell whether the config lists this file as part of the save."""
        return file in self.config.files

    def path(self, file: str) -> Path:
        """Return the local path of a file, and raise FileNotFoundError if it is missing."""
        return _existing(self.location.file(file), self.location, file)

    def json(self, file: str, kind: type[Parsed]) -> Parsed:
        """Return a JSON file's contents, checked against the type `kind` and then against the file's checksum."""
        path = self.path(file)
        content = self.location.read(path)
        data = validate(kind, _parse_json(content, path), path)
        self._verify(file, content)
        return data

    def tensors(self, file: str, framework: str = "torch") -> dict[str, Any]:
        """Return the arrays of a safetensors file, sorted by name, for the `framework` "torch" or "numpy"."""
        content = self.content(file)
        with self.error_context(file):
            tensors = import_module(f"safetensors.{framework}").load(content)
        return {name: tensors[name] for name in sorted(tensors)}  # the library's order differs from run to run

    def content(self, file: str) -> bytes:
        """Return a file's bytes, after checking them against its checksum."""
        content = self.location.read(self.path(file))
        self._verify(file, content)
        return content

    @contextmanager
    def copy_of_adapter(self) -> Iterator[Location]:
        """Yield a folder with the adapter of this save, since PEFT reads only from a path."""
        with TemporaryDirectory() as folder:
            for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
                Path(folder, file).write_bytes(self.content(file))
            yield Location(folder)

    @contextmanager
    def error_context(self, file: str) -> Iterator[None]:
        """Report any error as damage to this file. Use it around work that can fail only through the file."""
        try:
            yield
        except (ValueError, TypeError, OverflowError, SafetensorError) as error:
            raise ValueError(f"{file} in {self.location} is truncated or damaged: {error}") from error

    def _verify(self, file: str, content: bytes) -> None:
        if self.config.checksums.get(file) not in (None, checksum(file, content)):
            raise ValueError(
                f"{file} in {self.location} is truncated or damaged, or was edited: its checksum is not the one "
                f"in {CONFIG}."
            )


def locate(name: str | os.PathLike[str], options: LoadOptions) -> Location:
    """Return the folder or Hub repo that a name stands for, to be reached with the access options among `options`."""
    if isinstance(name, SavedFolder):
        return name.location
    access = {keyword: getattr(options, keyword) for keyword in LOADER_KEYWORDS}
    return Location(os.fspath(name), trust_remote_code=options.trust_remote_code, **access).resolve()


def bare_task(spec: TaskSpec) -> Task:
    """Return a student's task, which has no examples. Numbers replace the wordings and descriptions of its classes.

    A student has no use for either.
    """
    names = {label: f"class {number}" for number, label in enumerate(spec.classes or ())}
    return Task.parse([], [], replace(spec, label_names=names, descriptions=names), new_classes=None)


def checksum(file: str, content: bytes) -> str:
    """Return the SHA-256 of a file's content, as the config lists it."""
    if file.endswith((".json", ".py")):  # git may change a text file's line ends
        content = content.replace(b"\r\n", b"\n")
    return hashlib.sha256(content).hexdigest()


def _parse_task(file: ExamplesFile, spec: TaskSpec, unlabelled: Any) -> Task:
    """Rebuild a task from its examples file. Labels that were NumPy scalars get their type back."""
    labels = file.labels
    if file.label_dtype:
        labels = [np.array(label, file.label_dtype)[()] for label in labels]
    labels = list(map(kind_named(str(spec.kind)).kept_form, labels))
    prior: Any = dict(file.prior) if isinstance(file.prior, list) else file.prior
    task = Task.parse(
        file.texts, labels, spec, new_classes=None, unlabelled=unlabelled, off_topic=file.off_topic, prior=prior
    )
    task = task.with_origins([Origin(*origin) for origin in file.origins])
    return task.with_picked(set(file.picked)).with_places(file.places).with_confirmed(set(file.confirmed))


def _hold_one_save(folder: Path) -> HeldFiles:
    """Hold the files of the folder's save, and try again if another process has replaced some of them meanwhile.

    A save replaces files only while `PREVIOUS` is there, and the config last. So if the place and then the config are
    the same afterwards, all that is held belongs together. No lock is needed, which a read-only folder would refuse.
    """

    def find_place() -> Path:
        return folder / PREVIOUS if (folder / PREVIOUS).is_dir() else folder

    for _ in range(_TRIES_TO_HOLD):
        held = HeldFiles(find_place(), (CONFIG, *OPTIONAL_FILES))
        has_moved = held.folder != find_place() or (held.folder != folder and CONFIG not in held)
        if not has_moved and held.is_current(CONFIG):
            break
    return held


def _parse_json(content: bytes, path: Path) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error


def _existing(path: Path | None, location: Location, file: str) -> Path:
    if path is None:
        raise FileNotFoundError(f"The saved model is incomplete: {location}/{file} is missing.")
    return path
