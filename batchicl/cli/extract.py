"""Find the spans in each row of a file, given a file of examples."""

from argparse import ArgumentParser, Namespace

from batchicl.cli.file_command import add_file_flags, run_job
from batchicl.cli.flags import add_model_flags


def add_flags(parser: ArgumentParser) -> None:
    add_file_flags(parser, "html")
    parser.add_argument("--min-confidence", type=float, default=0.0, metavar="P", help="leave out spans under this")
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    run_job(flags)
