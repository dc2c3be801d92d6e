"""Write an answer for each row of a file, given a file of examples."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from batchicl.cli.file_command import add_file_flags, run_job
from batchicl.cli.flags import add_generation_flags, add_model_flags, add_wording_flags


def add_flags(parser: ArgumentParser) -> None:
    add_file_flags(parser)
    wording = add_wording_flags(parser)
    wording.add_argument(
        "--schema", type=Path, metavar="FILE", help="a JSON Schema (default: inferred from JSON answers)"
    )
    add_generation_flags(parser.add_argument_group("answers"))
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    run_job(flags)
