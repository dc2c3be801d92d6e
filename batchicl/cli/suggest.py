"""Add the rows that are best to label next to a file, for a spreadsheet or another tool."""

import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from batchicl.cli.flags import add_labelling_flags, add_model_flags, model_options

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
    from batchicl import selection
    from batchicl.cli.labelling.labels_file import read_records
    from batchicl.data import columns
    from batchicl.data.labelled import labelled_rows
    from batchicl.data.reading import read_labelled
    from batchicl.learner import Learner
    from batchicl.options import LoadOptions
    from batchicl.saved.source import Source
    from batchicl.task.inputs import as_several
    from batchicl.task.options import TaskOptions
    from batchicl.task.task import Task

    task = None
    if file.records and file.kind != "spans":
        table = read_labelled(file.path, ["label"])
        found = columns.example_columns(table, file.fields, file.fields, "label")[1:]
        texts, labels, _ = labelled_rows(table, *found, separator=flags.label_separator)
        task = (
            Task(texts, labels, TaskOptions())
            if len({each for row in labels for each in as_several(row)}) > 1
            else None
        )
    learner, rows = Learner.load(Source.find(flags.model, LoadOptions(**model_options(flags)))), list(file.texts)
    picks = selection.suggest(
        learner, list(file.texts.values()), flags.count, task, list(map(file.original_text, file.records))
    )
    if read_records(file.path, file.fields)[0] != file.records:
        raise ValueError(f"{file.path} changed while the rows were chosen. Run the command again.")
    file.write([*file.records, *(file.new_record(rows[at], is_random) for at, is_random in picks)])
    print(
        f"Added {len(picks)} rows to {file.path}. Fill in their labels, and run this again or batchicl fit.",
        file=sys.stderr,
    )
