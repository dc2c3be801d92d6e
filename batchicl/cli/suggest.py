"""Add the rows that are best to label next to a file, for a spreadsheet or another tool."""

import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from batchicl.cli.flags import Command, add_labelling_flags, add_model_flags
from batchicl.utils.hashing import text_digest

if TYPE_CHECKING:
    from batchicl.cli.labelling.labels_file import LabelsFile
    from batchicl.prediction.model import Model
    from batchicl.task.task import Task
    from batchicl.task.template import Fields

NEW_ROWS = 6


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
    from batchicl.selection import Suggestion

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
        new = _find_new_topics(model, known, texts)[: flags.count // 2] if known and not skipped else []
        others = model.choose_rows(texts, flags.count - len(new), task, [*skipped, *(texts[at] for at in new)])
        picks = [*(Suggestion(at, False) for at in new), *others]
    return {keys[at]: is_random for at, is_random in picks}


def _find_new_topics(model: "Model", task: "Task", texts: list["Fields"]) -> list[int]:
    """Rows from the centre to the middle of each topic that no class fits."""
    from batchicl.prediction import topics
    from batchicl.task.unlabelled import shuffle_rows

    rows = shuffle_rows(texts)[: topics.SAMPLE_ROWS]
    if len(rows) < topics.MIN_ROWS or not task.kind.has_classes:
        return []
    sample = [texts[row] for row in rows]
    found = topics.find_unfamiliar(sample, model.fit_task(task).predictor_.predict(sample, points=True))
    if not found:
        return []
    ranked = [found.rank_typical(topic) for topic in range(found.members.max() + 1)]
    row_of = dict(zip(sample, rows, strict=True))
    turns = [own[turn * len(own) // (2 * NEW_ROWS)] for turn in range(NEW_ROWS) for own in ranked]
    return list(dict.fromkeys(row_of[found.texts[at]] for at in turns))


SUGGEST = Command(
    "Add the rows that are best to label next to a file, for a spreadsheet or another tool.",
    "tickets.csv --output labels.csv",
    "input output count like check kind text_column model",
    add_flags,
    run,
)
