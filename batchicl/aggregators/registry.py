"""Aggregators by name: ours, those that users register, and those of installed packages."""

import sys
import warnings
from collections.abc import Callable
from functools import lru_cache
from importlib.metadata import entry_points
from typing import Any, TypeVar

GROUP = "batchicl.aggregators"
REGISTRY: dict[str, type[Any]] = {}

AggregatorClass = TypeVar("AggregatorClass", bound=type[Any])


def register(name: str) -> Callable[[AggregatorClass], AggregatorClass]:
    """Give an aggregator a name, so that `aggregator=name` works and models that use it can be saved.

    Args:
        name: One that no other class has.

    Returns:
        A class decorator.

    Example:
        >>> @register("vote")
        ... class Vote(MeanAggregator): ...
    """

    def add(cls: AggregatorClass) -> AggregatorClass:
        # A class may replace its own earlier definition, as when a notebook cell runs again.
        taken = REGISTRY.get(name, cls)
        if name == "auto" or (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
            raise ValueError(f"The aggregator name {name!r} is taken.")
        cls.name = name
        REGISTRY[name] = cls
        return cls

    return add


def known() -> dict[str, type[Any]]:
    """Installed packages' are all imported, whichever is asked for, so no name in a file decides what is."""
    _load_installed(tuple(sys.path))
    return REGISTRY


@lru_cache(maxsize=1)
def _load_installed(search_path: tuple[str, ...]) -> None:
    for entry in entry_points(group=GROUP):
        try:
            found = entry.load()
            if isinstance(found, type) and hasattr(found, "config_class"):
                register(entry.name)(found)
            elif entry.name not in REGISTRY:
                raise ValueError("it is no Aggregator class")
        except Exception as error:  # one broken package must not stop those who do not use it
            warnings.warn(f"Skipping the aggregator {entry.name!r} ({entry.value}): {error!r}", stacklevel=2)
