"""Where a model's files are: a folder, or a repo on the Hub, for which the cache stands in while it is unreachable."""

import os
import re
import warnings
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path
from typing import Annotated, Any, Self

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from pydantic import Field, model_validator

from batchicl.utils.held_files import HeldFiles
from batchicl.utils.records import Record

CONFIG = "batchicl_config.json"
WEIGHTS = "batchicl_aggregator.safetensors"
LM_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_ENCODER_CONFIG = "modules.json"

# A cached model waits this long for the Hub's answer before it is loaded from the cache. It is a rough choice.
SECONDS_FOR_THE_HUB = 3
# These fields of a `Location` are keywords of transformers' `from_pretrained`.
LOADER_KEYWORDS = ("revision", "subfolder", "token", "cache_dir", "local_files_only")


class ModelRecord(Record):
    """A save names its base model, or its encoder, by this record."""

    name: str
    revision: str | None
    subfolder: str | None = None
    architecture: str | None = None
    sketches: tuple[Annotated[list[float], Field(min_length=8, max_length=8)] | None, ...] | None = None
    """The sketches are a few numbers from the model's weights, which tell it from others of its architecture."""

    @model_validator(mode="after")
    def _has_both_sketches(self) -> Self:
        if self.architecture and len(self.sketches or ()) != 2:
            raise ValueError("it needs two sketches")
        return self


def is_hub_name(name: str) -> bool:
    """Tell whether a name has the form of a repo on the Hub, and is no local path."""
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)) and not os.path.exists(name)


@dataclass(frozen=True)
class Location:
    """A location names a model's folder or repo, and says how to reach it."""

    name: str
    revision: str | None = None
    subfolder: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    trust_remote_code: bool = field(default=False, compare=False)
    """Whoever named this location allows an aggregator's code in it to run."""
    held: HeldFiles | None = field(default=None, repr=False, compare=False)
    """A folder's save has its files held here once it is found. They pin a folder, as a commit pins a repo."""

    def __str__(self) -> str:
        return f"{self.name}/{self.subfolder}" if self.subfolder else self.name

    def other(self, name: str, revision: str | None = None, subfolder: str | None = None) -> "Location":
        """Return the resolved location of another model, which is reached with the same token and cache."""
        elsewhere = replace(self, name=name, revision=revision, subfolder=subfolder, held=None, trust_remote_code=False)
        return elsewhere.resolve()

    def resolve(self) -> "Location":
        """Ask the Hub once about a cached model, and return a location that uses only the cache if the Hub fails.

        Left to themselves, the libraries would retry for every file.
        """
        if self.local_files_only or self._snapshot() is None:
            return self
        try:
            url = hf_hub_url(self.name, CONFIG, subfolder=self.subfolder, revision=self.revision)
            get_hf_file_metadata(url, token=self.token, timeout=SECONDS_FOR_THE_HUB)
        except errors.OfflineModeIsEnabled:
            return replace(self, local_files_only=True)
        except errors.HfHubHTTPError as error:
            # After a passing fault, the cache will do only if it knows whether this is a saved model.
            is_unknown = self._cached(CONFIG) is None and not isinstance(error, errors.RepositoryNotFoundError)
            if is_unknown or error.response.status_code == HTTPStatus.NOT_FOUND:
                return self
            cause = f"status {error.response.status_code}"
        except Exception as error:  # Its type depends on the HTTP library that huggingface_hub uses.
            cause = type(error).__name__
        else:
            return self
        warnings.warn(f"The Hub cannot be reached ({cause}), so {self} is loaded from the cache.", stacklevel=2)
        return replace(self, local_files_only=True)

    @property
    def folder(self) -> Path | None:
        """The model's files are in this folder. It is None if the Hub is to be asked for them."""
        if self.held:
            return self.held.folder
        if os.path.isdir(self.name):
            return Path(self.name, self.subfolder or "")
        return self._snapshot() if self.local_files_only else None

    def file(self, name: str) -> Path | None:
        """Return the path of one of the model's files, and download the file if need be.

        The result is None only if there is no such file. Any other failure is an error.
        """
        folder = self.folder
        if folder is None:
            return self._download(name)
        is_held = self.held is not None and name in self.held
        return folder / name if is_held or (folder / name).exists() else None

    def address(self, name: str) -> str:
        """Return the path or URL at which a person can read one of the model's files."""
        if folder := self.folder:
            return str(folder / name)
        return hf_hub_url(self.name, name, subfolder=self.subfolder, revision=self.revision)

    def _download(self, name: str) -> Path | None:
        if not is_hub_name(self.name):
            raise FileNotFoundError(f"There is no folder {self.name!r}, and that is no name for a model on the Hub.")
        _, keywords = self.for_loaders()
        try:
            return Path(hf_hub_download(self.name, name, **keywords))
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            if isinstance(cause, errors.RepositoryNotFoundError):
                reason = "it is no folder, and the Hub has no such model, or only a private or gated one"
            elif isinstance(cause, errors.RevisionNotFoundError):
                reason = f"it has no revision {self.revision!r}"
            elif not isinstance(cause, errors.HfHubHTTPError):
                reason = "it is not in the cache, and the Hub cannot be reached or may not be asked"
            elif cause.response.status_code == HTTPStatus.NOT_FOUND:
                return None
            else:
                reason = f"the Hub answered {cause.response.status_code} for {name}. Try again later"
            raise OSError(f"Cannot load {self}: {reason}.") from error

    def read(self, path: Path) -> bytes:
        """Return the content of what `file` has found, which for a held file may no longer be at that path."""
        return self.held.read(path.name) if self.held else path.read_bytes()

    def for_loaders(self) -> tuple[str, dict[str, Any]]:
        """Return the name and the keywords to pass to a library's `from_pretrained`.

        A known folder goes by its path, since loaders call the Hub despite `local_files_only`.
        """
        keywords = {name: getattr(self, name) for name in LOADER_KEYWORDS if getattr(self, name) is not None}
        folder = self.folder
        if folder is None:
            return self.name, keywords
        keywords.pop("subfolder", None)  # The folder's path includes it.
        return str(folder), keywords

    def pinned(self) -> "Location":
        """Return the location at the commit that `revision` stood for when the model was last downloaded."""
        snapshot = self._snapshot()
        if snapshot is None:
            return self
        # The cache keeps a repo's files under snapshots/COMMIT/SUBFOLDER.
        subfolder_depth = len(Path(self.subfolder or "").parts)
        return replace(self, revision=snapshot.parts[-1 - subfolder_depth])

    def record(self) -> ModelRecord:
        """Return the record by which a saved model names this location."""
        if os.path.isdir(self.name):
            return ModelRecord(name=os.path.abspath(str(self)), revision=None)
        return ModelRecord(name=self.name, revision=self.pinned().revision, subfolder=self.subfolder)

    def _snapshot(self) -> Path | None:
        """Return the model's folder in the Hugging Face cache, or None if none of its config files is there."""
        found = (self._cached(name) for name in (CONFIG, LM_CONFIG, ADAPTER_CONFIG, _ENCODER_CONFIG))
        return next((Path(path).parent for path in found if isinstance(path, str)), None)

    def _cached(self, name: str) -> Any:
        """Return a file's path in the cache, None if the cache does not know, or a mark that the repo lacks it."""
        if not is_hub_name(self.name):
            return None
        path = Path(self.subfolder or "", name).as_posix()
        return try_to_load_from_cache(self.name, path, Path(self.cache_dir) if self.cache_dir else None, self.revision)
