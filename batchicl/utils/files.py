"""Writing files whole, and with the permissions that users expect."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def put_in_place(draft: Path, target: Path) -> None:
    """Renames a finished file. It takes the permissions of any that it replaces."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    if target.exists():
        shutil.copymode(target, draft)
        earlier = target.stat()
        for owner in (-1, earlier.st_uid) if hasattr(os, "chown") else ():
            with suppress(OSError):  # a member may set the group, but only root the owner
                os.chown(draft, owner, earlier.st_gid)
    draft.replace(target)


def write_whole(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            draft.write_bytes(content)
            put_in_place(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the place in the error of a failed write, which otherwise says only that the disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise
