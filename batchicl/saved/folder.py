"""The files of a saved model: finding and reading them, and replacing them all or not at all."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import errors, hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

FORMAT = 1
CONFIG = "batchicl_config.json"
WEIGHTS = "batchicl_aggregator.safetensors"
EXAMPLES = "batchicl_examples.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
OPTIONAL_FILES = (WEIGHTS, EXAMPLES, ADAPTER_CONFIG, ADAPTER_WEIGHTS)
# While a save replaces the files, this subfolder holds the earlier ones, and they are what loads.
PREVIOUS = ".batchicl_previous"
_SECTIONS = ("base_model", "settings", "aggregator", "task", "files")


@dataclass(frozen=True)
class SavedFolder:
    name: str
    config: dict[str, Any]
    fetch: Callable[[str], Path]

    @classmethod
    def find(
        cls, name: str | os.PathLike[str], revision: str | None = None, token: str | bool | None = None
    ) -> "SavedFolder | None":
        """None if this folder or Hub repo holds something else, such as a plain LM."""
        name = os.fspath(name)
        if os.path.isdir(name):
            folder = Path(name, PREVIOUS) if Path(name, PREVIOUS).is_dir() else Path(name)
            if not any((folder / file).exists() for file in (CONFIG, WEIGHTS, EXAMPLES)):
                return None
            return cls(name, _read_config(folder / CONFIG), folder.joinpath)
        try:
            path = Path(hf_hub_download(name, CONFIG, revision=revision, token=token))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError):
            return None  # if there is no LM either, loading it says why

        def fetch(file: str) -> Path:
            try:  # at the config's own commit, so that a push in between cannot mix two saves
                return Path(hf_hub_download(name, file, revision=path.parent.name, token=token))
            except errors.RemoteEntryNotFoundError:
                return path.with_name(file)

        return cls(name, _read_config(path), fetch)

    def has(self, file: str) -> bool:
        return file in self.config["files"]

    def path(self, file: str) -> Path:
        return _existing(self.fetch(file))

    def json(self, file: str) -> Any:
        return _read_json(self.fetch(file))

    def tensors(self, file: str) -> dict[str, Tensor]:
        try:
            return load_file(self.path(file))
        except SafetensorError as error:
            raise ValueError(f"{file} in {self.name} is truncated or damaged: {error}") from error


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder to fill. Its files then take the place of any earlier save, and other files stay."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder, prefix=".batchicl_partial") as scratch:
        new, backup, previous = Path(scratch, "new"), Path(scratch, "backup"), folder / PREVIOUS
        new.mkdir()
        yield new
        earlier = _files_of(previous if previous.exists() else folder)
        if earlier and not previous.exists():
            backup.mkdir()
            for name in earlier:
                _flush(Path(shutil.copy(folder / name, backup)))
            backup.rename(previous)
        written = sorted(os.listdir(new), key=CONFIG.__eq__)  # the config last, so a first save never looks whole early
        for name in written:
            _flush(new / name).replace(folder / name)
        for name in {*earlier, WEIGHTS, EXAMPLES} - set(written):
            (folder / name).unlink(missing_ok=True)
        if previous.exists():
            previous.rename(backup)


def _files_of(folder: Path) -> list[str]:
    try:
        listed = json.loads((folder / CONFIG).read_bytes())["files"]
    except (FileNotFoundError, ValueError, KeyError):
        return []
    return [CONFIG, *(name for name in OPTIONAL_FILES if name in listed and (folder / name).exists())]


def _flush(path: Path) -> Path:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    return path


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"The saved model is incomplete: {path} is missing.")
    return path


def _read_json(path: Path) -> Any:
    try:
        return json.loads(_existing(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error


def _read_config(path: Path) -> dict[str, Any]:
    config = _read_json(path)
    version = config.get("format") if isinstance(config, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(f"{path} has format {version}, but this batchicl reads up to {FORMAT}. Upgrade batchicl.")
    if version != FORMAT or any(section not in config for section in _SECTIONS):
        raise ValueError(f"{path} is damaged: it needs a format number and the sections {list(_SECTIONS)}.")
    return config
