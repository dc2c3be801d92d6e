"""Teach a quick student that needs no LM, on the rows of a file."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from batchicl.cli.flags import add_classification_flags, add_example_flags, add_model_flags, add_push_flags


def add_flags(parser: ArgumentParser) -> None:
    add_example_flags(parser)
    parser.add_argument("--input", required=True, nargs="+", help="unlabelled rows: files or a data set")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="for --model in predict and serve")
    add_push_flags(parser)
    parser.add_argument("--answers", type=int, default=3_000, metavar="N", help="the most LM answers (default: 3000)")
    parser.add_argument("--linear", action="store_true", help="never fine-tune an encoder, which is slower")
    parser.add_argument("--no-promise", action="store_true", help="drop the calibration of --model")
    add_classification_flags(parser)
    add_model_flags(parser)
    parser.set_defaults(kind="classification")


def run(flags: Namespace) -> None:
    if not (flags.save or flags.push):
        raise ValueError("Name a folder with --save, or a repo with --push.")
    if flags.save and flags.save.exists() and not flags.save.is_dir():
        raise ValueError(f"{flags.save} is a file. --save takes a folder.")
    from batchicl.cli.models import read_lm_inputs
    from batchicl.cli.output import OutputOptions
    from batchicl.format.location import CONFIG
    from batchicl.format.replacing import listed_in
    from batchicl.saved.writing import check_room_for_student, open_repo
    from batchicl.student import distillation
    from batchicl.student.student import Student

    distillation.check_answers(flags.answers)
    if flags.save:
        check_room_for_student(listed_in(flags.save / CONFIG), flags.save)
    (inputs := read_lm_inputs(flags)).check(flags, OutputOptions())
    if flags.push:
        open_repo(flags.push, flags.private, None, is_personal=True)
    pool, loaded = distillation.pool_of(inputs.traffic.texts()), inputs.load(flags)
    teacher = distillation.teacher_of(loaded.learner, loaded.fit())
    print(inputs.summary, file=sys.stderr)
    student = Student(distillation.distill(teacher, loaded.learner, pool, flags.answers, not flags.linear))
    print(student, *filter(None, [student.predictor.abstention_threshold()]))
    if flags.save:
        student.save_pretrained(flags.save)
        print(f"Saved in {flags.save}.", file=sys.stderr)
    if flags.push:
        url = student.push_to_hub(flags.push, include_examples=flags.push_examples, private=flags.private)
        print(f"Pushed as {url}", file=sys.stderr)
