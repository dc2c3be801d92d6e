"""Commands to recommend, written whole so that they can be pasted into a shell."""

import os
import shlex
from argparse import Action, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from itertools import count
from typing import Any

from batchicl.options import LoadOptions
from batchicl.utils.extras import missing


def write_command(name: str, files: Sequence[str], values: Mapping[str, Any]) -> str:
    """Write the command with these positional `files`, and a flag for each of the `values` that it needs one for.

    `values` are named as parsed flags are. Defaults are left out, and so are flags that the command lacks.
    """
    from batchicl.app.cli.main import COMMANDS

    parser = ArgumentParser()
    COMMANDS[name].add_flags(parser)
    # argparse has no public way to list a parser's flags.
    actions = {action.dest: action for action in parser._actions if action.option_strings}
    words = ["batchicl", name, *(f"./{file}" if file.startswith("-") else file for file in files)]
    for dest, value in values.items():
        if dest in actions and value is not None and value != actions[dest].default:
            words += _write_flag(actions[dest], value)
    return shlex.join(words)


def _write_flag(action: Action, value: Any) -> list[str]:
    """Return the words that give one flag this value."""
    flag = action.option_strings[0]
    if isinstance(action, BooleanOptionalAction) and not value:
        return [action.option_strings[-1]]  # the form with --no-
    if action.nargs == 0:
        return [flag]
    items = list(map(str, value if isinstance(value, list | tuple) else [value]))
    if any(item.startswith("-") for item in items):  # by itself, such a value would be read as a flag
        return [f"{flag}={item}" for item in items]
    if action.nargs == "+" and items:
        return [flag, *items]
    return [word for item in items for word in (flag, item)]


def model_flags(flags: Namespace) -> dict[str, Any]:
    """Return the flags that name the model, and say how it is loaded."""
    names = ["model", *(option.name for option in fields(LoadOptions))]
    return {name: getattr(flags, name, None) for name in names}


def saved_model_flags(flags: Namespace, folder: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the `model_flags` for the model once it is saved in the `folder`, which has no revisions or subfolders."""
    place = {} if str(folder) == flags.model else {"model": str(folder), "revision": None, "subfolder": None}
    return model_flags(flags) | place


def choose_labeller(output: str) -> str:
    """Name the command that goes on with a file of labels. Without the server, there is no page."""
    return "label" if output.lower().endswith(".jsonl") and not missing("serve") else "suggest"


def labels_suffix() -> str:
    """Return the ending for a new file of labels: that of the page, or else that of a spreadsheet."""
    return ".csv" if missing("serve") else ".jsonl"


def number_names(stem: str, ending: str = "") -> Iterator[str]:
    """Yield file names to choose a free one from: the plain name, and then the name with _2, _3 and so on."""
    return (f"{stem}{ending}" if number == 1 else f"{stem}_{number}{ending}" for number in count(1))


def new_model_folder() -> str:
    """Name a folder for a new model, so that a pasted command overwrites no other."""
    return next(name for name in number_names("router") if not os.path.exists(name))


def fit_command(values: Mapping[str, Any], examples: str, adds: bool) -> str:
    """Write the command that learns from a file of labels. One that `adds` to a saved model saves it in its place."""
    is_in_place = adds and os.path.isdir(values["model"]) and not values.get("subfolder")
    folder = values["model"] if is_in_place else new_model_folder()
    return write_command("fit", [], {"examples": examples, "add": adds, **values, "save": folder})
