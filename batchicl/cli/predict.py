"""Classify the rows of a file, given a file of labelled examples."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace

from batchicl.cli.file_command import add_file_flags, run_job
from batchicl.cli.flags import add_label_flags, add_model_flags, add_prior_flag, add_wording_flags


def add_flags(parser: ArgumentParser) -> None:
    add_file_flags(parser)
    wording = add_wording_flags(parser)
    wording.add_argument("--list-labels", action=BooleanOptionalAction, help="list the labels in the instruction")
    wording.add_argument("--descriptions", metavar="FILE", help="columns label and description; needs no examples")
    wording.add_argument(
        "--new-class",
        action="append",
        default=[],
        metavar="LABEL",
        help="a described class that only looks like another",
    )
    traffic = parser.add_argument_group("real traffic")
    traffic.add_argument("--unlabelled", metavar="FILE", help="rows like those to classify, such as the input itself")
    traffic.add_argument("--off-topic", metavar="FILE", help="rows that no class fits")
    add_prior_flag(traffic)
    traffic.add_argument("--calibration", metavar="FILE", help="labelled real rows; with no label where no class fits")
    traffic.add_argument("--precision", type=float, metavar="P", help="to promise with --calibration (default: 0.95)")
    add_label_flags(parser.add_argument_group("answers"))
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    flags.in_scope |= bool(flags.off_topic)
    run_job(flags)
