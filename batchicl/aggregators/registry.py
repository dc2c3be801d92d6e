"""The registry, which maps names to aggregator classes: batchicl's own, the user's, and those of installed packages."""

import sys
import warnings
from collections.abc import Callable
from functools import lru_cache
from importlib.metadata import entry_points
from typing import Any, TypeVar

ENTRY_POINT_GROUP = "batchicl.aggregators"
# The name of a module that came with a save starts with this. Its classes never enter the registry.
REMOTE_PREFIX = "batchicl_remote_"
REGISTRY: dict[str, type[Any]] = {}

AggregatorClass = TypeVar("AggregatorClass", bound=type[Any])


def register(name: str) -> Callable[[AggregatorClass], AggregatorClass]:
    """Give an aggregator a name, so that `aggregator=name` works. Saves refer to the class by that name.

    Args:
        name: A name that no other class has.

    Returns:
        A class decorator.

    Example:
        >>> @register("vote")
        ... class Vote(MeanAggregator): ...
    """

    def add(cls: AggregatorClass) -> AggregatorClass:
        if cls.__module__.startswith(REMOTE_PREFIX):
            cls.name = name
            return cls
        # A class may replace its own earlier definition, as when a notebook cell runs again.
        holder = REGISTRY.get(name, cls)
        is_same_class = (holder.__module__, holder.__qualname__) == (cls.__module__, cls.__qualname__)
        if name == "auto" or not is_same_class:
            raise ValueError(f"The aggregator name {name!r} is taken.")
        cls.name = name
        REGISTRY[name] = cls
        return cls

    return add


def own_name(cls: type[Any]) -> str:
    """Return a class's registered name, or else its name in Python. It never goes by its parent's name."""
    return vars(cls).get("name", cls.__name__)


def ensure_name(cls: type[Any]) -> str:
    """Return a class's own name, after registering it under that name if it has none yet."""
    name = own_name(cls)
    holder = known().get(name, cls)
    is_taken = (holder.__module__, holder.__qualname__) != (cls.__module__, cls.__qualname__)
    if is_taken and not cls.__module__.startswith(REMOTE_PREFIX):
        raise ValueError(f"The aggregator name {name!r} is taken. Give {cls.__name__} another with @register('...').")
    if "name" not in vars(cls) or name not in REGISTRY:
        register(name)(cls)
    return name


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
