"""An excerpt of the user's code, which has one class and only the definitions and imports that it needs.

transformers copies the whole file that defines a class. Here that is often a script or a notebook, whose examples,
tokens and training must be neither uploaded nor run by the receiver.
"""

import __future__

import ast
import dis
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import resolve_name
from types import CodeType, ModuleType
from typing import Any

from batchicl.aggregators.sharing.sources import NotShareableError, distribution_of, is_built_in, statements_of
from batchicl.aggregators.sharing.values import check_constant, numbers_as_code, private_value

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# These are the forms of the access tokens of the Hub, of common chat APIs and of GitHub.
_ACCESS_TOKEN = re.compile(r"\b(hf_[A-Za-z0-9]{30}|sk-[\w-]{20}|gh[pousr]_[A-Za-z0-9]{30})")
# By these instructions, code looks up a module-level name while it is being defined, or when it is called.
_LOOKUPS_AT_DEFINITION = ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOOKUPS_AT_CALL = ("LOAD_GLOBAL",)
# A class's body looks these names up by itself, and Python gives the receiver its own values for them.
_SET_BY_PYTHON = ("__name__", "__annotations__", "__conditional_annotations__")


@dataclass(frozen=True)
class Excerpt:
    """An excerpt is the text of a module that stands by itself."""

    source: str
    packages: list[str]
    """The source imports these distributions."""
    originals: dict[str, Any]
    """Each class and function that the source defines has the user's live object here, under its name."""


def excerpt_for(cls: type) -> Excerpt:
    """Return the excerpt that defines a class, or raise `NotShareableError`."""
    if cls.__qualname__ != cls.__name__:
        raise NotShareableError("it is defined inside a function or a class. Define it at the top level")
    module = sys.modules.get(cls.__module__)
    if module is None or cls.__name__ not in vars(module):
        raise _no_source(cls.__name__)
    collector = _Collector()
    collector.add(module, cls.__name__)
    source = collector.source()
    if _ACCESS_TOKEN.search(source):
        raise NotShareableError("it has what looks like an access token. Read that from the environment")
    # A notebook may have defined the name again since the aggregator was made.
    return Excerpt(source, sorted(collector.packages), collector.originals | {cls.__name__: cls})


class _Collector:
    """A collector follows names through the user's own modules, and gathers the code that gives each its value."""

    def __init__(self) -> None:
        self.packages: set[str] = set()
        self.originals: dict[str, Any] = {}
        self._imports: set[str] = set()
        self._blocks: list[str] = []
        self._values: dict[str, Any] = {}
        self._statements: dict[ModuleType, list[ast.stmt]] = {}
        self._postpones_annotations = False

    def source(self) -> str:
        """Return the text of a module with all that has been added."""
        future = ["from __future__ import annotations"] if self._postpones_annotations else []
        imports = sorted(self._imports, key=lambda line: (line.startswith("from"), line))
        return "\n\n\n".join(["\n".join(future + imports), *self._blocks]).lstrip() + "\n"

    def add(self, module: ModuleType, name: str) -> None:
        """Add the code for one of a module's names, with all that this code needs."""
        if name in _SET_BY_PYTHON or name not in vars(module):  # a built-in such as `len` is not there
            return
        value = vars(module)[name]
        if name not in self._values:
            self._values[name] = value
            self._add_binding(module, name, value)
        elif self._values[name] is not value:
            raise NotShareableError(f"it uses two things called {name}, from different files. Rename one")

    def _add_binding(self, module: ModuleType, name: str, value: Any) -> None:
        if module not in self._statements:
            self._statements[module] = statements_of(module)
        statements = self._statements[module]
        if numbers := numbers_as_code(value):
            self._blocks.append(f"{name} = {numbers}")
        elif found := _find_from_import(statements, module, name):
            self._add_from_import(*found, name)
        elif isinstance(value, ModuleType):
            self._add_module(statements, value, name)
        else:
            self._add_last_definition(statements, module, name)

    def _add_from_import(self, origin: ModuleType, original_name: str, name: str) -> None:
        if self._is_installed(origin.__name__):
            alias = "" if name == original_name else f" as {name}"
            self._imports.add(f"from {origin.__name__} import {original_name}{alias}")
        elif name == original_name:
            self._add_binding(origin, name, vars(origin)[name])
        else:
            self.add(origin, original_name)
            self._blocks.append(f"{name} = {original_name}")

    def _add_module(self, statements: list[ast.stmt], imported: ModuleType, name: str) -> None:
        self._require(imported.__name__)
        if name != imported.__name__:
            self._imports.add(f"import {imported.__name__} as {name}")
            return
        self._imports.add(f"import {name}")
        # `import scipy.special` binds only `scipy`, but may be what makes `scipy.special` exist.
        aliases = [alias for statement in statements if isinstance(statement, ast.Import) for alias in statement.names]
        for alias in aliases:
            if not alias.asname and alias.name.startswith(f"{name}.") and alias.name in sys.modules:
                self._imports.add(f"import {alias.name}")

    def _add_last_definition(self, statements: list[ast.stmt], module: ModuleType, name: str) -> None:
        namespace = vars(module)
        statement = next((each for each in reversed(statements) if _binds(each, name)), None)
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            if isinstance(statement.value, ast.Lambda):
                self.originals[name] = namespace[name]
            else:
                check_constant(name, statement.value, namespace)
            code = f"{name} = {ast.unparse(statement.value)}"
        elif statement:
            self.originals[name] = namespace[name]
            code = ast.unparse(statement)  # which drops the comments, and whatever was commented out
        elif callable(namespace[name]):
            raise _no_source(name)
        else:
            raise private_value(name)

        self._postpones_annotations |= namespace.get("annotations") is __future__.annotations
        for imported in _imported_within(code):
            self._require(imported)
        compiled = compile(code, name, "exec", dont_inherit=True)
        for needed in _looked_up(compiled, _LOOKUPS_AT_DEFINITION):
            self.add(module, needed)
        self._blocks.append(code)
        for needed in _looked_up(compiled, _LOOKUPS_AT_CALL):
            self.add(module, needed)

    def _is_installed(self, module_name: str) -> bool:
        """Tell whether a receiver can import this module, and note the distribution that it takes."""
        if is_built_in(module_name):
            return True
        package = distribution_of(module_name)
        if package:
            self.packages.add(package)
        return package is not None

    def _require(self, module_name: str) -> None:
        if not self._is_installed(module_name):
            raise NotShareableError(
                f"it uses the module {module_name}, which is in no installed package. Import the names that it needs "
                f"at the top of the file, with 'from {module_name} import ...'"
            )


def _find_from_import(statements: list[ast.stmt], module: ModuleType, name: str) -> tuple[ModuleType, str] | None:
    """Return the module from which `name` got its present value, and its name there. Return None if there is none."""
    for statement in reversed(statements):
        if not isinstance(statement, ast.ImportFrom) or (statement.level and not module.__package__):
            continue
        origin = sys.modules.get(resolve_name("." * statement.level + (statement.module or ""), module.__package__))
        for alias in statement.names:
            original_name = name if alias.name == "*" else alias.name
            is_bound = (alias.asname or original_name) == name
            if origin and is_bound and getattr(origin, original_name, None) is vars(module)[name]:
                return origin, original_name
    return None


def _binds(statement: ast.stmt, name: str) -> bool:
    """Tell whether a statement defines this name, or assigns a whole expression to it."""
    if isinstance(statement, _DEFINITIONS):
        return statement.name == name
    targets = []
    if isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.AnnAssign) and statement.value:
        targets = [statement.target]
    return any(isinstance(target, ast.Name) and target.id == name for target in targets)


def _imported_within(code: str) -> Iterator[str]:
    """Yield the modules that a definition imports in its body. A relative one starts with its dots."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "")


def _looked_up(code: CodeType, lookups: tuple[str, ...]) -> Iterator[str]:
    """Yield the names that these instructions look up, in the code and in all that it defines."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in lookups:
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _looked_up(instruction.argval, lookups)


def _no_source(name: str) -> NotShareableError:
    return NotShareableError(f"the source of {name} cannot be found. Define it in a file or a notebook's cell")
