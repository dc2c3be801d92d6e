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


@contextmanager
def drafting(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of this one. A failure leaves nothing behind.

    The result has at most the permissions of `mode`.
    """
    draft = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            if path.exists() and (earlier := path.stat().st_mode) & 0o666 & ~mode:
                path.chmod(earlier & mode)
            draft.touch(0o600 if path.exists() else mode)
            yield draft
            put_in_place(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafting(path) as draft:
        draft.write_bytes(content)


@contextmanager
def hold_lock(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Holds a lock file, and then removes it. If another process has it, this waits, or else raises the `refusal`."""
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(path, blocking=refusal is None).acquire()
    except Timeout:
        raise ValueError(refusal) from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes no open file, and there the library does it
                path.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the place in the error of a failed write, which otherwise says only that the disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise
