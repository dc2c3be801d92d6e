"""`fit` and `quality`: learn from a file of examples, and say how good the model is."""

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchicl.cli.flags import (
    Command,
    OneFile,
    add_any_task_flags,
    add_model_flags,
    add_push_flags,
    check_destination,
    output_options,
)
from batchicl.cli.next_commands import choose_labeller, model_flags, new_model_folder, saved_model_flags, write_command

if TYPE_CHECKING:
    from batchicl.analysis import Quality
    from batchicl.cli.inputs import InputFiles


def add_fit_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--save", action=OneFile, type=Path, metavar="FOLDER", help="for --model in other commands, and from_pretrained"
    )
    parser.add_argument(
        "--add", action="store_true", help="add the examples to those saved with --model, or relabel them"
    )
    add_push_flags(parser)
    parser.add_argument("--no-promise", action="store_true", help="drop the calibration of --model")
    add_quality_flags(parser)


def add_quality_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--report", type=Path, action="append", default=[], metavar="FILE", help="also write a .json or an .html"
    )
    add_any_task_flags(parser)
    add_model_flags(parser)


def run_fit(flags: Namespace) -> None:
    from batchicl.saved.writing import open_repo

    check_destination(flags)
    inputs = _read(flags)
    if flags.push:
        open_repo(flags.push, flags.private, None, flags.push_examples)
    inputs.announce(model := inputs.fit(inputs.load_model()))
    if flags.save:
        model.save_pretrained(flags.save)
        print(f"Saved in {flags.save}.", file=sys.stderr)
    if not inputs.task.kind.generates:
        _report(model, flags)
    if flags.push:
        url = model.push_to_hub(flags.push, include_examples=flags.push_examples, private=flags.private)
        print(f"Pushed as {url}", file=sys.stderr)


def run_quality(flags: Namespace) -> None:
    inputs = _read(flags)
    if inputs.task.kind.generates:
        raise ValueError("quality is for labels and spans. For generation, use batchicl evaluate.")
    inputs.announce(model := inputs.fit(inputs.load_model()))
    _report(model, flags)


def _read(flags: Namespace) -> "InputFiles":
    from batchicl.cli.inputs import InputFiles

    inputs = InputFiles.read(flags, learns_from_file=True)

    from batchicl.analysis.quality_report import check_report

    sources = [Path(name).resolve() for name in (flags.examples, flags.unlabelled, flags.calibration) if name]
    for path in flags.report:
        check_report(path)
        if path.resolve() in sources:
            raise ValueError(f"The report {path} would overwrite an input file. Choose another name.")
    inputs.check(output_options(flags))
    return inputs


def _report(model: Any, flags: Namespace) -> None:
    from batchicl.analysis import quality

    report = quality(model)
    report = replace(report, source=flags.examples or flags.model, next_step=_next_step(report, model, flags))
    print(report)
    for path in flags.report:
        report.save(path)


def _next_step(report: "Quality", model: Any, flags: Namespace) -> str | None:
    """Go on labelling while that is needed, and otherwise answer the file, if one is known."""
    from batchicl.data.examples import find_input

    source = find_input(flags.examples) if flags.examples else None
    folder = getattr(flags, "save", None) or getattr(flags, "push", None) or (None if flags.examples else flags.model)
    if source and (report.suspects or report.too_few or report.is_too_early):
        # Only the saved model knows the examples that these were added to.
        values = saved_model_flags(flags, folder) if flags.add and folder else model_flags(flags)
        values |= {name: getattr(flags, name) for name in ("instruction", "label_separator", "encoding")}
        return write_command(choose_labeller(flags.examples), [source], values | {"output": flags.examples})
    if not folder:
        return write_command("fit", [], vars(flags) | {"report": None, "save": new_model_folder()})
    unlabelled = None if flags.unlabelled == "none" else flags.unlabelled
    if not (rows := source or unlabelled or flags.examples):
        return None
    values = saved_model_flags(flags, folder) | {
        "input": [rows],
        "input_text_column": flags.input_text_column if rows != flags.examples else None,
        "encoding": flags.encoding,
        "output": "answers.csv",
    }
    return write_command(model.predictor_.task.kind.method, [], values)


FIT = Command(
    "Fit a model on a file of examples, say how good it is, and save it.",
    "--examples labels.jsonl --save router",
    "examples save model unlabelled text_column label_column instruction report add push",
    add_fit_flags,
    run_fit,
)
QUALITY = Command(
    "Estimate how good a model is, from its own examples.",
    "--model router --report quality.html",
    "model examples unlabelled text_column label_column report",
    add_quality_flags,
    run_quality,
)
