"""Add the rows that are best to label next to a file, for a spreadsheet or another tool."""

import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from batchicl.cli.flags import Command, add_labelling_flags, add_model_flags

if TYPE_CHECKING:
    from batchicl.cli.labelling.labels_file import LabelsFile


def add_flags(parser: ArgumentParser) -> None:
    add_labelling_flags(parser)
    parser.add_argument("--count", type=int, default=16, metavar="N", help="how many (default: %(default)s)")
    parser.add_argument("--label-separator", metavar="TEXT", help="between a row's several labels, or none")
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    from batchicl.cli.labelling.labels_file import LabelsFile, lock_labels

    with lock_labels(flags.output):
        _add_rows(LabelsFile.open(flags), flags)


def _add_rows(file: "LabelsFile", flags: Namespace) -> None:
    from batchicl.cli.inputs import load_lm_model

    task = file.read_task(separator=flags.label_separator)
    keys = list(file.rows)
    skipped = list(map(file.original_text, file.records))
    picks = load_lm_model(flags).choose_rows([row.text for row in file.rows.values()], flags.count, task, skipped)
    file.reload()  # it may have been edited meanwhile
    file.write([*file.records, *(file.new_record(keys[at], is_random) for at, is_random in picks)])
    print(
        f"Added {len(picks)} rows to {file.path}. Fill in their labels, and run this again or batchicl fit.",
        file=sys.stderr,
    )


SUGGEST = Command(
    "Add the rows that are best to label next to a file, for a spreadsheet or another tool.",
    "tickets.csv --output labels.csv",
    "input output count kind text_column model",
    add_flags,
    run,
)
