"""The files of a saved model: finding and reading them."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from batchicl.format.location import ADAPTER_CONFIG, CONFIG, Location
from batchicl.format.schema import Config, Parsed, current_config, validated
from batchicl.options import LoadOptions

WEIGHTS = "batchicl_aggregator.safetensors"
EXAMPLES = "batchicl_examples.json"
STATE = "batchicl_state.safetensors"
TRAINED_ROWS = "batchicl_trained_rows.json"
UNLABELLED = "batchicl_unlabelled.safetensors"
TOKENIZER = "batchicl_tokenizer.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
STUDENT, STUDENT_TOKENIZER = "batchicl_student.safetensors", "batchicl_student_tokenizer.json"
STUDENT_ENCODER, ENCODER_TOKENIZER = "batchicl_student_encoder.onnx", "batchicl_student_encoder_tokenizer.json"
STUDENT_FILES = (STUDENT, STUDENT_TOKENIZER, STUDENT_ENCODER, ENCODER_TOKENIZER)
OWN_FILES = (WEIGHTS, EXAMPLES, STATE, TRAINED_ROWS, UNLABELLED, TOKENIZER, *STUDENT_FILES)
OPTIONAL_FILES = (*OWN_FILES, ADAPTER_CONFIG, ADAPTER_WEIGHTS)
# While a save replaces the files, this subfolder holds the earlier ones, and they are what loads.
PREVIOUS = ".batchicl_previous"


@dataclass(frozen=True)
class SavedFolder:
    """A saved model, whose files are checked as they are read."""

    location: Location
    config: Config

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
        return cls(location.pinned(), current_config(read_json(path), path))

    def has(self, file: str) -> bool:
        return file in self.config.files

    def path(self, file: str) -> Path:
        return _existing(self.location.file(file), self.location, file)

    def json(self, file: str, kind: type[Parsed]) -> Parsed:
        path = self.path(file)
        data = validated(kind, read_json(path), path)
        self._verify(file, path)
        return data

    def tensors(self, file: str, framework: str = "pt") -> dict[str, Any]:
        path = self.path(file)
        with self.blaming(file), safe_open(path, framework) as opened:
            # They may be views of a mapped file, which Windows would not let a later save replace.
            tensors = {name: _copied(opened.get_tensor(name)) for name in opened.offset_keys()}
        self._verify(file, path)
        return tensors

    def content(self, file: str) -> bytes:
        self._verify(file, path := self.path(file))
        return path.read_bytes()

    @contextmanager
    def blaming(self, file: str) -> Iterator[None]:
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


class Found(NamedTuple):
    """What a name stands for."""

    location: Location
    saved: SavedFolder | None

    @classmethod
    def at(cls, name: str | os.PathLike[str], options: LoadOptions) -> "Found":
        access = {field.name: getattr(options, field.name) for field in fields(Location)[1:]}
        location = Location(os.fspath(name), **access).reached()
        return cls(location, SavedFolder.find(location))

    @property
    def is_student(self) -> bool:
        return bool(self.saved and self.saved.config.student)


def _copied(tensor: Any) -> Any:
    return tensor.clone() if hasattr(tensor, "clone") else tensor.copy()


def checksum(path: Path) -> str:
    if path.suffix == ".json":  # git may change a text file's line ends
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error


def _existing(path: Path | None, location: Location, file: str) -> Path:
    if path is None:
        raise FileNotFoundError(f"The saved model is incomplete: {location}/{file} is missing.")
    return path
