"""The `suggest` command, which adds the rows that are best to label next to a file, for a spreadsheet or other tool."""

import sys
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from batchicl.app.cli.flags import Command, add_labelling_flags, add_model_flags
from batchicl.app.labelling.label_command import add_class_flags, describe_next_step

if TYPE_CHECKING:
    from batchicl.app.labelling.labels_file import LabelsFile, Record
    from batchicl.task.task import Task

# This column tells a spreadsheet's user what the teacher and the model said of a row.
DISAGREEMENT = "disagreement"


def add_flags(parser: ArgumentParser) -> None:
    """Add the flags of `suggest`."""
    add_labelling_flags(parser)
    parser.add_argument("--count", type=int, default=16, metavar="N", help="how many (default: %(default)s)")
    parser.add_argument("--like", metavar="LABEL", help="search the whole file for rows of this class")
    parser.add_argument(
        "--rows",
        nargs="+",
        action="extend",
        type=int,
        metavar="N",
        help="add just these, as a spreadsheet numbers them",
    )
    parser.add_argument(
        "--disagreements", action="store_true", help="add the rows on which --model disagrees with its teacher"
    )
    add_class_flags(parser)
    parser.add_argument("--label-separator", metavar="TEXT", help="between a row's several labels, or none")
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    """Add rows to the labels file, and print what to run once they have labels."""
    from batchicl.app.cli.inputs import find_saved_task
    from batchicl.app.labelling.labels_file import LabelsFile, lock_labels

    _check_flags(flags)
    with lock_labels(flags.output):
        known = find_saved_task(flags)
        file = LabelsFile.open(flags, known=known)
        if flags.check:
            report = _add_checks(file, flags)
        elif flags.disagreements:
            report = _add_disagreements(file, flags, known)
        else:
            picks = dict.fromkeys(_find_unlisted(file), False) if flags.rows else _choose(file, flags, known)
            file.reload()  # it may have been edited meanwhile
            file.write([*file.records, *(file.new_record(key, is_random) for key, is_random in picks.items())])
            report = f"Added {len(picks)} {'row' if len(picks) == 1 else 'rows'} to {file.path}. Fill in the labels."
            if flags.rows and len(picks) < len(set(flags.rows)):
                report += " The texts of the other rows are there already."
    print(report, describe_next_step(flags, file, known is not None), sep="\n", file=sys.stderr)


def _check_flags(flags: Namespace) -> None:
    if flags.disagreements and (flags.check or flags.like or flags.rows or flags.count < 1):
        raise ValueError("--disagreements adds up to --count rows, at least 1. Leave out --check, --like and --rows.")
    if flags.rows and (flags.check or flags.like):
        raise ValueError("--rows adds exactly the rows that you name. Leave out --check and --like.")
    if flags.check and (flags.like or flags.count < 0):
        raise ValueError("--check draws --count rows, at random. Leave out --like, and give no negative count.")
    if not flags.check and (flags.classes or flags.prediction_column):
        raise ValueError("--classes and --prediction-column tell --check which classes there are. Leave them out.")


def _find_unlisted(file: "LabelsFile") -> list[str]:
    """Return the keys of the input's rows that the file lacks, in their order."""
    from batchicl.task.task import text_key

    listed = {text_key(file.original_text(record)) for record in file.records}
    return [key for key in file.rows if key not in listed]


def _add_disagreements(file: "LabelsFile", flags: Namespace, known: "Task | None") -> str:
    """Add the rows on which the saved model disagrees most with its teacher. Return a line on what was added."""
    from batchicl.app.cli.inputs import load_lm_model
    from batchicl.app.labelling.disagreements import find_disagreements
    from batchicl.task.task import text_key

    if known is None or not known.has_taught_examples:
        raise ValueError(f"--disagreements needs a --model with a teacher's labels, and {flags.model} has none.")
    found = find_disagreements(load_lm_model(flags).fit_task(known).predictor_)
    file.reload()  # it may have been edited meanwhile
    listed = {text_key(file.original_text(record)) for record in file.records}
    unlisted = [each for each in found if text_key(each.text) not in listed]
    added = [
        file.new_record(text_key(each.text), is_random=False) | {DISAGREEMENT: each.describe()}
        for each in unlisted[: flags.count]
    ]
    if not added:
        return f"The model and its teacher disagree on no row that {file.path} lacks."
    file.write([*file.records, *added])
    return (
        f"Added {len(added)} of the {len(unlisted)} remaining disagreements to {file.path}. Fill in the labels. A row "
        "that is left blank keeps the teacher's label."
    )


def _add_checks(file: "LabelsFile", flags: Namespace) -> str:
    """Draw more rows, and ask again where "none" is older than a class. Return a line on what was added."""
    from batchicl.app.summaries.checking.stamps import code_of, stamp_of
    from batchicl.data.labels_sheet import KNOWN_CLASSES, LABEL, NONE_FITS, STATUS
    from batchicl.data.table import is_blank

    classes = file.classes.add_unless_former([*file.model_classes, *flags.classes]).names
    # Without any, the user has the classes in mind, and the labels will show them.
    stamp = {KNOWN_CLASSES: stamp_of(map(code_of, classes))} if classes else {}
    earlier = [
        record | stamp if is_blank(record[LABEL]) and is_blank(record.get(STATUS)) else record
        for record in file.records
    ]
    again = [record | {LABEL: None, STATUS: None} | stamp for record in _find_older_checks(file, classes, flags)]
    drawn = [file.new_record(key, True) | stamp for key in _find_unlisted(file)[: flags.count]]
    if not (earlier or drawn):
        raise ValueError("A new file of checks needs a --count of at least 1.")
    file.write([*earlier, *again, *drawn])
    report = (
        f"Added {len(again) + len(drawn)} rows to {file.path}. Fill in their labels, or where no class fits, write "
        f"{NONE_FITS!r} as the {STATUS}."
    )
    if again:
        report += f" The first {len(again)} had no class before one was added. Left blank, they keep that answer."
    return report


def _find_older_checks(file: "LabelsFile", classes: list[str], flags: Namespace) -> list["Record"]:
    """Return the checks that said "none" before one of the `classes` existed, unless they are being asked again."""
    from batchicl.app.summaries.checking.files import CheckFile

    if not file.records:
        return []
    sheet = CheckFile.read(str(file.path), file.kind == "multi_label", separator=flags.label_separator)
    unanswered = {check.key for check in sheet.checks if check.names is None}
    record_of = {check.key: record for check, record in zip(sheet.checks, file.records, strict=True)}
    return [
        record_of[key]
        for key, checks in sheet.standing_answers().items()
        if key not in unanswered and not any(check.names or all(map(check.knows, classes)) for check in checks)
    ]


def _choose(file: "LabelsFile", flags: Namespace, known: "Task | None") -> dict[str, bool]:
    """Return the keys of the rows that the model chooses, each with whether it was drawn at random."""
    from batchicl.app.cli.inputs import load_lm_model
    from batchicl.app.labelling.row_chooser import RowChooser

    task = file.read_task(separator=flags.label_separator, known=known)
    if flags.like and task is None:
        raise ValueError("--like needs examples of that class and another, in the --output or saved with the --model.")
    keys = list(file.rows)
    texts = [row.text for row in file.rows.values()]
    skipped = list(map(file.original_text, file.records))
    model = load_lm_model(flags)
    if flags.like:
        picks = RowChooser(model.fit_task(task)).search_rows(texts, flags.like, flags.count, skipped)
    else:
        chooser = RowChooser(model)
        picks = chooser.choose_rows(texts, flags.count, task, skipped, topics=file.find_new_topics(chooser, task))
    return {keys[at]: is_random for at, is_random in picks}


SUGGEST = Command(
    "Add the rows that are best to label next to a file, for a spreadsheet or another tool.",
    "tickets.csv --output labels.csv",
    "input output count like rows check kind text_column model",
    add_flags,
    run,
)
