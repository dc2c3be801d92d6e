"""Say what a file holds: each class's share, how that changes, and any new topics."""

import shlex
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchicl.cli.flags import Command, add_classification_flags, add_example_flags, add_model_flags
from batchicl.cli.grouping import add_group_flags, read_groups
from batchicl.options import DEFAULT_MODEL
from batchicl.utils.extras import missing

if TYPE_CHECKING:
    from batchicl.cli.inputs import InputFiles
    from batchicl.data.table import Table


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("input", nargs="+", help="the rows, or the output of predict. Several files are compared.")
    parser.add_argument(
        "--checked", nargs="+", action="extend", default=[], metavar="FILE", help="from label --check, for intervals"
    )
    add_group_flags(parser)
    parser.add_argument(
        "--report", type=Path, action="append", default=[], metavar="FILE", help="also write an .html, .csv or .xlsx"
    )
    add_example_flags(parser)
    add_classification_flags(parser)
    add_model_flags(parser)
    parser.set_defaults(model=None)


def run(flags: Namespace) -> None:
    from batchicl.analysis.summaries import summarise_rows
    from batchicl.cli.inputs import InputFiles, find_saved, load_lm_model, read_input, stream_texts
    from batchicl.data import columns
    from batchicl.data.checks import Checks

    _check_reports(flags)
    is_named = flags.model is not None
    flags.model = flags.model or DEFAULT_MODEL
    saved = find_saved(flags) if is_named else None
    inputs = None
    if flags.examples or flags.descriptions or (saved and saved.task is not None):
        inputs = InputFiles.read(flags, "predict", takes_student=True)
    table, found = (inputs.table, inputs.columns) if inputs else read_input(flags, None)
    assert table is not None
    if not table.count:
        raise ValueError(f"{table.name} has no rows.")
    rows = partial(stream_texts, table, found)
    groups = read_groups(table, flags)
    checked = _read_checked(rows, table, groups[1], flags) if flags.checked else {}
    if inputs:
        inputs.announce(model := inputs.fit(inputs.load_model()))
    elif not is_named and columns.has_columns(table, ["prediction"]):
        model = _read_predictions(table)
    elif checked:
        raise ValueError("--checked corrects a model's answers. Name one with --model, or pass the output of predict.")
    else:
        model = load_lm_model(flags)
    summary = summarise_rows(model, rows, groups, Checks(checked))
    source = " and ".join(Path(name).name for name in flags.input)
    summary = replace(summary, source=source, next_step=_next_step(summary, flags, inputs))
    print(summary)
    for path in flags.report:
        summary.save(path)
        print(f"Wrote {path}.", file=sys.stderr)


def _check_reports(flags: Namespace) -> None:
    from batchicl.analysis.summary_report import check_report
    from batchicl.data.reading import split_source

    named = *flags.input, *flags.checked, flags.examples, flags.unlabelled, flags.off_topic, flags.calibration
    sources = [Path(split_source(name)[0]).resolve() for name in (*named, flags.descriptions) if name]
    for path in flags.report:
        check_report(path)
        if path.resolve() in sources:
            raise ValueError(f"The report {path} would overwrite an input file. Choose another name.")


def _read_checked(rows: Any, table: "Table", members: Any, flags: Namespace) -> dict[int, Any]:
    """Files that are compared may each have been checked as far as the user liked."""
    import numpy as np

    from batchicl.data.checks import key_of, match_checks, read_checks

    answers = read_checks(flags.checked, flags.encoding)
    keys = np.fromiter(map(key_of, rows()), np.uint64)
    parts = {table.name: keys}
    if not flags.by:
        parts = {name: np.where(members == at, keys, 0) for at, name in enumerate(dict.fromkeys(flags.input))}
    checked = {row: label for name, own in parts.items() for row, label in match_checks(own, answers, name).items()}
    if not checked:
        raise ValueError(f"{flags.checked[0]} has no answer for the first row that is drawn from {table.name}.")
    return checked


def _read_predictions(table: "Table") -> Any:
    import pandas as pd

    from batchicl.data.columns import has_columns, named_column
    from batchicl.data.records import parse_json
    from batchicl.data.table import is_blank
    from batchicl.data.writing import without_guard

    names = [name for name in ("prediction", "confidence") if has_columns(table, [name])]
    places = [named_column(table, name, "the output of predict") for name in names]
    cells = (
        [None if is_blank(row.cells[at]) else without_guard(row.cells[at]) for at in places] for row in table.rows()
    )
    answers = pd.DataFrame(cells, columns=names, dtype=object)
    labels = answers["prediction"].dropna()
    if all(isinstance(label, str) and label.startswith(('["', "[]")) for label in labels):
        answers["prediction"] = labels.map(lambda label: parse_json(label, Path(table.name)))
    if "confidence" in answers:
        answers["confidence"] = pd.to_numeric(answers["confidence"].astype(str).str.replace(",", "."), "coerce")
    return answers


def _next_step(summary: Any, flags: Namespace, inputs: "InputFiles | None") -> str | None:
    """Name a command that this install can run with this model. Choosing rows needs an LM, and checking them none."""
    model = ["--model", flags.model] if inputs and not flags.examples else []
    has_lm = bool(find_spec("torch")) and not (inputs and inputs.is_student)
    # Without the server there is no page, and rows are labelled in a spreadsheet.
    labeller, suffix = ("suggest", ".csv") if missing("serve") else ("label", ".jsonl")
    if summary.shares.empty:
        return shlex.join(["batchicl", labeller, flags.input[0], "--output", f"labels{suffix}"]) if has_lm else None
    if summary.checks:
        offer = ["batchicl", "suggest", flags.input[-1], *model, "--output", "new_topic.csv"]
        return shlex.join(offer) if summary.unfamiliar and model and has_lm else None
    checks = [f"{Path(name).stem}_checked{suffix}" for name in flags.input]
    commands = [
        ["batchicl", labeller, name, *model, "--check", "--output", to]
        for name, to in zip(flags.input, checks, strict=True)
    ]
    return f"{'; '.join(map(shlex.join, commands))}; and then this again with --checked {shlex.join(checks)}"


SUMMARISE = Command(
    "Say what a file holds: each class's share, how that changes, and any new topics.",
    "tickets.csv --model router --checked checked.jsonl --by created --report summary.html",
    "input model checked by period report text_column",
    add_flags,
    run,
)
