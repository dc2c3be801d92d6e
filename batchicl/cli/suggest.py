"""Add the rows that are best to label next to a file, for a spreadsheet or another tool."""

import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from batchicl.cli.flags import Command, add_labelling_flags, add_model_flags
from batchicl.utils.hashing import text_digest

if TYPE_CHECKING:
    from batchicl.cli.labelling.labels_file import LabelsFile
    from batchicl.task.task import Task


def add_flags(parser: ArgumentParser) -> None:
    add_labelling_flags(parser)
    parser.add_argument("--count", type=int, default=16, metavar="N", help="how many (default: %(default)s)")
    parser.add_argument("--like", metavar="LABEL", help="search the whole file for rows of this class")
    parser.add_argument("--label-separator", metavar="TEXT", help="between a row's several labels, or none")
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    from batchicl.cli.inputs import find_saved_task
    from batchicl.cli.label import next_command
    from batchicl.cli.labelling.labels_file import LabelsFile, lock_labels

    if flags.check and (flags.like or flags.count < 1):
        raise ValueError("--check draws at least one row, at random. Leave out --like.")
    with lock_labels(flags.output):
        known = find_saved_task(flags)
        file = LabelsFile.open(flags, known=known)
        picks = _draw(file, flags.count) if flags.check else _choose(file, flags, known)
        file.reload()  # it may have been edited meanwhile
        file.write([*file.records, *(file.new_record(key, is_random) for key, is_random in picks.items())])
    command = next_command(flags) if flags.check else "batchicl fit" + " --add" * bool(known)
    print(
        f"Added {len(picks)} rows to {file.path}. Fill in their labels, and run this again or {command}",
        file=sys.stderr,
    )


def _draw(file: "LabelsFile", count: int) -> dict[str, bool]:
    from batchicl.task.spelling import compose

    listed = {text_digest(map(compose, file.original_text(record))) for record in file.records}
    return dict.fromkeys([key for key in file.rows if key not in listed][:count], True)


def _choose(file: "LabelsFile", flags: Namespace, known: "Task | None") -> dict[str, bool]:
    from batchicl.cli.inputs import load_lm_model

    task = file.read_task(separator=flags.label_separator, known=known)
    if flags.like and task is None:
        raise ValueError("--like needs examples of that class and another, in the --output or saved with the --model.")
    keys = list(file.rows)
    texts = [row.text for row in file.rows.values()]
    skipped = list(map(file.original_text, file.records))
    model = load_lm_model(flags)
    if flags.like:
        picks = model.fit_task(task).search_rows(texts, flags.like, flags.count, skipped)
    else:
        picks = model.choose_rows(texts, flags.count, task, skipped)
    return {keys[at]: is_random for at, is_random in picks}


SUGGEST = Command(
    "Add the rows that are best to label next to a file, for a spreadsheet or another tool.",
    "tickets.csv --output labels.csv",
    "input output count like check kind text_column model",
    add_flags,
    run,
)
