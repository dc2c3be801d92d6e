"""From the caller's choice to an aggregator.

A choice is an instance, "auto", "name", "name:context" or "module:Class".
"""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from batchicl.aggregators.base import Aggregator
from batchicl.aggregators.registry import ensure_name, known, names
from batchicl.task.kinds import TaskKind


def resolve(choice: str | Aggregator, kind: TaskKind, extras: Sequence[str] = ()) -> Aggregator:
    """Return the chosen aggregator, or raise if it cannot serve this kind of task with these `Task.extras`."""
    check_choice(choice)
    if isinstance(choice, Aggregator):
        aggregator = choice
    else:
        aggregator = build_named(kind.aggregator if choice == "auto" else choice)
    if kind.name not in aggregator.kinds:
        raise ValueError(f"{type(aggregator).__name__} supports {' and '.join(aggregator.kinds)}, not {kind}.")
    refused = [name for name in extras if name not in ("prior", *aggregator.extras)]
    if refused:
        raise ValueError(f"{type(aggregator).__name__} does not support {refused[0]}. The reader does.")
    return aggregator


def check_choice(choice: str | Aggregator) -> None:
    """Raise an error unless the choice is an aggregator or names one."""
    if not isinstance(choice, Aggregator) and import_choice(choice) not in names():
        raise ValueError(f"Unknown aggregator {choice!r}. Pass an Aggregator, 'module:Class' or one of {names()}.")


def rows_that_trained(*choices: str | Aggregator) -> frozenset[str]:
    """Return the digests of the rows that any of the choices was trained on. A name stands for shipped weights."""
    return frozenset().union(*(choice.trained_rows for choice in choices if isinstance(choice, Aggregator)))


def build_named(choice: str) -> Aggregator:
    """Return the default instance for a choice of "name", "name:context" or "module:Class"."""
    name, _, context = import_choice(choice).partition(":")
    aggregator: Aggregator = known()[name].default()
    return aggregator.with_options(context=context) if context else aggregator


def import_choice(choice: str) -> str:
    """Import and register a choice of the form "module:Class", and return its name. Return any other choice as it is.

    This runs code, so it must never be given a name from a saved file.
    """
    module, _, attribute = str(choice).partition(":")
    if not attribute or module in known():
        return choice
    is_in_working_folder = Path(module.partition(".")[0] + ".py").exists()
    if is_in_working_folder and os.getcwd() not in sys.path:  # `python -m` would look there too
        sys.path.append(os.getcwd())
    try:
        cls = getattr(import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot import the aggregator {choice!r}: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, Aggregator)):
        raise ValueError(f"{choice} is no subclass of Aggregator.")
    return ensure_name(cls)
