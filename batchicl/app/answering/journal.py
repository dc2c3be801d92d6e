"""The journal on disk from which an interrupted job resumes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from batchicl.utils.files import hold_lock
from batchicl.utils.hashing import package_digest
from batchicl.utils.log import Log


class Journal:
    """A journal has one record that describes its job, and then one record for each page of rows, in order.

    Its folder also holds the `draft` of the output, until that is complete.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.draft = folder / "draft"
        self.log = Log(folder / "journal.jsonl")
        self.pages = 0

    @classmethod
    @contextmanager
    def open(cls, folder: Path, job: dict[str, Any], restart: bool) -> Iterator["Journal"]:
        """Lock the folder, and resume or start the journal of the `job`.

        The journal is removed once the job is done, or if the job fails with no page done.
        """
        folder.mkdir(mode=0o700, exist_ok=True)  # the draft holds what may be a private file's rows
        journal = cls(folder)
        try:
            with hold_lock(folder / "lock", f"Another process is working in {folder}. Wait, or choose another output."):
                description = {"the version of batchicl": package_digest()} | job
                # It is compared with an earlier run's, so it must be as it would come back from the file.
                journal._resume(json.loads(json.dumps(description)), restart)
                try:
                    yield journal
                    journal.pages = 0
                finally:
                    journal.draft.unlink(missing_ok=True)  # after a full disk, this gives the room back
                    if not journal.pages:
                        journal.log.path.unlink()
        finally:
            with suppress(OSError):  # the folder stays if it has finished pages
                folder.rmdir()

    def append(self, page: dict[str, Any]) -> None:
        """Write one page's answers to disk."""
        self.log.append(page)
        self.pages += 1

    def read(self) -> Iterator[Any]:
        """Yield the finished pages, in order."""
        return islice(self.log, 1, None)

    def _resume(self, job: dict[str, Any], restart: bool) -> None:
        self.pages = 0 if restart else sum(1 for _ in self.read())
        if not self.pages:
            self.log.path.unlink(missing_ok=True)
            self.log.append(job)
        earlier = next(iter(self.log))
        changed = [name for name, value in job.items() if earlier.get(name) != value]
        if changed:
            raise ValueError(
                f"{self.folder} holds an unfinished job, but since then these changed: {', '.join(changed)}. "
                "Change them back to resume it, or add --restart."
            )
