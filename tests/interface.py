"""Describes the public interface as JSON data. `python tests/interface.py` prints that of the installed release."""

import importlib
import inspect
import json
from argparse import ArgumentParser
from contextlib import suppress
from unittest.mock import patch

PACKAGES = ["batchicl", "batchicl.aggregators", "batchicl.analysis", "batchicl.train"]
IN_THE_DOCS = ["batchicl.analysis.baselines.Prompt", "batchicl.cli.main"]
# These methods of the reader take objects that are not public.
INNER = {"fit_features", "read", "remember", "weigh"}
IN_CONFIGS = [
    "batchicl.train.latent_data.LatentEpisodes",
    "batchicl.train.lm_module.LMModule",
    "batchicl.train.reader_module.ReaderModule",
    "batchicl.train.text_data.TextEpisodes",
]


def find(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def public_paths():
    paths = [f"{package}.{name}" for package in PACKAGES for name in importlib.import_module(package).__all__]
    protocol = vars(importlib.import_module("batchicl.protocol"))
    own = [name for name, value in protocol.items() if getattr(value, "__module__", "") == "batchicl.protocol"]
    return paths + [f"batchicl.protocol.{name}" for name in [*own, "Kind", "Context", "Score", "Site"]]


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("batchicl")


def arguments(function):
    """[name, kind, default] for each. The default is its repr, or None."""
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def keywords(cls):
    """Those of a class whose constructor hands the rest to its base class."""
    own = [base for base in cls.__mro__ if is_ours(base) and "__init__" in vars(base)]
    return [[name, "KEYWORD_ONLY", default] for base in own for name, _, default in arguments(base) if default]


def members(path):
    thing = find(path)
    if not is_ours(thing):
        return {path: []}
    found = {path: arguments(thing)}
    if inspect.isclass(thing):
        for name in {name for base in thing.__mro__ if is_ours(base) for name in vars(base) if name[0] != "_"} - INNER:
            member = getattr(thing, name)
            found[f"{path}.{name}"] = arguments(member) if inspect.isroutine(member) else []
        if hasattr(thing, "config_class"):
            found[f"{path} options"] = arguments(thing.config_class)
    return found


def flags():
    with patch.object(ArgumentParser, "parse_args", autospec=True, side_effect=StopIteration) as parse:
        with suppress(StopIteration):
            find("batchicl.cli.main")([])
        commands = parse.call_args.args[0]._subparsers._group_actions[0].choices
    return {
        f"{command} {flag}": {"nargs": action.nargs, "choices": action.choices and list(action.choices)}
        | {"default": None if action.nargs == 0 or action.default in ("auto", None) else repr(action.default)}
        for command, parser in commands.items()
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


def describe():
    names = {name: found for path in public_paths() + IN_THE_DOCS for name, found in members(path).items()}
    names |= {path: keywords(find(path)) for path in IN_CONFIGS}
    recipe = inspect.signature(find(IN_CONFIGS[0])).parameters["recipes"].annotation.__args__[0]
    return {"names": names | {"a recipe in a config": arguments(recipe)}, "flags": flags()}


if __name__ == "__main__":
    sections = [
        f'"{section}": {{\n'
        + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(items.items()))
        + "\n}"
        for section, items in describe().items()
    ]
    print("{" + ",\n".join(sections) + "}")
