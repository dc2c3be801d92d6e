"""Aggregators by name: ours, those that users register, and those of installed packages."""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib.metadata import entry_points
from typing import TypeVar

from batchicl.aggregators.base import Aggregator
from batchicl.protocol import Kind
from batchicl.task.kinds import KINDS

GROUP = "batchicl.aggregators"
REGISTRY: dict[str, type[Aggregator]] = {}

AggregatorClass = TypeVar("AggregatorClass", bound=type[Aggregator])


def register(name: str) -> Callable[[AggregatorClass], AggregatorClass]:
    """A class decorator that makes `aggregator=name` work."""

    def add(cls: AggregatorClass) -> AggregatorClass:
        # A class may replace its own earlier definition, as when a notebook cell runs again.
        taken = REGISTRY.get(name, cls)
        if name == "auto" or (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"The aggregator name {name!r} is taken.")
        cls.name = name
        REGISTRY[name] = cls
        return cls

    return add


def known() -> dict[str, type[Aggregator]]:
    """Installed packages' are all imported, whichever is asked for, so no name in a file decides what is."""
    _load_installed(tuple(sys.path))
    return REGISTRY


def check_choice(choice: str | Aggregator) -> None:
    names = ["auto", *known()]
    if not isinstance(choice, Aggregator) and choice not in names:
        raise ValueError(f"Unknown aggregator {choice!r}. Pass an Aggregator instance or one of {names}.")


def resolve(choice: str | Aggregator, kind: Kind, extras: Sequence[str] = ()) -> Aggregator:
    check_choice(choice)
    if isinstance(choice, str):
        choice = REGISTRY[KINDS[kind].aggregator if choice == "auto" else choice].default()
    if kind not in choice.kinds:
        raise ValueError(f"{type(choice).__name__} supports {' and '.join(choice.kinds)}, not {kind}.")
    if refused := [name for name in extras if name not in choice.extras]:
        raise ValueError(f"{type(choice).__name__} does not support {refused[0]}. The reader does.")
    return choice


def check_assesses(aggregator: Aggregator, what: str) -> None:
    if "off_topic" not in aggregator.extras:
        raise ValueError(f"{type(aggregator).__name__} does not support {what}. The reader does.")


@lru_cache(maxsize=1)
def _load_installed(search_path: tuple[str, ...]) -> None:
    for entry in entry_points(group=GROUP):
        try:
            found = entry.load()
            if isinstance(found, type) and issubclass(found, Aggregator):
                register(entry.name)(found)
            elif entry.name not in REGISTRY:
                raise ValueError("it is no Aggregator class")
        except Exception as error:  # one broken package must not stop those who do not use it
            warnings.warn(f"Skipping the aggregator {entry.name!r} ({entry.value}): {error!r}", stacklevel=2)
