"""Where a model's files are: a folder, or a repo on the Hub, for which the cache stands in while it is unreachable."""

import os
import re
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from pydantic import Field, model_validator

from batchicl.utils.held_files import HeldFiles
from batchicl.utils.records import Record

CONFIG = "batchicl_config.json"
LM_CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
WEIGHTS, ADAPTER_WEIGHTS = "batchicl_aggregator.safetensors", "adapter_model.safetensors"
SECONDS_FOR_THE_HUB = 3
LOADER_KEYWORDS = ("revision", "subfolder", "token", "cache_dir", "local_files_only")


class ModelRecord(Record):
    """Names a base model or an encoder."""

    name: str
    revision: str | None
    subfolder: str | None = None
    architecture: str | None = None
    sketches: tuple[Annotated[list[float], Field(min_length=8, max_length=8)] | None, ...] | None = None
    """A few numbers from its weights, which tell it from another model of that architecture."""

    @model_validator(mode="after")
    def _has_both_sketches(self) -> Self:
        if self.architecture and len(self.sketches or ()) != 2:
            raise ValueError("it needs two sketches")
        return self


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)) and not os.path.exists(name)


@dataclass(frozen=True)
class Location:
    """The `LOADER_KEYWORDS` among its fields are those of transformers' `from_pretrained`."""

    name: str
    revision: str | None = None
    subfolder: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    held: HeldFiles | None = field(default=None, repr=False, compare=False)
    """The files of a folder's save, once that has been found. They pin a folder, as a commit pins a repo."""

    def __str__(self) -> str:
        return f"{self.name}/{self.subfolder}" if self.subfolder else self.name

    def other(self, name: str, revision: str | None = None, subfolder: str | None = None) -> "Location":
        """Another model, reached in the same way."""
        return replace(self, name=name, revision=revision, subfolder=subfolder, held=None).resolve()

    def resolve(self) -> "Location":
        """Asks the Hub once, and turns to the cache if it fails. The libraries would retry for every file."""
        if self.local_files_only or self._snapshot() is None:
            return self
        try:
            url = hf_hub_url(self.name, CONFIG, subfolder=self.subfolder, revision=self.revision)
            get_hf_file_metadata(url, token=self.token, timeout=SECONDS_FOR_THE_HUB)
        except errors.OfflineModeIsEnabled:
            return replace(self, local_files_only=True)
        except errors.HfHubHTTPError as error:
            # After a passing fault, the cache will do only if it knows whether this is a saved model.
            unknown = self._cached(CONFIG) is None and not isinstance(error, errors.RepositoryNotFoundError)
            if unknown or error.response.status_code == 404:
                return self
            cause = f"status {error.response.status_code}"
        except Exception as error:  # of whichever HTTP library this huggingface_hub uses
            cause = type(error).__name__
        else:
            return self
        warnings.warn(f"The Hub cannot be reached ({cause}), so {self} is loaded from the cache.", stacklevel=2)
        return replace(self, local_files_only=True)

    @property
    def folder(self) -> Path | None:
        """Where the files are, unless the Hub is to be asked for them."""
        if self.held:
            return self.held.folder
        if os.path.isdir(self.name):
            return Path(self.name, self.subfolder or "")
        return self._snapshot() if self.local_files_only else None

    def file(self, name: str) -> Path | None:
        """None only if there is no such file. Any other failure is an error."""
        if folder := self.folder:
            return folder / name if name in (self.held or ()) or (folder / name).exists() else None
        if not is_hub_name(self.name):
            raise FileNotFoundError(f"There is no folder {self.name!r}, and that is no name for a model on the Hub.")
        try:
            return Path(hf_hub_download(self.name, name, **self.for_loaders()[1]))
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            if isinstance(cause, errors.RepositoryNotFoundError):
                reason = "it is no folder, and the Hub has no such model, or only a private or gated one"
            elif isinstance(cause, errors.RevisionNotFoundError):
                reason = f"it has no revision {self.revision!r}"
            elif not isinstance(cause, errors.HfHubHTTPError):
                reason = "it is not in the cache, and the Hub cannot be reached or may not be asked"
            elif (status := cause.response.status_code) == 404:
                return None
            else:
                reason = f"the Hub answered {status} for {name}. Try again later"
            raise OSError(f"Cannot load {self}: {reason}.") from error

    def read(self, path: Path) -> bytes:
        """Return the content of what `file` has found, which for a held file may no longer be at that path."""
        return self.held.read(path.name) if self.held else path.read_bytes()

    def for_loaders(self) -> tuple[str, dict[str, Any]]:
        """A name and keywords. A folder goes by its path, since loaders call the Hub despite `local_files_only`."""
        keywords = {name: value for name in LOADER_KEYWORDS if (value := getattr(self, name)) is not None}
        if self.folder is None:
            return self.name, keywords
        return str(self.folder), {name: value for name, value in keywords.items() if name != "subfolder"}

    def pinned(self) -> "Location":
        """At the commit that `revision` stood for when it was last downloaded."""
        snapshot = self._snapshot()
        return replace(self, revision=snapshot.parts[-1 - len(Path(self.subfolder or "").parts)]) if snapshot else self

    def record(self) -> ModelRecord:
        """How a saved model names it."""
        if os.path.isdir(self.name):
            return ModelRecord(name=os.path.abspath(str(self)), revision=None)
        return ModelRecord(name=self.name, revision=self.pinned().revision, subfolder=self.subfolder)

    def _snapshot(self) -> Path | None:
        found = (self._cached(name) for name in (CONFIG, LM_CONFIG, ADAPTER_CONFIG, "modules.json"))
        return next((Path(path).parent for path in found if isinstance(path, str)), None)

    def _cached(self, name: str) -> Any:
        """A path; None if the cache does not know; or else a mark that the repo has no such file."""
        if not is_hub_name(self.name):
            return None
        path = Path(self.subfolder or "", name).as_posix()
        return try_to_load_from_cache(self.name, path, Path(self.cache_dir) if self.cache_dir else None, self.revision)
