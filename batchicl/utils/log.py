"""An append-only file of JSON lines, from which work resumes after a kill."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchicl.utils.files import writing


@dataclass(frozen=True)
class Log:
    """A log is a file of JSON records, one on each line. Iterating over it reads them."""

    path: Path

    def append(self, record: Any) -> None:
        """Add a record to the log. The record is on disk when this returns."""
        with writing(self.path), self.path.open("ab") as file:
            file.write(b"\n" + json.dumps(record).encode())  # the break comes first, to end any torn line
            file.flush()
            os.fsync(file.fileno())

    def __iter__(self) -> Iterator[Any]:
        """Yield the records that were written whole. Each is an object, so no part of a record passes for JSON."""
        if self.path.exists():
            with self.path.open("rb") as file:
                for line in file:
                    with suppress(ValueError):
                        yield json.loads(line)
