"""Writing files whole, and with the permissions that users expect."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_READ_WRITE_FOR_ALL = 0o666
_READ_WRITE_FOR_OWNER = 0o600
_SAME_OWNER = -1  # `os.chown` then leaves the owner as it is.


def put_in_place(draft: Path, target: Path) -> None:
    """Rename a finished draft to `target`, with the permissions and, if possible, the owner of any file it replaces."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    if target.exists():
        shutil.copymode(target, draft)
        _copy_owner(target, draft)
    draft.replace(target)


def _copy_owner(source: Path, draft: Path) -> None:
    if not hasattr(os, "chown"):
        return
    status = source.stat()
    # A member may set the group, but only root the owner, so the group is first tried alone.
    for owner in (_SAME_OWNER, status.st_uid):
        with suppress(OSError):
            os.chown(draft, owner, status.st_gid)


@contextmanager
def drafting(path: Path, mode: int = _READ_WRITE_FOR_ALL) -> Iterator[Path]:
    """Yield a draft to write, which then takes the place of the file at `path`. A failure leaves no draft behind.

    The result has at most the permissions of `mode`.
    """
    draft = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            if path.exists():
                _restrict_permissions(path, mode)
                draft.touch(_READ_WRITE_FOR_OWNER)  # It stays private until it takes the old file's permissions.
            else:
                draft.touch(mode)
            yield draft
            put_in_place(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _restrict_permissions(path: Path, mode: int) -> None:
    """Limit a file's permissions to `mode`, if they allow any more reading or writing than that."""
    current = path.stat().st_mode
    if current & _READ_WRITE_FOR_ALL & ~mode:
        path.chmod(current & mode)


def write_whole(path: Path, content: bytes) -> None:
    """Write a file, and make its folder if need be. A reader sees either the old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafting(path) as draft:
        draft.write_bytes(content)


@contextmanager
def hold_lock(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Hold a lock file, and then remove it. If another process holds it, wait, or raise the `refusal` if given."""
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(path, blocking=refusal is None).acquire()
    except Timeout:
        raise ValueError(refusal) from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes no open file. There, filelock removes it later.
                path.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Add the path to the error of a failed write, which otherwise says only that the disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(path)
        raise
