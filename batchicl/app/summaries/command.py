"""The `summarise` command: from its flags to a printed summary and any reports."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchicl.app.cli.flags import Command, add_classification_flags, add_example_flags, add_model_flags
from batchicl.app.summaries.grouping.flags import add_group_flags, read_groups
from batchicl.options import DEFAULT_MODEL

if TYPE_CHECKING:
    from batchicl.app.cli.inputs import InputFiles
    from batchicl.app.summaries.checking.class_names import ClassNames
    from batchicl.app.summaries.checking.matching import Matched
    from batchicl.app.summaries.earlier_answers import EarlierAnswers
    from batchicl.app.summaries.summary import Summary
    from batchicl.data.table import Table
    from batchicl.task.template import Fields


def add_flags(parser: ArgumentParser) -> None:
    """Add the flags of `summarise`."""
    parser.add_argument("input", nargs="+", help="the rows, or the output of predict. Several files are compared.")
    parser.add_argument(
        "--checked", nargs="+", action="extend", default=[], metavar="FILE", help="from label --check, for intervals"
    )
    parser.add_argument(
        "--prediction-column", metavar="NAME", help="where the output of predict has several (default: the newest)"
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
    """Print the summary of the files that the flags name, and write any reports."""
    _check_reports(flags)
    summary = build_summary(flags)
    print(summary)
    for path in flags.report:
        summary.save(path)
        print(f"Wrote {path}.", file=sys.stderr)


def build_summary(typed: Namespace) -> "Summary":
    """Summarise the files that the flags name. They are all read and checked before a model is loaded."""
    from batchicl.app.cli.inputs import load_lm_model
    from batchicl.app.cli.reading_texts import read_input, stream_texts
    from batchicl.app.summaries.checking.checks import Checks
    from batchicl.app.summaries.class_summary import summarise_answers, summarise_model
    from batchicl.app.summaries.next_steps import NextSteps
    from batchicl.app.summaries.topic_summary import summarise_topics

    flags = copy(typed)
    flags.model = typed.model or DEFAULT_MODEL
    inputs = _read_model_inputs(flags, is_named=typed.model is not None)
    table, found = (inputs.table, inputs.columns) if inputs else read_input(flags, None)
    assert table is not None
    if not table.count:
        raise ValueError(f"{table.name} has no rows.")
    rows = partial(stream_texts, table, found)
    groups = read_groups(table, flags)
    answers = _read_answers(table, flags, has_model=bool(inputs or typed.model))

    classes: list[Any] = []
    multilabel = False
    if inputs:
        classes, multilabel = inputs.task.class_array().tolist(), inputs.task.kind.multilabel
    elif answers:
        classes, multilabel = answers.classes, answers.multilabel
    matched = None
    merged = {}
    if flags.checked:
        matched, class_names = _read_checks(table, found, classes, multilabel, flags)
        classes, merged = class_names.classes, class_names.merged

    if inputs:
        model = inputs.fit_and_announce()
        if merged:
            answers = _answer_rows(model, rows())
    checks = matched.checks if matched else Checks()
    if answers:
        checks = replace(checks, notes=(*answers.notes, *checks.notes))
        summary = summarise_answers(answers.merge(merged).table, rows, groups, checks)
    elif inputs:
        summary = summarise_model(model, rows, groups, checks)
    else:
        summary = summarise_topics(load_lm_model(flags), rows, groups)
    steps = NextSteps(typed, table, inputs, classes, multilabel, matched)
    return replace(summary, source=_name_files(flags.input), next_step=steps.write(summary))


def _name_files(paths: list[str]) -> str:
    """List the files in words, without their folders unless two have the same name."""
    names = [Path(path).name for path in paths]
    *earlier, last = names if len(set(names)) == len(names) else paths
    return " and ".join(filter(None, [", ".join(earlier), last]))


def _read_model_inputs(flags: Namespace, is_named: bool) -> "InputFiles | None":
    """Read the task, if the flags give a model with classes."""
    from batchicl.app.cli.inputs import InputFiles, find_saved

    saved = find_saved(flags) if is_named else None
    if flags.examples or flags.descriptions or (saved and saved.task is not None):
        return InputFiles.read(flags, "predict", takes_student=True)
    return None


def _read_answers(table: "Table", flags: Namespace, has_model: bool) -> "EarlierAnswers | None":
    from batchicl.app.summaries.earlier_answers import EarlierAnswers, has_answers

    if has_model and flags.prediction_column:
        raise ValueError("--prediction-column counts earlier answers. Leave out it, or --model and --examples.")
    if has_model or not (flags.prediction_column or has_answers(table)):
        return None
    answers = EarlierAnswers.read(table, flags.prediction_column)
    if not answers.classes:
        raise ValueError(f"No row of {table.name} has a prediction.")
    return answers


def _read_checks(
    table: "Table", found: list[int], classes: list[Any], multilabel: bool, flags: Namespace
) -> tuple["Matched", "ClassNames"]:
    from batchicl.app.summaries.checking.class_names import ClassNames
    from batchicl.app.summaries.checking.matching import match_checks, read_check_files
    from batchicl.app.summaries.checking.sources import InputRows

    if not classes:
        raise ValueError("--checked corrects a model's answers. Name one with --model, or pass the output of predict.")
    files = read_check_files(flags.checked, multilabel, flags.label_separator)
    names = ClassNames(classes, files, flags.new_class)
    return match_checks(InputRows.read(table, found), files, names, multilabel, flags.encoding), names


def _answer_rows(model: Any, texts: Iterable["Fields"]) -> "EarlierAnswers":
    """Answer as `predict` does, since classes can be merged in a model's answers but not in the model."""
    import pandas as pd

    from batchicl.app.answering.columns import OutputColumns, OutputOptions
    from batchicl.app.answering.jobs import PAGE_ROWS
    from batchicl.app.summaries.earlier_answers import EarlierAnswers
    from batchicl.data.writing import batched

    output = OutputColumns(model, OutputOptions())
    cells = [answer.values for page in batched(texts, PAGE_ROWS) for answer in output(page)]
    table = pd.DataFrame(cells, columns=[column.name for column in output.columns], dtype=object)
    note = "The model still tells the merged classes apart. Until it is fitted with one, new topics are not looked for."
    return EarlierAnswers(table.astype({"confidence": float}), (note,))


def _check_reports(flags: Namespace) -> None:
    from batchicl.app.summaries.report.saving import check_report
    from batchicl.data.reading import split_source

    named = *flags.input, *flags.checked, flags.examples, flags.unlabelled, flags.off_topic, flags.calibration
    sources = [Path(split_source(name)[0]).resolve() for name in (*named, flags.descriptions) if name]
    for path in flags.report:
        check_report(path)
        if path.resolve() in sources:
            raise ValueError(f"The report {path} would overwrite an input file. Choose another name.")


SUMMARISE = Command(
    "Say what a file holds: each class's share, how that changes, and any new topics.",
    "tickets.csv --model router --checked checked.jsonl --by created --report summary.html",
    "input model checked by period report text_column",
    add_flags,
    run,
)
