"""Progress bars that appear only when the work turns out to be long."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm.auto import tqdm

# Work that ends within this time shows no bar. It is a rough choice of a wait that needs no explaining.
SECONDS_BEFORE_SHOWING = 2.0

# This is false within `no_bars`.
_ALLOWED = ContextVar("bars", default=True)
# This is the bar of the work in progress, if it has one.
_SHOWING: ContextVar[tqdm | None] = ContextVar("bar", default=None)


class _Within:
    """Work within other work shows as a note on the outer bar, so that there is only ever one bar."""

    def __init__(self, outer: tqdm, total: int, description: str) -> None:
        self._outer = outer
        self._total = total
        self._description = description
        self._done = 0

    def update(self, count: int = 1) -> None:
        self._done += count
        note = f"{self._description.lower()} {self._done}/{self._total}" if self._done < self._total else ""
        self._outer.set_postfix_str(note, refresh=False)
        self._outer.update(0)


@contextmanager
def progress_bar(total: int, description: str, unit: str, *, enabled: bool, leave: bool = True) -> Iterator[Any]:
    """Yield a bar whose `update(count)` reports progress towards `total`. Within another bar, it is a note on that."""
    enabled = enabled and _ALLOWED.get()
    outer = _SHOWING.get()
    if enabled and outer is not None:
        yield _Within(outer, total, description)
        return
    settings = {
        "unit": unit,
        "disable": not enabled,
        "leave": leave,
        "delay": SECONDS_BEFORE_SHOWING,
        "miniters": 0,
        "smoothing": 0,
    }
    with tqdm(total=total, desc=description, **settings) as bar:
        before = _SHOWING.set(bar if enabled else outer)
        try:
            yield bar
        finally:
            _SHOWING.reset(before)


@contextmanager
def no_bars() -> Iterator[None]:
    """Hide all progress bars within this context."""
    before = _ALLOWED.set(False)
    try:
        yield
    finally:
        _ALLOWED.reset(before)
