"""Prints api.md, from the docstrings. Run `make docs`."""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise

from batchicl import AutoBatchICL, protocol
from batchicl.aggregators import Aggregator
from batchicl.lm_model import LMModel
from batchicl.options import LoadOptions
from batchicl.prediction.model import Model

# Members that only the package's own aggregators and saves need.
INTERNAL = {"passage_selector", "summarise_unlabelled", "unlabelled_summary", "adapter_blend", "copies_fields", "views"}
INTERNAL |= {
    "scope_scale",
    "scope_bias",
    "decode_states",
    "runs_this_step",
    "example_key",
    "cached",
    "cache",
    "with_cache",
}
PACKAGES = ["batchicl", "batchicl.aggregators", "batchicl.analysis", "batchicl.train"]


def signature(name: str, thing) -> str:
    found = inspect.signature(thing)
    plain = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    text = name + str(found.replace(parameters=plain, return_annotation=found.empty))
    return "```text\n" + textwrap.fill(text, 116, subsequent_indent="    ") + "\n```"


def prose(thing) -> str:
    """From Google's style to Markdown."""
    text, _, example = inspect.cleandoc(thing.__doc__ or "").partition("\n\nExample:\n")
    text = re.sub(r"^    ([\w*]+):", r"- `\1`:", text, flags=re.M).replace("Args:\n", "")
    code = re.sub(r"(?m)^    (>>>|\.\.\.) |  # doctest.*", "", example)
    return text.replace("Returns:\n    ", "Returns: ") + f"\n\n```py\n{code}\n```" * bool(code)


def attributes(cls) -> str:
    """The annotated ones, each with the string that follows it."""
    lines = []
    for base in (base for base in reversed(cls.__mro__) if base.__module__.startswith("batchicl")):
        for node, after in pairwise([*ast.parse(inspect.getsource(base)).body[0].body, None]):
            if (
                isinstance(node, ast.AnnAssign)
                and node.target.id not in INTERNAL
                and (base is cls or dataclasses.is_dataclass(cls) or cls is Aggregator)
            ):
                default = f" = `{ast.unparse(node.value)}`" if isinstance(node.value, ast.Constant) else ""
                text = ": " + " ".join(after.value.value.split()) if isinstance(after, ast.Expr) else ""
                lines += [f"- `{node.target.id}`{default}{text}"] * bool(text or dataclasses.is_dataclass(cls))
    return "\n".join(lines)


def describe(name: str, thing) -> Iterator[str]:
    yield f"### `{name}`"
    if not inspect.isclass(thing):
        yield from (signature(name, thing), prose(thing))
        return
    if not hasattr(thing, "config_class") and not dataclasses.is_dataclass(thing) and thing is not protocol.LM:
        yield signature(name, thing)
    yield from (prose(thing) * (not (thing.__doc__ or "").startswith(f"{name}(")), attributes(thing))
    if hasattr(thing, "config_class") and (options := attributes(thing.config_class)):
        yield from ("Options:", options)
        return  # its methods are those of Aggregator
    inherited = (
        vars(LMModel) | {k: v for k, v in vars(Model).items() if k not in vars(LMModel)}
        if thing is AutoBatchICL
        else {}
    )
    for title, member in (
        vars(thing) | {key: value for key, value in inherited.items() if key not in vars(thing)}
    ).items():
        if title in INTERNAL:
            continue
        if not title.startswith("_") and isinstance(member, property) and member.__doc__:
            yield f"**`{title}`**: {prose(member)}"
        elif not title.startswith("_") and inspect.isroutine(member) and is_documented(getattr(thing, title)):
            yield from (signature(f"{name}.{title}", getattr(thing, title)), prose(getattr(thing, title)))
            if (thing, title) == (AutoBatchICL, "from_pretrained"):
                yield "\n".join(f"- `{f.name}`: {f.metadata['help']}" for f in dataclasses.fields(LoadOptions))


def is_documented(method) -> bool:
    """Of a model's methods, those without an example are for the package's own commands."""
    is_of_model = (
        method.__qualname__.partition(".")[0] in ("AutoBatchICL", "LMModel", "Model") or method.__name__ == "fit_task"
    )
    return (
        bool(method.__doc__)
        and method.__module__.startswith("batchicl")
        and (not is_of_model or "Example:" in method.__doc__)
    )


def page() -> str:
    parts = ["# API reference", "<!-- Made from the docstrings by `make docs`. Edit those, not this. -->"]
    for module in [*map(importlib.import_module, PACKAGES), protocol]:
        parts += [f"## `{module.__name__}`", prose(module)]
        for name in getattr(module, "__all__", vars(module)):
            thing = getattr(module, name)
            if (getattr(thing, "__module__", None) == protocol.__name__) == (module is protocol):
                parts += describe(name, thing)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    print(page(), end="")
