"""The `batchicl` command. Each subcommand is a module in `COMMANDS`, with `add_flags` and `run`.

Heavy imports wait until it runs, so that `--help` is instant.
"""

import os
import signal
import sys
import threading
import warnings
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from batchicl.cli import (
    clear_cache,
    distill,
    evaluate,
    extract,
    fit,
    generate,
    label,
    predict,
    quality,
    serve,
    shots,
    suggest,
)

COMMANDS = {
    module.__name__.rpartition(".")[2].replace("_", "-"): module
    for module in (
        label,
        suggest,
        fit,
        quality,
        predict,
        distill,
        generate,
        extract,
        serve,
        evaluate,
        shots,
        clear_cache,
    )
}


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which is to end a command as tidily as Ctrl-C does."""


@contextmanager
def _raising_on_sigterm() -> Iterator[None]:
    def terminate(*details: object) -> None:
        raise _Terminated

    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, terminate))
        yield


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with warnings.catch_warnings(), _raising_on_sigterm():
            warnings.showwarning = lambda message, *details, **more: print(f"warning: {message}", file=sys.stderr)
            _run(list(sys.argv[1:] if arguments is None else arguments))
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, MemoryError, FloatingPointError) as error:
        print("error:", *str(error).splitlines() or ["Out of memory."], file=sys.stderr)
        return 2
    except KeyboardInterrupt as interruption:
        print("Interrupted. To resume a job, an evaluation or training, run the same command again.", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT)
    return 0


def _run(arguments: list[str]) -> None:
    if arguments[:1] == ["train"]:  # Lightning parses its flags
        from batchicl.train.run import train

        train(arguments[1:])
        return
    parser = ArgumentParser(
        prog="batchicl", description="Learn a task from a few examples with a local language model."
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_flags(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    subparsers.add_parser("train", help="Train an aggregator, from a config.")
    flags = parser.parse_args(arguments)
    COMMANDS[flags.command].run(flags)
