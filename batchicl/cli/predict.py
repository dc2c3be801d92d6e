"""Classify the rows of a file, given a file of labelled examples."""

from argparse import ArgumentParser, Namespace

from batchicl.cli.file_command import add_file_flags, run_job
from batchicl.cli.flags import (
    add_classification_flags,
    add_label_flags,
    add_model_flags,
)


def add_flags(parser: ArgumentParser) -> None:
    add_file_flags(parser)
    add_classification_flags(parser)
    add_label_flags(parser.add_argument_group("answers"))
    cascade = parser.add_argument_group("a big file")
    cascade.add_argument(
        "--agreement", type=float, metavar="P", help="let a student answer, while this share equals the LM's answers"
    )
    cascade.add_argument("--student", metavar="NAME", help="for --agreement (default: one is taught on the input)")
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    if flags.student and flags.agreement is None:
        raise ValueError("--student needs --agreement. For a student alone, pass it as --model.")
    flags.in_scope |= bool(flags.off_topic)
    run_job(flags)
