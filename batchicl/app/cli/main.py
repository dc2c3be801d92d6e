"""The `batchicl` command."""

import io
import os
import signal
import sys
import threading
import warnings
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from batchicl.app.answering.command import EXTRACT, GENERATE, PREDICT
from batchicl.app.cli import clear_cache, evaluate, fit, shots
from batchicl.app.cli.flags import Command
from batchicl.app.labelling.label_command import LABEL_COMMAND
from batchicl.app.labelling.quality_command import QUALITY
from batchicl.app.labelling.suggest_command import SUGGEST
from batchicl.app.scoring.command import SCORE, FailedCheck
from batchicl.app.serving.command import SERVE
from batchicl.app.summaries.command import SUMMARISE
from batchicl.app.teaching.command import DISTILL

COMMANDS = {
    "label": LABEL_COMMAND,
    "suggest": SUGGEST,
    "fit": fit.FIT,
    "quality": QUALITY,
    "score": SCORE,
    "predict": PREDICT,
    "summarise": SUMMARISE,
    "distill": DISTILL,
    "generate": GENERATE,
    "extract": EXTRACT,
    "serve": SERVE,
    "evaluate": evaluate.EVALUATE,
    "shots": shots.SHOTS_COMMAND,
    "clear-cache": clear_cache.CLEAR_CACHE,
}
# `score` ends with this status if the model is not good enough, as a test runner does when a test fails.
FAILED_CHECK = 1
# The exit status for bad input is argparse's. For a signal, shells add its number to the second.
BAD_INPUT = 2
SIGNALLED = 128
# This is the status of a process that SIGPIPE has ended. Windows has no such signal to look up.
BROKEN_PIPE = 141


class _Terminated(KeyboardInterrupt):
    """SIGTERM raises this, so that it ends a command as tidily as Ctrl-C does."""


@contextmanager
def _raising_on_sigterm() -> Iterator[None]:
    def terminate(*details: object) -> None:
        raise _Terminated

    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            earlier_handler = signal.signal(signal.SIGTERM, terminate)
            undo.callback(signal.signal, signal.SIGTERM, earlier_handler)
        yield


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status.

    Bad input gives one line on standard error, and a bug a traceback.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a report must not fail on a letter that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), _raising_on_sigterm():
            warnings.showwarning = lambda message, *details, **more: print(f"warning: {message}", file=sys.stderr)
            _run(list(sys.argv[1:] if arguments is None else arguments))
    except FailedCheck as failure:
        print("failed:", failure, file=sys.stderr)
        return FAILED_CHECK
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (ValueError, OSError, MemoryError, FloatingPointError) as error:
        lines = str(error).splitlines() or ["Out of memory."]  # a MemoryError has no message
        print("error:", *lines, file=sys.stderr)
        return BAD_INPUT
    except ModuleNotFoundError as error:
        if find_spec("torch"):
            raise
        print(
            f"error: {error}. batchicl-light only runs a saved student. For the rest, install batchicl.",
            file=sys.stderr,
        )
        return BAD_INPUT
    except KeyboardInterrupt as interruption:
        print("Interrupted. To resume a job, an evaluation or training, run the same command again.", file=sys.stderr)
        cause = signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT
        return SIGNALLED + cause
    return 0


def _run(arguments: list[str]) -> None:
    if arguments[:1] == ["train"]:  # Lightning parses its flags
        from batchicl.train.run import train

        train(arguments[1:])
        return
    flags = build_parser(shows_all="--help-all" in arguments).parse_args(arguments)
    COMMANDS[flags.command].run(flags)


def build_parser(shows_all: bool = False) -> ArgumentParser:
    """Build the parser of all commands. Its help has only the main flags, unless it `shows_all`."""
    parser = ArgumentParser(
        prog="batchicl", description="Learn a task from a few examples with a local language model."
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        description = f"{command.summary}\n\nexample:\n  batchicl {name} {command.example}"
        own = subparsers.add_parser(
            name, help=command.summary, description=description, formatter_class=RawDescriptionHelpFormatter
        )
        own.usage = f"batchicl {name} [options]"
        command.add_flags(own)
        own.add_argument("--help-all", action="help", help="show every option")
        if not shows_all:
            _show_main_flags(own, command)
    subparsers.add_parser("train", help="Train an aggregator, from a config.")
    return parser


def _show_main_flags(parser: ArgumentParser, command: Command) -> None:
    """Make the help show only the command's main flags, in one list.

    argparse has no public way to hide or to order flags that are added already.
    """
    actions = {action.dest: action for action in parser._actions}
    for group in parser._action_groups:
        group._group_actions.clear()
    shown = parser.add_argument_group("main options")._group_actions
    shown += [actions[name] for name in [*command.main_flags.split(), "help_all"]]
