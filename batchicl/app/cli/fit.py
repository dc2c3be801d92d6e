"""`fit` and `quality`: learn from a file of examples, and say how good the model is."""

import os
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from batchicl.app.cli.flags import (
    Command,
    OneFile,
    add_any_task_flags,
    add_model_flags,
    add_push_flags,
    check_destination,
    output_options,
)
from batchicl.app.cli.next_commands import (
    choose_labeller,
    fit_command,
    labels_suffix,
    model_flags,
    new_model_folder,
    number_names,
    saved_model_flags,
    write_command,
)

if TYPE_CHECKING:
    from batchicl.app.cli.inputs import InputFiles
    from batchicl.app.labelling.quality_report import Quality

# It stands in a recommended command where only the user knows the file.
YOUR_FILE = "YOUR_FILE"


class Step(NamedTuple):
    reason: str
    command: str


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
    from batchicl.app.cli.inputs import InputFiles

    inputs = InputFiles.read(flags, learns_from_file=True)

    from batchicl.app.labelling.quality_report import check_report

    sources = [Path(name).resolve() for name in (flags.examples, flags.unlabelled, flags.calibration) if name]
    for path in flags.report:
        check_report(path)
        if path.resolve() in sources:
            raise ValueError(f"The report {path} would overwrite an input file. Choose another name.")
    inputs.check(output_options(flags))
    return inputs


def _report(model: Any, flags: Namespace) -> None:
    from batchicl.app.labelling.quality import quality

    report = quality(model)
    step = _next_step(report, model.predictor_.task.kind.method, flags)
    source = f"{flags.model} and {flags.examples}" if flags.add else flags.examples or flags.model
    report = replace(report, source=source, next_reason=step.reason, next_step=step.command)
    print(report)
    for path in flags.report:
        report.save(path)


def _next_step(report: "Quality", method: str, flags: Namespace) -> Step:
    """Go on labelling while the figures ask for that and it can be done. Otherwise save the model, or else use it."""
    from batchicl.data.examples import find_input

    source = find_input(flags.examples) if flags.examples else None
    folder = _find_saved_model(flags)
    lack = _say_what_is_lacking(report)
    if source and (step := _go_on_labelling(report, lack, source, folder, flags)):
        return step
    if folder and lack and (_unlabelled_file(flags) or not flags.examples):
        return _start_labelling(lack, folder, flags)
    if folder and report.suspects and not flags.examples:
        reason = f"Some labels are in doubt. Correct or confirm them in their file, and put its name for {YOUR_FILE}."
        return Step(reason, fit_command(saved_model_flags(flags, folder), YOUR_FILE, adds=True))

    if lack:
        remedy = f"No row of {source} is left to label, so label more texts" if source else "Label more texts"
        opening = f"{lack} {remedy} before you rely on the model. Meanwhile,"
    elif report.suspects:
        opening = "Some labels are in doubt. If one is wrong, correct it in its file and fit again. Otherwise,"
    else:
        opening = f"No label is in doubt. If the {report.measure} of about {report.accuracy:.0%} is enough for you,"
    if not folder:
        values = vars(flags) | {"report": None, "push": None, "private": None, "save": new_model_folder()}
        return Step(f"{opening} this saves the model.", write_command("fit", [], values))
    rows = source or _unlabelled_file(flags) or flags.examples or YOUR_FILE
    values = saved_model_flags(flags, folder) | {
        "input": [rows],
        "input_text_column": flags.input_text_column if rows != flags.examples else None,
        "encoding": flags.encoding,
        "output": "answers.csv",
    }
    return Step(f"{opening} this answers the rows of {_name_file(rows)}.", write_command(method, [], values))


def _find_saved_model(flags: Namespace) -> str | None:
    """Name the folder or repo that has this very model, with its examples."""
    if getattr(flags, "save", None):
        return str(flags.save)
    if getattr(flags, "push", None) and flags.push_examples:
        return flags.push
    return None if flags.examples else flags.model


def _say_what_is_lacking(report: "Quality") -> str | None:
    """Give the reason, if the figures ask for more labels."""
    if report.is_too_early or not report.rows:
        return "There are too few labels to tell how good the model is."
    return "Some classes have under three examples." if report.too_few else None


def _go_on_labelling(
    report: "Quality", lack: str | None, source: str, folder: str | None, flags: Namespace
) -> Step | None:
    """Open the labels file again, if it has a label in doubt, or its `source` has the rows that are lacking."""
    from batchicl.data.examples import find_labels_file, has_rows_left

    sheet = find_labels_file(flags.examples)
    assert sheet is not None
    needs_rows = bool(lack) and has_rows_left(source, sheet, flags.encoding)
    # After --add, a doubt may be of an earlier file.
    has_doubts = not {suspect.place for suspect in report.suspects}.isdisjoint(sheet.row_names.values())
    if not (needs_rows or has_doubts):
        return None
    labeller = choose_labeller(flags.examples)
    reasons = [f"{lack} Label more rows of {source}."] if needs_rows else []
    if has_doubts:
        where = "under Review on the page" if labeller == "label" else f"in {flags.examples}"
        reasons.append(f"Some labels are in doubt. Correct or confirm them {where}.")
    if labeller == "suggest" and not needs_rows:  # which would only add rows
        values = vars(flags) | {"report": None, "save": getattr(flags, "save", None) or new_model_folder()}
        return Step(f"{reasons[0]} Then fit again.", write_command("fit", [], values))
    # Only the saved model knows the examples that these were added to.
    values = saved_model_flags(flags, folder) if flags.add and folder else model_flags(flags)
    values |= {name: getattr(flags, name) for name in ("instruction", "label_separator", "encoding")}
    return Step(" ".join(reasons), write_command(labeller, [source], values | {"output": flags.examples}))


def _start_labelling(lack: str, folder: str, flags: Namespace) -> Step:
    """Start a new labels file, to add to the saved model."""
    rows = _unlabelled_file(flags) or YOUR_FILE
    output = next(name for name in number_names("labels", labels_suffix()) if not os.path.exists(name))
    values = saved_model_flags(flags, folder) | {"text_column": flags.input_text_column, "encoding": flags.encoding}
    command = write_command(choose_labeller(output), [rows], values | {"output": output})
    return Step(f"{lack} Label more rows of {_name_file(rows)}.", command)


def _unlabelled_file(flags: Namespace) -> str | None:
    return None if flags.unlabelled == "none" else flags.unlabelled


def _name_file(name: str) -> str:
    return f"a file of texts, whose name goes in place of {YOUR_FILE}" if name == YOUR_FILE else name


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
