"""The `batchicl` command."""

import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Sequence

from batchicl.commands import predict

COMMANDS = {"predict": predict}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(
        prog="batchicl", description="Learn a task from a few examples with a local language model."
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_flags(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    flags = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *details, **more: print(f"warning: {message}", file=sys.stderr)
            COMMANDS[flags.command].run(flags)
    except (ValueError, TypeError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
