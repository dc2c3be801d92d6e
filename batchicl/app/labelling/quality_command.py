"""The `quality` command, which says how good a model is. `fit` reads its inputs and reports in the same way."""

import shlex
import warnings
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from batchicl.app.cli.flags import Command, add_any_task_flags, add_model_flags, output_options

if TYPE_CHECKING:
    from batchicl.app.cli.inputs import InputFiles
    from batchicl.prediction.model import Model


def add_quality_flags(parser: ArgumentParser) -> None:
    """Add the flags of `quality`, all of which `fit` has too."""
    parser.add_argument(
        "--report", type=Path, action="append", default=[], metavar="FILE", help="also write a .json or an .html"
    )
    add_any_task_flags(parser)
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    """Fit the model that the flags give, and report its quality."""
    inputs = read_inputs(flags)
    if inputs.task.kind.generates:
        raise ValueError("quality is for labels and spans. For generation, use batchicl score or batchicl evaluate.")
    if flags.examples and inputs.saved and inputs.saved.task is not None:
        scoring = shlex.join(["batchicl", "score", flags.examples, "--model", flags.model])
        warnings.warn(
            f"This does not score {flags.model} as it was saved. It sets the saved examples aside, and refits on the "
            f"rows of {flags.examples}. To score the saved model on those rows, run: {scoring}",
            stacklevel=2,
        )
    report_quality(inputs.fit_and_announce(), flags)


def read_inputs(flags: Namespace) -> "InputFiles":
    """Read the files that the flags name, and check that the reports can be written. No model is loaded yet."""
    from batchicl.app.cli.inputs import InputFiles

    inputs = InputFiles.read(flags, learns_from_file=True)
    _check_reports(flags)
    inputs.check(output_options(flags))
    return inputs


def report_quality(model: "Model", flags: Namespace) -> None:
    """Print a fitted model's quality with the step to take next, and write any reports."""
    from batchicl.app.labelling.next_step import choose_next_step
    from batchicl.app.labelling.quality import quality

    report = quality(model)
    step = choose_next_step(report, model.predictor_.task.kind.method, flags)
    source = flags.examples or flags.model
    if flags.add:
        source = f"{flags.model} and {flags.examples}"
    report = replace(report, source=source, next_reason=step.reason, next_step=step.command)
    print(report)
    for path in flags.report:
        report.save(path)


def _check_reports(flags: Namespace) -> None:
    from batchicl.app.labelling.quality_report import check_report

    sources = [Path(name).resolve() for name in (flags.examples, flags.unlabelled, flags.calibration) if name]
    for path in flags.report:
        check_report(path)
        if path.resolve() in sources:
            raise ValueError(f"The report {path} would overwrite an input file. Choose another name.")


QUALITY = Command(
    "Estimate how good a model is, from its own examples.",
    "--model router --report quality.html",
    "model examples unlabelled text_column label_column report",
    add_quality_flags,
    run,
)
