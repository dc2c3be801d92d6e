"""Files that stay readable as they were, whatever takes their place afterwards."""

import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

# Some systems read at most 2 GB in one call.
_BYTES_A_READ = 2**30


class HeldFiles:
    """This object holds some files of a folder as they were when it was made.

    An open file outlives its name, so holding one costs no memory. Windows would not let another process replace an
    open file, so there the content is kept instead.
    """

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self.folder = folder
        self._names = tuple(names)
        self._held: dict[str, int | bytes] = {}
        self._stats: dict[str, os.stat_result] = {}
        for name in self._names:
            with suppress(OSError), (folder / name).open("rb") as file:  # `read` reports it, if it is ever needed
                self._stats[name] = os.fstat(file.fileno())
                self._held[name] = self._keep_open(file.fileno()) if os.name == "posix" else file.read()

    def __reduce__(self) -> tuple[Any, ...]:
        """An open file cannot be pickled, so a copy holds the files that are in the folder when it is made."""
        return type(self), (self.folder, self._names)

    def __contains__(self, name: str) -> bool:
        return name in self._held

    def read(self, name: str) -> bytes:
        """Return a file's content. Threads and forked processes may call this at once, since it moves no position."""
        held = self._held.get(name)
        if held is None:
            return (self.folder / name).read_bytes()
        if isinstance(held, bytes):
            return held
        size = os.fstat(held).st_size
        starts = range(0, size, _BYTES_A_READ)
        return b"".join(os.pread(held, min(_BYTES_A_READ, size - start), start) for start in starts)

    def is_current(self, name: str) -> bool:
        """Tell whether the name still stands for the file that is held, or still for none."""
        try:
            now = (self.folder / name).stat()
        except OSError:
            return name not in self
        return name in self and os.path.samestat(now, self._stats[name])

    def _keep_open(self, descriptor: int) -> int:
        """Return a copy of a file descriptor, which stays open until this object is collected."""
        own = os.dup(descriptor)
        weakref.finalize(self, os.close, own)
        return own
