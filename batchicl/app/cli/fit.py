"""The `fit` command, which learns from a file of examples, says how good the model is, and saves it."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from batchicl.app.cli.flags import Command, OneFile, add_push_flags, check_destination
from batchicl.app.labelling.quality_command import add_quality_flags, read_inputs, report_quality
from batchicl.app.teaching.teacher_flags import Tuition, add_teacher_flags, flags_after_tuition, teacher_of


def add_flags(parser: ArgumentParser) -> None:
    """Add the flags of `fit`."""
    parser.add_argument(
        "--save", action=OneFile, type=Path, metavar="FOLDER", help="for --model in other commands, and from_pretrained"
    )
    parser.add_argument(
        "--add", action="store_true", help="add the examples to those saved with --model, or relabel them"
    )
    add_push_flags(parser)
    parser.add_argument("--no-promise", action="store_true", help="drop the calibration of --model")
    add_teacher_flags(parser)
    add_quality_flags(parser)


def run(flags: Namespace) -> None:
    """Fit a model, save it and report its quality. If the flags ask, it learns from a teacher, and is uploaded."""
    from batchicl.saved.writing import open_repo

    check_destination(flags)
    teacher = teacher_of(flags)
    inputs = read_inputs(flags)
    tuition = Tuition.prepare(teacher, inputs) if teacher else None
    if flags.push:
        open_repo(flags.push, flags.private, None, flags.push_examples)
    model = inputs.fit_and_announce()
    if tuition:
        tuition.give(model)
    if flags.save:
        model.save_pretrained(flags.save)
        print(f"Saved in {flags.save}.", file=sys.stderr)
    if not inputs.task.kind.generates:
        report_quality(model, flags_after_tuition(flags) if tuition else flags)
    if flags.push:
        url = model.push_to_hub(flags.push, include_examples=flags.push_examples, private=flags.private)
        print(f"Pushed as {url}", file=sys.stderr)


FIT = Command(
    "Fit a model on a file of examples, say how good it is, and save it.",
    "--examples labels.jsonl --save router",
    "examples save model unlabelled text_column label_column instruction report add teacher push",
    add_flags,
    run,
)
