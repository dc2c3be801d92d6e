"""The one place on disk for results that derive from users' texts, and could give them away."""

import os
import shutil
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

KEPT_DAYS = 30


@dataclass(frozen=True)
class DiskCache:
    """It is `assets/batchicl` in `cache_dir`, or else in the Hugging Face cache."""

    cache_dir: str | os.PathLike[str] | None = None
    enabled: bool = True

    @property
    def root(self) -> Path:
        assets = Path(self.cache_dir, "assets") if self.cache_dir else Path(constants.HF_ASSETS_CACHE)
        return assets.expanduser() / "batchicl"

    def open_folder(self, name: str) -> Path | None:
        """One that only this user can read. None if the cache is off, or cannot be written."""
        if not self.enabled:
            return None
        folder = self.root / name
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.root.chmod(0o700)
        except OSError as error:
            warnings.warn(f"Nothing is cached, since {folder} cannot be written ({error.strerror}).", stacklevel=2)
            return None
        for path in self.root.rglob("*"):
            with suppress(OSError):  # another process may be at it too
                if path.is_file() and path.stat().st_mtime < time.time() - KEPT_DAYS * 86_400:
                    path.unlink()
        return folder

    def clear(self) -> None:
        if self.root.exists():
            shutil.rmtree(self.root)
