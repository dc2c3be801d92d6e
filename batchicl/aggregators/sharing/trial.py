"""A trial of an excerpt before it is saved, which shows that it loads and that it is the code that the user runs.

The two can differ after a file was edited, a cell failed, or a class was changed from outside.
"""

import dis
import inspect
import sys
from collections.abc import Collection
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any
from uuid import uuid4

import numpy as np
import torch

from batchicl.aggregators.registry import REMOTE_PREFIX
from batchicl.aggregators.sharing.excerpt import Excerpt
from batchicl.aggregators.sharing.loading import run_as_module
from batchicl.aggregators.sharing.sources import NotShareableError

# Only these instructions are compared. The others depend on the layout of the lines and on the code around them.
_COMPARED = {*dis.hasconst, *dis.hasname, *dis.hascompare, dis.opmap["BINARY_OP"], dis.opmap.get("LOAD_SMALL_INT")}


def check_excerpt(excerpt: Excerpt) -> None:
    """Raise `NotShareableError` unless the excerpt runs by itself, and defines what the user's live objects are."""
    try:
        with torch.random.fork_rng(devices=[]):
            module = run_as_module(excerpt.source, f"{REMOTE_PREFIX}trial_{uuid4().hex}")
    except Exception as error:
        raise NotShareableError(f"it does not run apart from the code around it ({error!r})") from error
    del sys.modules[module.__name__]

    own_modules = {module.__name__, *(getattr(each, "__module__", "") for each in excerpt.originals.values())}
    for name, original in excerpt.originals.items():
        if _outline(original, own_modules) != _outline(getattr(module, name), own_modules):
            raise NotShareableError(
                f"the source of {name} is not what is running, as one of them has changed. Run its definition again, "
                "and give this aggregator's state_dict to a new one"
            )


def _outline(value: Any, own_modules: Collection[str], within: tuple[type, ...] = ()) -> Any:
    """Return what two runs of the same definition have in common. `within` are the classes being outlined."""
    if isinstance(value, type):
        if value.__module__ not in own_modules or value in within:
            return value.__qualname__
        return _outline([value.__bases__, _stated_members(value)], own_modules, (*within, value))
    if isinstance(value, property):
        value = [value.fget, value.fset]
    elif isinstance(value, cached_property):
        value = value.func
    elif callable(value) or isinstance(value, classmethod):
        value = inspect.unwrap(value)

    if isinstance(value, FunctionType):
        return _operands(value.__code__), _outline([value.__defaults__, value.__kwdefaults__], own_modules, within)
    if isinstance(value, dict):
        return {str(key): _outline(item, own_modules, within) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_outline(item, own_modules, within) for item in value]
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return repr(value.tolist())
    return repr(value) if isinstance(value, int | float | str | bytes) else type(value).__name__


def _stated_members(cls: type) -> dict[str, Any]:
    """Return a class's own methods and attributes, without those that Python or `register` has set."""
    return {
        name: member
        for name, member in vars(cls).items()
        if name != "name" and (isinstance(member, FunctionType) or not name.startswith("__"))
    }


def _operands(code: CodeType) -> frozenset[Any]:
    """Return the constants, names and operators of some code, and of all that it defines."""
    found: set[Any] = set()
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            found |= _operands(instruction.argval)
        elif instruction.opcode in _COMPARED:
            found.add(instruction.argrepr if instruction.opname == "BINARY_OP" else (instruction.argval,))
    return frozenset(found)
