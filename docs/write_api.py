"""The script that prints the API reference, api.md, from the package's docstrings. `make docs` runs it."""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import ModuleType
from typing import Any

from batchicl import AutoBatchICL, protocol
from batchicl.aggregators import Aggregator
from batchicl.lm_latents import LatentCalls
from batchicl.lm_model import LMModel
from batchicl.options import LoadOptions
from batchicl.prediction.model import Model

MODULES = ["batchicl", "batchicl.aggregators", "batchicl.analysis", "batchicl.train", "batchicl.protocol"]
# The reference leaves out these members, since only the package's own aggregators and saves need them.
INTERNAL = {
    "adapter_blend",
    "announce",
    "ask",
    "cache",
    "check",
    "kept_answers",
    "one_warning",
    "cached",
    "copies_fields",
    "decode_states",
    "example_key",
    "passage_selector",
    "runs_this_step",
    "scope_bias",
    "scope_scale",
    "summarise_unlabelled",
    "unlabelled_summary",
    "views",
    "with_cache",
}
# Users see one model class, so the entry for AutoBatchICL lists the members of all these.
MODEL_CLASSES = (AutoBatchICL, LMModel, LatentCalls, Model)
# A newcomer needs these methods of a model first. The others follow in alphabetical order.
FIRST_METHODS = ["from_pretrained", "fit", "predict", "predict_proba", "__call__", "latents", "with_aggregator"]
# A signature is wrapped to this many columns, so that it fits the site's page without scrolling sideways.
SIGNATURE_WIDTH = 80

INTRODUCTION = """\
# API reference

<!-- Made from the docstrings by `make docs`. Edit those, not this. -->

This page lists every public class and function. If you are new to batchicl, start with the
[library tutorial](library/tutorial.md). Square brackets give the axes of an array, as in [texts, classes].

In the examples, `model` is a fitted `AutoBatchICL`, and `texts` and `labels` are lists of equal length."""


def page() -> str:
    """Return the whole reference as Markdown."""
    blocks = [INTRODUCTION]
    for module in map(importlib.import_module, MODULES):
        blocks += [f"## `{module.__name__}`", docstring_as_markdown(module)]
        for name in public_names(module):
            thing = getattr(module, name)
            blocks.append(f"### `{name}`")
            if inspect.isclass(thing):
                blocks += describe_class(name, thing)
            else:
                blocks += [signature(name, thing), docstring_as_markdown(thing)]
    return "\n\n".join(block for block in blocks if block) + "\n"


def public_names(module: ModuleType) -> list[str]:
    """Return the names to list for a module. The protocol's classes are listed under the protocol alone."""

    def is_from_protocol(name: str) -> bool:
        return getattr(getattr(module, name), "__module__", None) == protocol.__name__

    if module is protocol:
        return [name for name in vars(module) if is_from_protocol(name)]
    return [name for name in module.__all__ if not is_from_protocol(name)]


def describe_class(name: str, cls: type) -> Iterator[str]:
    """Yield the blocks of Markdown for a class: its constructor, its docstring, its attributes and its members."""
    config_class = getattr(cls, "config_class", None)
    # An aggregator's options and a dataclass's fields stand in for a signature. Users never construct an LM.
    if config_class is None and not dataclasses.is_dataclass(cls) and cls is not protocol.LM:
        yield signature(name, cls)
    has_generated_docstring = (cls.__doc__ or "").startswith(f"{name}(")
    if not has_generated_docstring:
        yield docstring_as_markdown(cls)
    yield titled_list("Attributes", attribute_items(cls))

    if config_class is not None and (options := attribute_items(config_class)):
        yield titled_list("Options", options)
        return  # a built-in aggregator has no methods beyond those listed under Aggregator

    members = public_members(cls)
    yield titled_list("Properties", property_items(members))
    for method_name in listed_methods(cls, members):
        method = getattr(cls, method_name)
        yield f"#### `{method_name}`"
        yield signature(f"{name}.{method_name}", method)
        yield docstring_as_markdown(method)
        if cls is AutoBatchICL and method_name == "from_pretrained":
            yield titled_list("Loading options", loading_options(method))


def loading_options(method: Callable[..., Any]) -> list[str]:
    """Return a list item for each loading option, apart from those that the method's own docstring describes."""
    described = re.findall(r"(?m)^    \**(\w+):", inspect.getdoc(method))
    options = [option for option in dataclasses.fields(LoadOptions) if option.name not in described]
    return [f"- `{option.name}`: {option.metadata['help']}" for option in options]


def public_members(cls: type) -> dict[str, Any]:
    """Return the public members that a class defines itself. AutoBatchICL also gets those that it inherits."""
    owners = MODEL_CLASSES if cls is AutoBatchICL else (cls,)
    members: dict[str, Any] = {}
    for owner in owners:
        for name, member in vars(owner).items():
            if not name.startswith("_") and name not in INTERNAL:
                members.setdefault(name, member)
    return members


def property_items(members: dict[str, Any]) -> list[str]:
    """Return a list item for each property that has a docstring."""
    return [
        f"- `{name}`: {one_line(member.__doc__)}"
        for name, member in members.items()
        if isinstance(member, property) and member.__doc__
    ]


def listed_methods(cls: type, members: dict[str, Any]) -> list[str]:
    """Return the names of the methods that the reference shows, in the order in which it shows them."""
    names = [name for name, member in members.items() if inspect.isroutine(member) and is_for_users(getattr(cls, name))]
    if cls is AutoBatchICL:
        return FIRST_METHODS + sorted(set(names) - set(FIRST_METHODS))
    return names


def is_for_users(method: Callable[..., Any]) -> bool:
    """Tell whether to show a method. A model's method that has no example serves only the package's own commands."""
    if not method.__doc__ or not method.__module__.startswith("batchicl"):
        return False
    owner = method.__qualname__.partition(".")[0]
    is_of_model = owner in {cls.__name__ for cls in MODEL_CLASSES} or method.__name__ == "fit_task"
    if is_of_model:
        return "Example:" in method.__doc__
    return True


def attribute_items(cls: type) -> list[str]:
    """Return a list item for each annotated attribute that is documented, or that is a field of a dataclass."""
    is_dataclass = dataclasses.is_dataclass(cls)
    owners = [cls]
    if is_dataclass or cls is Aggregator:
        owners = [base for base in reversed(cls.__mro__) if base.__module__.startswith("batchicl")]

    items = []
    for owner in owners:
        for name, default, description in annotated_attributes(owner):
            if name in INTERNAL or not (description or is_dataclass):
                continue
            item = f"- `{name}`"
            if default:
                item += f" (default `{default}`)"
            if description:
                item += f": {description}"
            items.append(item)
    return items


def annotated_attributes(cls: type) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the constant default and the docstring of each annotated attribute. A missing part is empty.

    Python discards the string that follows an attribute, so this function reads the class's source.
    """
    (definition,) = ast.parse(inspect.getsource(cls)).body
    for statement, following in pairwise([*definition.body, None]):
        if not isinstance(statement, ast.AnnAssign):
            continue
        default = ast.unparse(statement.value) if isinstance(statement.value, ast.Constant) else ""
        description = one_line(following.value.value) if isinstance(following, ast.Expr) else ""
        yield statement.target.id, default, description


def signature(name: str, function: Callable[..., Any]) -> str:
    """Return a code block that shows how to call a function, without `self` and without annotations."""
    full = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in full.parameters.values() if each.name != "self"]
    call = name + str(full.replace(parameters=parameters, return_annotation=full.empty))
    wrapped = textwrap.fill(call, SIGNATURE_WIDTH, subsequent_indent="    ", break_on_hyphens=False)
    return f"```py\n{wrapped}\n```"


def docstring_as_markdown(thing: object) -> str:
    """Convert a docstring from Google's style to Markdown."""
    text, _, example = inspect.cleandoc(thing.__doc__ or "").partition("\n\nExample:\n")
    blocks = [paragraph_as_markdown(paragraph) for paragraph in text.split("\n\n")]
    if example:
        code = re.sub(r"(?m)^    (>>>|\.\.\.) |  # doctest.*", "", example)
        blocks += ["**Example**", f"```py\n{code}\n```"]
    return "\n\n".join(blocks)


def paragraph_as_markdown(paragraph: str) -> str:
    """Convert a section such as `Args:` or `Returns:`. Any other paragraph is Markdown already."""
    heading, _, body = paragraph.partition("\n")
    if heading == "Returns:":
        return f"**Returns**\n\n{one_line(body)}"
    titles = {"Args:": "Arguments", "Attributes:": "Attributes", "Raises:": "Raises"}
    if heading not in titles:
        return paragraph
    items = []
    # An entry starts on a line that is indented once. Lines that are indented further continue the entry.
    for entry in re.split(r"\n(?=    \S)", body):
        name, _, description = one_line(entry).partition(": ")
        items.append(f"- `{name}`: {description}")
    return titled_list(titles[heading], items)


def titled_list(title: str, items: list[str]) -> str:
    """Return a Markdown list under a bold title, or an empty string if the list has no items."""
    if not items:
        return ""
    return f"**{title}**\n\n" + "\n".join(items)


def one_line(text: str) -> str:
    """Join the lines of a text with single spaces."""
    return " ".join(text.split())


if __name__ == "__main__":
    print(page(), end="")
