"""Where a module's code comes from: an installed package, or the user's own file, notebook or command line."""

import ast
import linecache
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import distribution, entry_points, packages_distributions
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

from batchicl.aggregators.registry import ENTRY_POINT_GROUP

# The text of each file that defines an aggregator is kept, since the file may be edited while training runs.
_TEXT_AT_IMPORT: WeakKeyDictionary[ModuleType, str] = WeakKeyDictionary()


class NotShareableError(Exception):
    """An aggregator's code cannot go with a save. The message is a clause that says why."""


def is_built_in(module_name: str) -> bool:
    """Tell whether a module is part of batchicl or of Python, so that every receiver has it."""
    package = module_name.partition(".")[0]
    return package == "batchicl" or package in sys.stdlib_module_names


def distribution_of(module_name: str) -> str | None:
    """Return the name of the installed distribution that a module belongs to, or None if there is none."""
    package = module_name.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    for name in _distributions(tuple(sys.path)).get(package, ()):
        installed = distribution(name)
        # A file of the user's may hide a package of the same name. An editable package lies anywhere.
        is_its_file = file is None or Path(file).is_relative_to(str(installed.locate_file("")))
        if is_its_file or installed.read_text("direct_url.json"):
            return name
    return None


def remember_source(module_name: str) -> None:
    """Keep the present text of a module's file, for `statements_of`."""
    module = sys.modules.get(module_name)
    if module and not is_built_in(module_name):
        _TEXT_AT_IMPORT[module] = _read_file(module)


def statements_of(module: ModuleType) -> list[ast.stmt]:
    """Return the statements at a module's top level, in order, with those inside an `if`, a `try` or the like."""
    statements: list[ast.stmt] = []
    for text in _texts_of(module):
        with suppress(SyntaxError, ValueError):  # a notebook's history also has the cells that did not compile
            statements += _top_level(ast.parse(text))
    return statements


def _texts_of(module: ModuleType) -> list[str]:
    """Return the text of a module's file, or the cells that a notebook has run, or the command of `python -c`."""
    if module.__name__ == "__main__":
        if cells := vars(module).get("_ih"):  # IPython's history, with its magics turned into Python
            return list(cells)
        if sys.argv[:1] == ["-c"]:
            return [sys.orig_argv[-len(sys.argv)]]
    return [_TEXT_AT_IMPORT.get(module) or _read_file(module)]


def _read_file(module: ModuleType) -> str:
    file = getattr(module, "__file__", None) or ""
    linecache.checkcache(file)
    return "".join(linecache.getlines(file, vars(module)))


def _top_level(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            yield from _top_level(child)


@lru_cache(maxsize=1)
def _distributions(search_path: tuple[str, ...]) -> Mapping[str, list[str]]:
    """Return the distributions of each top-level package. `search_path` is only the cache's key."""
    found = dict(packages_distributions())
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if entry.dist:
            found.setdefault(entry.module.partition(".")[0], [entry.dist.name])
    found.pop("__main__", None)
    return found
