"""The files of a saved model: finding and reading them."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from batchicl.options import LoadOptions
from batchicl.prediction.calibration import AbstentionThreshold, CalibrationRow, CalibrationSet
from batchicl.saved.migrate import FORMAT, migrate_config, migrate_examples
from batchicl.saved.schema import Config, ExamplesFile
from batchicl.task.kinds import kind_named
from batchicl.task.spec import TaskSpec
from batchicl.task.task import Task
from batchicl.task.unlabelled import UnlabelledSummary
from batchicl.utils.location import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, WEIGHTS, Location
from batchicl.utils.records import Parsed, Record, read_json, validate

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


class _Version(Record):
    format: int


@dataclass(frozen=True)
class SavedFolder:
    """A saved model, whose files are checked as they are read."""

    location: Location
    config: Config
    raw_config: dict[str, Any]

    @classmethod
    def find(cls, location: Location) -> "SavedFolder | None":
        """None if this folder or Hub repo holds something else, such as a plain LM."""
        if (folder := location.folder) and (folder / PREVIOUS).is_dir():
            location = replace(location, name=str(folder / PREVIOUS), subfolder=None)
        path = location.file(CONFIG)
        if path is None and not (folder and any(location.file(file) for file in (WEIGHTS, EXAMPLES))):
            return None
        path = _existing(path, location, CONFIG)
        # The other files come from the config's own commit, so that a push in between cannot mix two saves.
        data = read_json(path)
        if (number := validate(_Version, data, path).format) > FORMAT:
            raise ValueError(f"{path} has format {number}, but this batchicl reads up to {FORMAT}. Upgrade batchicl.")
        with suppress(TypeError, KeyError, AttributeError):  # damage, which the schema names
            data = migrate_config(data)
        return cls(location.pinned(), validate(Config, data, path), data)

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
            unlabelled = UnlabelledSummary(record.digest, record.wordings, self.tensors(UNLABELLED, "numpy"))
        with self.error_context(f"{EXAMPLES}, or the task in the config,"):
            if spec is None:
                raise ValueError("there are examples, but no task")
            labels = (
                [np.array(label, file.label_dtype)[()] for label in file.labels] if file.label_dtype else file.labels
            )
            prior = dict(file.prior) if isinstance(file.prior, list) else file.prior
            traffic = {"unlabelled": unlabelled, "off_topic": file.off_topic, "prior": prior}
            labels = list(map(kind_named(str(spec.kind)).kept_form, labels))
            return Task.parse(file.texts, labels, spec, new_classes=None, **traffic).with_picked(set(file.picked))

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
        path = self.path(file)
        data = validate(kind, read_json(path), path)
        self._verify(file, path)
        return data

    def tensors(self, file: str, framework: str = "pt") -> dict[str, Any]:
        path = self.path(file)
        with self.error_context(file), safe_open(path, framework) as opened:
            # They may be views of a mapped file, which Windows would not let a later save replace.
            tensors = {name: _copy(opened.get_tensor(name)) for name in opened.offset_keys()}
        self._verify(file, path)
        return tensors

    def content(self, file: str) -> bytes:
        self._verify(file, path := self.path(file))
        return path.read_bytes()

    @contextmanager
    def error_context(self, file: str) -> Iterator[None]:
        """For work that can fail only through what the file holds."""
        try:
            yield
        except (ValueError, TypeError, OverflowError, SafetensorError) as error:
            raise ValueError(f"{file} in {self.location} is truncated or damaged: {error}") from error

    def _verify(self, file: str, path: Path) -> None:
        if self.config.checksums.get(file) not in (None, checksum(path)):
            raise ValueError(
                f"{file} in {self.location} is truncated or damaged, or was edited: its checksum is not the one "
                f"in {CONFIG}."
            )


def locate(name: str | os.PathLike[str], options: LoadOptions) -> Location:
    access = {field.name: getattr(options, field.name) for field in fields(Location)[1:]}
    return Location(os.fspath(name), **access).resolve()


def bare_task(spec: TaskSpec) -> Task:
    """A student's. Its classes are numbered in place of wordings and descriptions, which it has no use for."""
    names = {label: f"class {number}" for number, label in enumerate(spec.classes or ())}
    return Task.parse([], [], replace(spec, label_names=names, descriptions=names), new_classes=None)


def _copy(tensor: Any) -> Any:
    return tensor.clone() if hasattr(tensor, "clone") else tensor.copy()


def checksum(path: Path) -> str:
    if path.suffix == ".json":  # git may change a text file's line ends
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _existing(path: Path | None, location: Location, file: str) -> Path:
    if path is None:
        raise FileNotFoundError(f"The saved model is incomplete: {location}/{file} is missing.")
    return path
