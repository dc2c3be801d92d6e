"""Which module-level values may go with an aggregator's code.

A script holds its author's texts and tokens in just such values, so only what is plainly a constant is let through.
"""

import ast
import logging
import re
from collections import namedtuple
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, get_origin

import numpy as np
import torch

from batchicl.aggregators.sharing.sources import NotShareableError
from batchicl.protocol import Read

# A value with more items than this is taken for data, such as an embedding. It is a rough choice, not tuned.
MAX_ITEMS = 32
# A setting such as "zero_shot" or "top2" has this form. A sentence, a path, an address or an access token does not.
_WORD = re.compile(r"[a-z][a-z_-]{0,22}\d{0,2}")
# A value that has any text in it stays behind if its name hints at a secret or at the user's data.
_PRIVATE_NAME = re.compile("TOKEN|KEY|SECRET|PASS|PWD|AUTH|CRED|USER|TEXT(?<!CONTEXT)|EXAMPLE|LABEL|QUER|WORD|DATA|ROW")
# The arguments of these calls are the names of things in the code, and so are no texts of the user's.
_NAMING_CALLS = (TypeVar, namedtuple, logging.getLogger)
# These calls read nothing and change nothing, so a receiver may run them.
_PLAIN_CALLS = (*_NAMING_CALLS, partial, frozenset, Read, np.array, torch.tensor, torch.device)
_PLAIN_SYNTAX = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Tuple, ast.List, ast.Dict, ast.Set, ast.Subscript, ast.Call),
    *(ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.keyword, ast.Load),
)


def numbers_as_code(value: Any) -> str | None:
    """Return code for a number, None, or a short tuple or list of them. Return None for any other value.

    The code holds the present value, so whatever computed that value stays behind.
    """
    if type(value) not in (tuple, list):
        return _number_as_code(value)
    items = [_number_as_code(item) for item in value[: MAX_ITEMS + 1]]
    if None in items or len(items) > MAX_ITEMS:
        return None
    joined = "".join(f"{item}, " for item in items).rstrip()
    return f"({joined})" if type(value) is tuple else f"[{joined}]"


def check_constant(name: str, expression: ast.expr, namespace: dict[str, Any]) -> None:
    """Raise `NotShareableError` unless the expression is a plain constant, which still gives the value of `name`."""
    value = namespace[name]
    nodes = list(ast.walk(expression))
    is_plain = False
    with suppress(Exception):  # the names in the expression may stand for anything by now
        is_plain = _is_plain(nodes, value, namespace) and repr(_evaluate(expression, namespace)) == repr(value)
    if not is_plain or not _has_only_settings(name, expression, namespace):
        raise private_value(name)


def private_value(name: str) -> NotShareableError:
    """Return the error for a value that stays behind."""
    return NotShareableError(
        f"it uses the variable {name}, which may hold your texts or secrets. To share that value, make it an option, "
        "a buffer, or a constant in the class's body"
    )


def _number_as_code(value: Any) -> str | None:
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if type(value) is float and not np.isfinite(value):
        return f"float('{value}')"
    return repr(value) if value is None or type(value) in (bool, int, float) else None


def _is_plain(nodes: list[ast.AST], value: Any, namespace: dict[str, Any]) -> bool:
    """Tell whether an expression with these nodes is short, and does no work."""
    if not all(isinstance(node, _PLAIN_SYNTAX) for node in nodes):
        return False
    if sum(isinstance(node, ast.Constant) for node in nodes) > MAX_ITEMS:
        return False
    if any(isinstance(node, ast.Subscript) for node in nodes) and get_origin(value) is None:
        return False  # a type such as `tuple[Tensor, Tensor]` is fine, but `sys.argv[1]` is not
    callees = [node.func for node in nodes if isinstance(node, ast.Call)]
    if any(isinstance(part, ast.Call) for callee in callees for part in ast.walk(callee)):
        return False  # finding out what is called would run that inner call
    return all(_evaluate(callee, namespace) in _PLAIN_CALLS for callee in callees)


def _has_only_settings(name: str, expression: ast.expr, namespace: dict[str, Any]) -> bool:
    """Tell whether every text in a plain expression is a one-word setting."""
    if isinstance(expression, ast.Call) and _evaluate(expression.func, namespace) in _NAMING_CALLS:
        return True
    nodes = list(ast.walk(expression))
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)]
    if not texts:
        return True
    value = namespace[name]
    is_named_as_constant = name.isupper() or isinstance(value, torch.device) or get_origin(value) is not None
    if not is_named_as_constant or _PRIVATE_NAME.search(name.upper()) or isinstance(value, list | np.ndarray):
        return False
    return all(isinstance(text, str) and _WORD.fullmatch(text) for text in texts)


def _evaluate(expression: ast.expr, namespace: dict[str, Any]) -> Any:
    return eval(ast.unparse(expression), dict(namespace))
