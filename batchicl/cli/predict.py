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
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    flags.in_scope |= bool(flags.off_topic)
    run_job(flags)
