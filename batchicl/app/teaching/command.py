"""The `distill` command, which teaches a quick student on the rows of a file."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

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


def add_flags(parser: ArgumentParser) -> None:
    """Add the flags of `distill`."""
    add_example_flags(parser)
    parser.add_argument(
        "--input", required=True, nargs="+", action="extend", help="unlabelled rows: files or a data set"
    )
    parser.add_argument("--save", action=OneFile, type=Path, metavar="FOLDER", help="for --model in predict and serve")
    add_push_flags(parser)
    parser.add_argument("--answers", type=int, default=1_500, metavar="N", help="the most LM answers (default: 1500)")
    parser.add_argument("--linear", action="store_true", help="never fine-tune an encoder, which is slower")
    parser.add_argument("--no-promise", action="store_true", help="drop the calibration of --model")
    add_classification_flags(parser)
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    """Fit the teacher, teach a student, and save or upload it. All input is checked before the LM is loaded."""
    from batchicl.app.cli.inputs import InputFiles
    from batchicl.saved.replacing import listed_in
    from batchicl.saved.writing import check_room_for_student, open_repo
    from batchicl.utils.location import CONFIG

    check_destination(flags)
    if flags.save:
        check_room_for_student(listed_in(flags.save / CONFIG), flags.save)
    inputs = InputFiles.read(flags, "predict", learns_from_file=True)

    from batchicl.app.teaching.distillation import check_answers, pool_of, teach_student

    check_answers(flags.answers)
    inputs.check(output_options(flags))
    pool = pool_of(inputs.texts())
    if flags.push:
        open_repo(flags.push, flags.private, None, is_personal=True)
    model = inputs.fit_and_announce()
    student = teach_student(model, pool, flags.answers, fine_tune=not flags.linear)
    threshold = student.predictor_.abstention_threshold()
    print(f"{student} {threshold}" if threshold else student)
    if flags.save:
        student.save_pretrained(flags.save)
        print(f"Saved in {flags.save}.", file=sys.stderr)
    if flags.push:
        url = student.push_to_hub(flags.push, include_examples=flags.push_examples, private=flags.private)
        print(f"Pushed as {url}", file=sys.stderr)


DISTILL = Command(
    "Teach a quick student that needs no LM, on the rows of a file.",
    "--model router --input big.csv --save student",
    "model input save answers linear text_column push",
    add_flags,
    run,
)
