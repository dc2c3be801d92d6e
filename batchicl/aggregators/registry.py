"""The registry, which maps names to aggregator classes: batchicl's own, the user's, and those of installed packages."""

import sys
import warnings
from collections.abc import Callable
from functools import lru_cache
from importlib.metadata import entry_points
from typing import Any, TypeVar

ENTRY_POINT_GROUP = "batchicl.aggregators"
REGISTRY: dict[str, type[Any]] = {}

AggregatorClass = TypeVar("AggregatorClass", bound=type[Any])


def register(name: str) -> Callable[[AggregatorClass], AggregatorClass]:
    """Give an aggregator a name, so that `aggregator=name` works and models that use it can be saved.

    Args:
        name: A name that no other class has.

    Returns:
        A class decorator.

    Example:
        >>> @register("vote")
        ... class Vote(MeanAggregator): ...
    """

    def add(cls: AggregatorClass) -> AggregatorClass:
        # A class may replace its own earlier definition, as when a notebook cell runs again.
        holder = REGISTRY.get(name, cls)
        is_same_class = (holder.__module__, holder.__qualname__) == (cls.__module__, cls.__qualname__)
        if name == "auto" or not is_same_class:
            raise ValueError(f"The aggregator name {name!r} is taken.")
        cls.name = name
        REGISTRY[name] = cls
        return cls

    return add


def known() -> dict[str, type[Any]]:
    """Return every aggregator class by its name.

    All installed packages' aggregators are imported first, whichever is wanted, so that a name in a saved file never
    decides what is imported.
    """
    _load_installed(tuple(sys.path))
    return REGISTRY


def names() -> list[str]:
    """Return every name that `aggregator=` takes. An aggregator with a `context` option also goes by `name:context`."""
    found = ["auto", *known()]
    for name, cls in known().items():
        if hasattr(cls.config_class, "context"):
            found += [f"{name}:{context}" for context in cls.contexts]
    return found


@lru_cache(maxsize=1)
def _load_installed(search_path: tuple[str, ...]) -> None:
    """Register the classes that entry points name. `search_path` is only the cache's key, so a new path is searched."""
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            found = entry.load()
            if isinstance(found, type) and hasattr(found, "config_class"):
                register(entry.name)(found)
            elif entry.name not in REGISTRY:
                raise ValueError("it is no Aggregator class")
        except Exception as error:  # one broken package must not stop users who do not need it
            warnings.warn(f"Skipping the aggregator {entry.name!r} ({entry.value}): {error!r}", stacklevel=2)
