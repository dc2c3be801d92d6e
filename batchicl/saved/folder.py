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
from batchicl.prediction.calibration import AbstentionThreshold, CalibrationRow, CalibrationSet
from batchicl.saved.migrate import FORMAT, migrate_config, migrate_examples, migrate_unlabelled
from batchicl.saved.schema import Config, ExamplesFile
from batchicl.task.kinds import kind_named
from batchicl.task.spec import TaskSpec
from batchicl.task.task import Task
from batchicl.task.unlabelled import UnlabelledSummary
from batchicl.utils.held_files import HeldFiles
from batchicl.utils.location import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, LOADER_KEYWORDS, WEIGHTS, Location
from batchicl.utils.records import Parsed, Record, validate

EXAMPLES = "batchicl_examples.json"
STATE = "batchicl_state.safetensors"
TRAINED_ROWS = "batchicl_trained_rows.json"
UNLABELLED = "batchicl_unlabelled.safetensors"
TOKENIZER = "batchicl_tokenizer.json"
STUDENT, STUDENT_TOKENIZER = "batchicl_student.safetensors", "batchicl_student_tokenizer.json"
STUDENT_ENCODER, ENCODER_TOKENIZER = "batchicl_student_encoder.onnx", "batchicl_student_encoder_tokenizer.json"
STUDENT_FILES = (STUDENT, STUDENT_TOKENIZER, STUDENT_ENCODER, ENCODER_TOKENIZER)
OWN_FILES = (WEIGHTS, EXAMPLES, STATE, TRAINED_ROWS, UNLABELLED, TOKENIZER, *STUDENT_FILES)
OPTIONAL_FILES = (*OWN_FILES, ADAPTER_CONFIG, ADAPTER_WEIGHTS)
# While a save replaces the files, this subfolder holds the earlier ones, and they are what loads.
PREVIOUS = ".batchicl_previous"
# A try fails only if a save moves on within it. The limit is for file systems that give a file no lasting identity.
_TRIES_TO_HOLD = 100


class _Version(Record):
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
        """None if this folder or Hub repo holds something else, such as a plain LM."""
        if (folder := location.folder) and not location.held:
            location = replace(location, held=_hold_one_save(folder))
        path = location.file(CONFIG)
        if path is None and not (folder and any(location.file(file) for file in (WEIGHTS, EXAMPLES))):
            return None
        path = _existing(path, location, CONFIG)
        # The other files come from the config's own commit, so that a push in between cannot mix two saves.
        data = _parse_json(location.read(path), path)
        if (number := validate(_Version, data, path).format) > FORMAT:
            raise ValueError(f"{path} has format {number}, but this batchicl reads up to {FORMAT}. Upgrade batchicl.")
        with suppress(TypeError, KeyError, AttributeError):  # damage, which the schema names
            data = migrate_config(data)
        return cls(location.pinned(), validate(Config, data, path), data)

    def __fspath__(self) -> str:
        return self.location.name

    @property
    def is_student(self) -> bool:
        return self.config.student is not None

    @cached_property
    def trained_rows(self) -> frozenset[str]:
        """Digests of the texts that its weights were trained on."""
        if self.config.student:
            return frozenset(self.config.student.trained_rows)
        return frozenset(self.json(TRAINED_ROWS, list[str]) if self.has(TRAINED_ROWS) else ())

    @cached_property
    def examples(self) -> ExamplesFile | None:
        if not self.has(EXAMPLES):
            return None
        data = self.json(EXAMPLES, dict[str, Any])
        with suppress(TypeError, KeyError, AttributeError):  # likewise
            data = migrate_examples(data, self.raw_config)
        return validate(ExamplesFile, data, self.path(EXAMPLES))

    @cached_property
    def task(self) -> Task | None:
        """If it was saved with its examples. A student's has none."""
        spec = self.config.task
        if spec and self.is_student:
            return bare_task(spec)
        if (file := self.examples) is None:
            return None
        unlabelled: Any = file.unlabelled
        if record := file.unlabelled_summary:
            arrays = migrate_unlabelled(self.tensors(UNLABELLED, "numpy"))
            unlabelled = UnlabelledSummary(record.digest, record.wordings, arrays)
        with self.error_context(f"{EXAMPLES}, or the task in the config,"):
            if spec is None:
                raise ValueError("there are examples, but no task")
            labels = (
                [np.array(label, file.label_dtype)[()] for label in file.labels] if file.label_dtype else file.labels
            )
            prior = dict(file.prior) if isinstance(file.prior, list) else file.prior
            traffic = {"unlabelled": unlabelled, "off_topic": file.off_topic, "prior": prior}
            labels = list(map(kind_named(str(spec.kind)).kept_form, labels))
            task = Task.parse(file.texts, labels, spec, new_classes=None, **traffic)
            return task.with_picked(set(file.picked)).with_places(file.places).with_confirmed(set(file.confirmed))

    def calibration(self, identity: dict[str, Any] | None = None) -> CalibrationSet | None:
        """It has its threshold only if that was set for a model of this `identity`."""
        if not (self.examples and (record := self.examples.calibration)):
            return None
        threshold = None
        if (found := record.threshold) and identity and found.identity.items() <= identity.items():
            threshold = AbstentionThreshold(record.precision, found.threshold, found.answered)
        return CalibrationSet(record.precision, tuple(CalibrationRow(*row) for row in record.rows), threshold)

    def has(self, file: str) -> bool:
        return file in self.config.files

    def path(self, file: str) -> Path:
        return _existing(self.location.file(file), self.location, file)

    def json(self, file: str, kind: type[Parsed]) -> Parsed:
        content = self.location.read(path := self.path(file))
        data = validate(kind, _parse_json(content, path), path)
        self._verify(file, content)
        return data

    def tensors(self, file: str, framework: str = "torch") -> dict[str, Any]:
        content = self.content(file)
        with self.error_context(file):
            tensors = import_module(f"safetensors.{framework}").load(content)
        return {name: tensors[name] for name in sorted(tensors)}  # the library's order differs from run to run

    def content(self, file: str) -> bytes:
        self._verify(file, content := self.location.read(self.path(file)))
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
        """For work that can fail only through what the file holds."""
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
    if isinstance(name, SavedFolder):
        return name.location
    access = {keyword: getattr(options, keyword) for keyword in LOADER_KEYWORDS}
    return Location(os.fspath(name), **access).resolve()


def bare_task(spec: TaskSpec) -> Task:
    """A student's. Its classes are numbered in place of wordings and descriptions, which it has no use for."""
    names = {label: f"class {number}" for number, label in enumerate(spec.classes or ())}
    return Task.parse([], [], replace(spec, label_names=names, descriptions=names), new_classes=None)


def checksum(file: str, content: bytes) -> str:
    if file.endswith(".json"):  # git may change a text file's line ends
        content = content.replace(b"\r\n", b"\n")
    return hashlib.sha256(content).hexdigest()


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
