"""What to run after a report of quality: label more rows, correct labels, save the model, or use it."""

import os
from argparse import Namespace
from typing import NamedTuple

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
from batchicl.app.labelling.quality_report import Quality
from batchicl.data.labels_input import find_input, find_labels_file, has_rows_left
from batchicl.data.labels_sheet import field_columns
from batchicl.task.task import text_key

# This stands in a recommended command where only the user knows the file.
YOUR_FILE = "YOUR_FILE"


class Step(NamedTuple):
    """A shell command to run next, with the reason for it."""

    reason: str
    command: str


def choose_next_step(report: Quality, method: str, flags: Namespace) -> Step:
    """Choose the command to run after `fit` or `quality`.

    Labelling goes on while the figures ask for that and it can be done. Otherwise the model is saved, or if it is saved
    already, used with the command `method`.
    """
    source = find_input(flags.examples) if flags.examples else None
    folder = _find_saved_model(flags)
    lack = _say_what_is_lacking(report)
    if source:
        step = _go_on_labelling(report, lack, source, folder, flags)
        if step:
            return step
    if folder and lack and (_unlabelled_file(flags) or not flags.examples):
        return _start_labelling(lack, folder, flags)
    if folder and _has_unseen_disagreements(report, flags):
        return _review_disagreements(source, folder, flags)
    if folder and report.suspects and not flags.examples:
        reason = f"Some labels are in doubt. Correct or confirm them in their file, and put its name for {YOUR_FILE}."
        return Step(reason, fit_command(saved_model_flags(flags, folder), YOUR_FILE, adds=True))

    opening = _state_reservations(report, lack, source)
    if folder:
        return _use_model(opening, method, source, folder, flags)
    values = vars(flags) | {"report": None, "push": None, "private": None, "save": new_model_folder()}
    return Step(f"{opening} this saves the model.", write_command("fit", [], values))


def _state_reservations(report: Quality, lack: str | None, source: str | None) -> str:
    """Return the start of the reason for a step that leaves labelling behind. The step completes its last sentence."""
    if lack:
        remedy = f"No row of {source} is left to label, so label more texts" if source else "Label more texts"
        return f"{lack} {remedy} before you rely on the model. Meanwhile,"
    if report.suspects:
        return "Some labels are in doubt. If one is wrong, correct it in its file and fit again. Otherwise,"
    if report.disagreements:
        return "None of your own labels is in doubt, but some of the teacher's are. With those as they are,"
    return f"No label is in doubt. If the {report.measure} of about {report.accuracy:.0%} is enough for you,"


def _use_model(opening: str, method: str, source: str | None, folder: str, flags: Namespace) -> Step:
    """Answer the likeliest file of texts with the saved model."""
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


def _say_what_is_lacking(report: Quality) -> str | None:
    """Give the reason, if the figures ask for more labels."""
    if report.is_too_early or not report.rows:
        return "There are too few labels to tell how good the model is."
    return "Some classes have under three examples." if report.too_few else None


def _go_on_labelling(
    report: Quality, lack: str | None, source: str, folder: str | None, flags: Namespace
) -> Step | None:
    """Open the labels file again, if it has a label in doubt, or its `source` has the rows that are lacking."""
    sheet = find_labels_file(flags.examples)
    assert sheet is not None
    needs_rows = bool(lack) and has_rows_left(source, sheet, flags.encoding)
    # After --add, a doubt may be of an earlier file.
    doubted_places = {suspect.place for suspect in report.suspects}
    has_doubts = not doubted_places.isdisjoint(sheet.row_names.values())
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
    # Only the saved model knows the examples that these were added to, and those that a teacher labelled.
    has_other_examples = flags.add or "taught" in report.left_out
    values = saved_model_flags(flags, folder) if has_other_examples and folder else model_flags(flags)
    values |= {name: getattr(flags, name) for name in ("instruction", "label_separator", "encoding")}
    return Step(" ".join(reasons), write_command(labeller, [source], values | {"output": flags.examples}))


def _start_labelling(lack: str, folder: str, flags: Namespace) -> Step:
    """Start a new labels file, to add to the saved model."""
    rows = _unlabelled_file(flags) or YOUR_FILE
    output = _new_labels_file()
    values = saved_model_flags(flags, folder) | {"text_column": flags.input_text_column, "encoding": flags.encoding}
    command = write_command(choose_labeller(output), [rows], values | {"output": output})
    return Step(f"{lack} Label more rows of {_name_file(rows)}.", command)


def _has_unseen_disagreements(report: Quality, flags: Namespace) -> bool:
    """Tell whether the labels file lacks any of the disagreements. Those that it has were skipped, or left blank."""
    sheet = find_labels_file(flags.examples) if flags.examples and report.disagreements else None
    seen = set()
    if sheet is not None:
        fields = field_columns(sheet) or ["text"]
        seen = {text_key(str(record.get(name) or "") for name in fields) for _, record in sheet.records()}
    return any(text_key(each.text) not in seen for each in report.disagreements)


def _review_disagreements(source: str | None, folder: str, flags: Namespace) -> Step:
    """Label the rows on which the teacher and the saved model disagree, in the present labels file if there is one."""
    rows = source or _unlabelled_file(flags) or YOUR_FILE
    output = flags.examples if source else _new_labels_file()
    values = saved_model_flags(flags, folder) | {
        "text_column": flags.input_text_column,
        "encoding": flags.encoding,
        "disagreements": True,
        "output": output,
    }
    reason = f"The model disagrees with its teacher on some rows. Review them in {_name_file(rows)}."
    return Step(reason, write_command(choose_labeller(output), [rows], values))


def _new_labels_file() -> str:
    return next(name for name in number_names("labels", labels_suffix()) if not os.path.exists(name))


def _unlabelled_file(flags: Namespace) -> str | None:
    return None if flags.unlabelled == "none" else flags.unlabelled


def _name_file(name: str) -> str:
    return f"a file of texts, whose name goes in place of {YOUR_FILE}" if name == YOUR_FILE else name
