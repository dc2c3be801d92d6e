"""The finished part of a job, on disk. The output is made from it only at the end."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from batchicl.utils.hashing import package_digest


class Journal:
    """A line of JSON that describes the job, then one for each page of rows, in order."""

    def __init__(self, folder: Path, job: dict[str, Any], restart: bool) -> None:
        self.folder, self.path, self.draft = folder, folder / "journal.jsonl", folder / "draft"
        self._job, self._restart = json.loads(json.dumps({"the version of batchicl": package_digest()} | job)), restart
        self._lock = FileLock(folder / "lock", blocking=False)
        self.pages = 0

    def __enter__(self) -> Self:
        self.folder.mkdir(mode=0o700, exist_ok=True)  # the draft holds what may be a private file's rows
        try:
            self._lock.acquire()
        except Timeout:
            raise ValueError(f"Another process is working in {self.folder}. Wait, or choose another output.") from None
        try:
            self._recover()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: Any) -> None:
        self.draft.unlink(missing_ok=True)  # after a full disk, this gives the room back
        self._lock.release()
        if failure is None or not self.pages:
            self.path.unlink()
            Path(self._lock.lock_file).unlink(missing_ok=True)
            with suppress(OSError):  # it holds something of the user's
                self.folder.rmdir()

    def append(self, page: Any) -> None:
        self._write(page)
        self.pages += 1

    def read(self) -> Iterator[Any]:
        with self.path.open("rb") as file:
            file.readline()
            yield from map(json.loads, file)

    def _write(self, record: Any) -> None:
        with self.path.open("ab") as file:
            file.write(json.dumps(record).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def _recover(self) -> None:
        """Keeps all up to the first torn line."""
        self.path.touch()
        lines, size, earlier = 0, 0, None
        with self.path.open("rb") as file:
            for line in () if self._restart else file:
                try:
                    record = json.loads(line if line.endswith(b"\n") else b"")
                except ValueError:
                    break
                lines, size, earlier = lines + 1, size + len(line), earlier or record
        if (
            earlier
            and lines > 1
            and (changed := [name for name, value in self._job.items() if earlier.get(name) != value])
        ):
            raise ValueError(
                f"{self.folder} holds an unfinished job, but since then these changed: {', '.join(changed)}. "
                "Change them back to resume it, or add --restart."
            )
        self.pages = max(0, lines - 1)
        os.truncate(self.path, size if self.pages else 0)
        if not self.pages:
            self._write(self._job)
