"""The `distill` command, which teaches a quick student on the rows of a file."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from batchicl.app.cli.flags import (
    Command,
    OneFile,
    add_classification_flags,
    add_example_flags,
    add_model_flags,
    add_push_flags,
    check_destination,
    output_options,
)
from batchicl.options import DEFAULT_MODEL, LoadOptions

if TYPE_CHECKING:
    from batchicl.app.teaching.student import Student

# These flags are about the LM's answers, so they are refused where the student has only labels to learn from.
_FOR_A_TASK = (
    "ignore_labels",
    "instruction",
    "template",
    "list_labels",
    "label_order",
    "unlabelled",
    "off_topic",
    "prior",
)


def add_flags(parser: ArgumentParser) -> None:
    """Add the flags of `distill`."""
    add_example_flags(parser)
    parser.add_argument(
        "--input", required=True, nargs="+", action="extend", help="rows, with or without labels: files or a data set"
    )
    parser.add_argument("--ignore-labels", action="store_true", help="treat every row of the input as unlabelled")
    parser.add_argument("--save", action=OneFile, type=Path, metavar="FOLDER", help="for --model in predict and serve")
    add_push_flags(parser)
    parser.add_argument("--answers", type=int, default=1_500, metavar="N", help="the most LM answers (default: 1500)")
    parser.add_argument("--linear", action="store_true", help="never fine-tune an encoder, which is slower")
    parser.add_argument("--no-promise", action="store_true", help="drop the calibration of --model")
    add_classification_flags(parser)
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    """Teach a student, and save or upload it. All input is checked before the LM is loaded."""
    from batchicl.saved.replacing import listed_in
    from batchicl.saved.writing import check_room_for_student
    from batchicl.utils.location import CONFIG

    check_destination(flags)
    if flags.save:
        check_room_for_student(listed_in(flags.save / CONFIG), flags.save)
    student = _teach_with_model(flags) if _has_task(flags) else _teach_from_labels(flags)
    threshold = student.predictor_.abstention_threshold()
    print(f"{student} {threshold}" if threshold else student)
    if flags.save:
        student.save_pretrained(flags.save)
        print(f"Saved in {flags.save}.", file=sys.stderr)
    if flags.push:
        url = student.push_to_hub(flags.push, include_examples=flags.push_examples, private=flags.private)
        print(f"Pushed as {url}", file=sys.stderr)


def _has_task(flags: Namespace) -> bool:
    """Tell whether the flags give examples or descriptions to fit a model on, as files or within a saved model."""
    from batchicl.app.cli.inputs import find_saved

    if flags.examples or flags.descriptions:
        return True
    saved = None if flags.model == DEFAULT_MODEL else find_saved(flags)
    if saved is None:
        return False
    wording = saved.config.task if flags.saved_wording else None
    return saved.task is not None or bool(wording and wording.descriptions)


def _teach_with_model(flags: Namespace) -> "Student":
    """Fit the model, and teach a student from any labels in the input, and from the LM's answers for other rows."""
    from batchicl.app.cli.inputs import InputFiles

    inputs = InputFiles.read(flags, "predict", learns_from_file=True)

    from batchicl.app.teaching.distillation import check_answers, pool_of, sample_for_pool, teach_student
    from batchicl.app.teaching.from_labels import teach_with_labels
    from batchicl.app.teaching.input_labels import labels_for_model
    from batchicl.app.teaching.labelled_texts import MIN_ROWS

    check_answers(flags.answers)
    inputs.check(output_options(flags))
    labelled, unlabelled, remark = labels_for_model(inputs)
    has_enough_labels = labelled and labelled.distinct >= MIN_ROWS
    pool = sample_for_pool(unlabelled) if has_enough_labels else pool_of(unlabelled)
    _open_any_repo(flags)
    print(remark, file=sys.stderr)
    if _would_run_in_int8(flags):
        flags.dtype = "int8"  # the same answers in far less memory, since nothing here needs the exact weights
    model = inputs.fit_and_announce()
    if labelled:
        return teach_with_labels(model, labelled, pool, flags.answers, fine_tune=not flags.linear, frees_lm=True)
    return teach_student(model, pool, flags.answers, fine_tune=not flags.linear, frees_lm=True)


def _would_run_in_int8(flags: Namespace) -> bool:
    """Tell whether the teacher is the default LM's reader on a CPU that runs it in int8.

    Whether int8 suits any other LM is known only once its exact weights are loaded.
    """
    from batchicl.lm_model import int8_saves_time

    is_default = (flags.model, flags.aggregator, flags.dtype) == (DEFAULT_MODEL, "auto", None)
    return is_default and int8_saves_time(LoadOptions(device=flags.device))


def _teach_from_labels(flags: Namespace) -> "Student":
    """Teach a student from the input's labels alone, as `Student.from_labels` does."""
    from batchicl.app.cli.inputs import load_lm_model
    from batchicl.app.cli.reading_task import read_calibration_file
    from batchicl.app.teaching.input_labels import labels_alone
    from batchicl.app.teaching.labelled_texts import check_enough
    from batchicl.app.teaching.student import Student

    for name in _FOR_A_TASK:
        if getattr(flags, name) not in (None, False):
            raise ValueError(f"--{name.replace('_', '-')} needs --examples, or a --model that was saved with its own.")
    if flags.precision is not None and not flags.calibration:
        raise ValueError("--precision needs labelled rows of real texts, as --calibration FILE.")
    labelled, remark = labels_alone(flags)
    calibration = read_calibration_file(flags, labelled.task, None) if flags.calibration else None
    if calibration:  # its rows must stay new to the student
        labelled = labelled.without([row.text for row in calibration.rows])
        check_enough(labelled.distinct)

    from batchicl.app.teaching.from_labels import learn_labels

    _open_any_repo(flags)
    print(remark, file=sys.stderr)
    model = load_lm_model(flags, encoder=False if flags.linear else flags.encoder)
    student = learn_labels(model, labelled, fine_tune=not flags.linear, frees_lm=True)
    return Student(student).set_calibration(calibration)


def _open_any_repo(flags: Namespace) -> None:
    """Make sure, before the long work, that the student can be uploaded."""
    from batchicl.saved.writing import open_repo

    if flags.push:
        open_repo(flags.push, flags.private, None, is_personal=True)


DISTILL = Command(
    "Teach a quick student that needs no LM, on the rows of a file and any labels in it.",
    "--model router --input big.csv --save student",
    "model input save answers linear text_column label_column ignore_labels push",
    add_flags,
    run,
)
