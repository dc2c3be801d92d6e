"""Progress bars that appear only when the work turns out to be long."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm.auto import tqdm

SECONDS_BEFORE_SHOWING = 2.0
_ALLOWED = ContextVar("bars", default=True)


def progress_bar(total: int, description: str, unit: str, *, enabled: bool, leave: bool = True) -> tqdm:
    return tqdm(
        total=total,
        desc=description,
        unit=unit,
        disable=not (enabled and _ALLOWED.get()),
        leave=leave,
        delay=SECONDS_BEFORE_SHOWING,
    )


@contextmanager
def no_bars() -> Iterator[None]:
    before = _ALLOWED.set(False)
    try:
        yield
    finally:
        _ALLOWED.reset(before)
