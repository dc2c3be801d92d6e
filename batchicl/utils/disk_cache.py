"""The one place on disk for results that derive from users' texts, and could give them away."""

import os
import shutil
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

# A file is deleted this long after it was written, so that users' data does not pile up. It is a rough choice.
KEPT_DAYS = 30
_SECONDS_A_DAY = 86_400


@dataclass(frozen=True)
class DiskCache:
    """The disk cache is the folder `assets/batchicl` in `cache_dir`, or else in the Hugging Face cache."""

    cache_dir: str | os.PathLike[str] | None = None
    enabled: bool = True

    @property
    def root(self) -> Path:
        """The root is the cache's own folder, which may not exist yet."""
        assets = Path(self.cache_dir, "assets") if self.cache_dir else Path(constants.HF_ASSETS_CACHE)
        return assets.expanduser() / "batchicl"

    def open_folder(self, name: str) -> Path | None:
        """Return a folder of the cache that only this user can read, and delete the cache's expired files.

        The result is None if the cache is off, or cannot be written.
        """
        if not self.enabled:
            return None
        folder = self.root / name
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.root.chmod(0o700)
        except OSError as error:
            warnings.warn(f"Nothing is cached, since {folder} cannot be written ({error.strerror}).", stacklevel=2)
            return None
        self._delete_expired()
        return folder

    def _delete_expired(self) -> None:
        oldest_kept = time.time() - KEPT_DAYS * _SECONDS_A_DAY
        for path in self.root.rglob("*"):
            with suppress(OSError):  # Another process may be deleting the same files.
                if path.is_file() and path.stat().st_mtime < oldest_kept:
                    path.unlink()

    def clear(self) -> None:
        """Delete the whole cache."""
        if self.root.exists():
            shutil.rmtree(self.root)
