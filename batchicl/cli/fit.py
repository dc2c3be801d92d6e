"""Fit a model on a file of examples, say how good it is, and save it."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from batchicl.cli import quality
from batchicl.cli.flags import add_push_flags


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--save", type=Path, metavar="FOLDER", help="for --model in other commands, and from_pretrained"
    )
    parser.add_argument(
        "--add", action="store_true", help="add the examples to those saved with --model, or relabel them"
    )
    add_push_flags(parser)
    parser.add_argument("--no-promise", action="store_true", help="drop the calibration of --model")
    quality.add_flags(parser)


def run(flags: Namespace) -> None:
    if not (flags.save or flags.push):
        raise ValueError("Name a folder with --save, or a repo with --push. To keep nothing, use batchicl quality.")
    if flags.save and flags.save.exists() and not flags.save.is_dir():
        raise ValueError(f"{flags.save} is a file. --save takes a folder.")
    inputs = quality.read(flags)
    if flags.push:
        from batchicl.saved.writing import open_repo

        open_repo(flags.push, flags.private, None, flags.push_examples)
    learner, predictor = quality.fitted(inputs, flags)
    if flags.save:
        learner.snapshot(predictor, include_examples=True, include_state=True).save(flags.save)
        print(f"Saved in {flags.save}.", file=sys.stderr)
    if not predictor.task.kind.generates:
        quality.report(learner, predictor, flags)
    if flags.push:
        snapshot = learner.snapshot(predictor, flags.push_examples, include_state=True)
        print(f"Pushed as {snapshot.push(flags.push, flags.private, None, 'Upload a batchicl model')}", file=sys.stderr)
