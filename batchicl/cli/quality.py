"""Estimate how good a model is, from its own examples."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from batchicl.cli.flags import add_any_task_flags, add_model_flags

if TYPE_CHECKING:
    from batchicl.cli.inputs import Inputs
    from batchicl.learner import Learner
    from batchicl.lm_predictor import LMPredictor


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--report", type=Path, action="append", default=[], metavar="FILE", help="also write a .json or an .html"
    )
    add_any_task_flags(parser)
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    if (inputs := read(flags)).task.kind.generates:
        raise ValueError("quality is for labels and spans. For generation, use batchicl evaluate.")
    report(*fitted(inputs, flags), flags)


def read(flags: Namespace) -> "Inputs":
    from batchicl.analysis.estimates import check_report
    from batchicl.cli.models import read_lm_inputs
    from batchicl.cli.output import OutputOptions

    for path in flags.report:
        check_report(path)
        if any(
            name and Path(name).resolve() == path.resolve()
            for name in (flags.examples, flags.unlabelled, flags.calibration)
        ):
            raise ValueError(f"The report {path} would overwrite an input file. Choose another name.")
    (inputs := read_lm_inputs(flags)).check(flags, OutputOptions())
    return inputs


def fitted(inputs: "Inputs", flags: Namespace) -> "tuple[Learner, LMPredictor]":
    loaded = inputs.load(flags)
    threshold = (predictor := loaded.fit()).abstention_threshold()
    print(inputs.summary, *[threshold] * bool(threshold), file=sys.stderr)
    return loaded.learner, predictor


def report(learner: "Learner", predictor: "LMPredictor", flags: Namespace) -> None:
    from batchicl.analysis.estimates import quality_of

    print(found := quality_of(learner, predictor))
    for path in flags.report:
        found.save(path)
