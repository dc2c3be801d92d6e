"""The commands `predict`, `generate` and `extract`: from their flags to a finished job."""

import os
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from batchicl.app.cli.flags import (
    Command,
    OneFile,
    add_classification_flags,
    add_example_flags,
    add_generation_flags,
    add_label_flags,
    add_model_flags,
    add_wording_flags,
    output_options,
)

if TYPE_CHECKING:
    from batchicl.app.cli.inputs import InputFiles
    from batchicl.app.teaching.student import Student
    from batchicl.task.task import Task

_CASCADE_HINT = "With --agreement 0.97, a quick student answers the rows that it is sure of."


def add_predict_flags(parser: ArgumentParser) -> None:
    """Add the flags of `predict`."""
    add_file_flags(parser)
    add_classification_flags(parser)
    add_label_flags(parser.add_argument_group("answers"))
    cascade = parser.add_argument_group("a big file")
    cascade.add_argument(
        "--agreement", type=float, metavar="P", help="let a student answer, while this share equals the LM's answers"
    )
    cascade.add_argument(
        "--student", action=OneFile, metavar="NAME", help="for --agreement (default: one is taught on the input)"
    )
    add_model_flags(parser)


def add_generate_flags(parser: ArgumentParser) -> None:
    """Add the flags of `generate`."""
    add_file_flags(parser)
    wording = add_wording_flags(parser)
    wording.add_argument(
        "--schema",
        action=OneFile,
        type=Path,
        metavar="FILE",
        help="a JSON Schema (default: inferred from JSON answers)",
    )
    add_generation_flags(parser.add_argument_group("answers"))
    add_model_flags(parser)


def add_extract_flags(parser: ArgumentParser) -> None:
    """Add the flags of `extract`."""
    add_file_flags(parser, "html")
    parser.add_argument("--min-confidence", type=float, default=0.0, metavar="P", help="leave out spans under this")
    add_model_flags(parser)


def add_file_flags(parser: ArgumentParser, *formats: str) -> None:
    """Add the flags for the examples, the input and the output. `formats` are any output formats beside the tables'."""
    add_example_flags(parser)
    parser.set_defaults(formats=formats, agreement=None)
    parser.add_argument(
        "--input", required=True, nargs="+", action="extend", help="files, a folder of documents or a data set"
    )
    parser.add_argument(
        "--output", action=OneFile, default="-", help="a .csv, .tsv, .xlsx, .jsonl or .parquet (default: stdout)"
    )
    parser.add_argument(
        "--format", choices=["csv", "tsv", "xlsx", "jsonl", "parquet", *formats], help="(default: by name, else csv)"
    )
    parser.add_argument("--restart", action="store_true", help="discard an unfinished job for this output")


def run_predict(flags: Namespace) -> None:
    """Run `predict`, which has some flags that the other two commands lack."""
    if flags.student and flags.agreement is None:
        raise ValueError("--student needs --agreement. For a student alone, pass it as --model.")
    flags.in_scope |= bool(flags.off_topic)
    run_job(flags, "predict")


def run_job(flags: Namespace, method: str) -> None:
    """Answer the rows of the input with the model's `method`. All input is checked before the model is loaded."""
    from batchicl.app.answering.columns import OutputColumns
    from batchicl.app.answering.jobs import PAGE_ROWS, STUDENT_PAGE_ROWS, Job
    from batchicl.app.answering.processes import join_processes
    from batchicl.app.cli.inputs import InputFiles
    from batchicl.app.summaries.topics.new_topics import RunningSample
    from batchicl.data.writing import check_fits_sheet
    from batchicl.utils.disk_cache import DiskCache

    options = output_options(flags)
    path, file_format = _choose_output(flags)
    inputs = InputFiles.read(flags, method, takes_student=method == "predict")
    inputs.check(options)
    table = inputs.table
    has_spans = inputs.task.kind.has_spans
    assert table is not None
    if file_format == "xlsx" and not has_spans:
        check_fits_sheet(row.cells for row in table.rows())
    student = None if flags.agreement is None else _check_cascade(flags, inputs)
    with join_processes(flags.device) as group:
        is_shown = flags.progress and group.rank == 0
        model = inputs.load_model(device=group.device, progress=is_shown)
        calibration = inputs.calibration or inputs.saved_calibration
        identity = model.identity(inputs.task) | {
            "the input": [table.digest, inputs.columns],
            "the labels": repr(inputs.task.classes),
            "the calibration": [calibration and calibration.digest(), flags.no_promise],
            "the answer options": asdict(options),
            "the cascade": [flags.agreement, student and student.identity()],
        }

        def prepare() -> OutputColumns:
            inputs.fit(model)
            if is_shown:
                inputs.announce(model)
            answering = model
            if flags.agreement is not None:
                from batchicl.app.teaching.cascade_setup import cascade_model  # which needs torch

                answering = cascade_model(model, inputs.texts, flags.agreement, student)
            return OutputColumns(answering, options, RunningSample() if method == "predict" else None)

        is_slow = method == "predict" and flags.agreement is None and not inputs.is_student
        job = Job(
            table,
            inputs.columns,
            path,
            file_format,
            identity,
            restart=flags.restart,
            progress=is_shown,
            verbatim=has_spans,
            page_rows=STUDENT_PAGE_ROWS if inputs.is_student else PAGE_ROWS,
            hint=_CASCADE_HINT if is_slow else None,
            cache=DiskCache(flags.cache_dir, flags.disk_cache),
        )
        job.run(group, prepare)


def _check_cascade(flags: Namespace, inputs: "InputFiles") -> "Student | None":
    """Refuse flags that do not go with --agreement. Return the student that --student names, if any."""
    from batchicl.app.cli.inputs import load_student
    from batchicl.app.teaching.cascade import check_agreement

    check_agreement(flags.agreement)
    for name in ("explain", "uncertainty", "min_confidence"):
        if getattr(flags, name):
            raise ValueError(f"--{name.replace('_', '-')} needs the LM for every row. Leave out it or --agreement.")
    if inputs.calibration or inputs.saved_calibration:
        raise ValueError(
            "A guaranteed precision holds for the LM alone. Leave out --agreement, or answer every row with "
            "--no-promise. A student can also keep a guarantee by itself: see batchicl distill."
        )
    if not flags.student:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            raise ValueError("Under torchrun, first run batchicl distill, and then pass its result as --student.")
        return None
    student = load_student(flags.student, flags)
    if _outline(student.predictor_.task) != _outline(inputs.task):
        raise ValueError(f"{flags.student} was taught another task than that of {flags.model}.")
    return student


def _outline(task: "Task") -> tuple[object, ...]:
    """Return what a student and its teacher must have in common: the kind, the classes and the number of fields."""
    return task.kind.name, task.classes, len(task.template.fields)


def _choose_output(flags: Namespace) -> tuple[Path | None, str]:
    """Return the output's path, which is None for standard output, and its format."""
    from batchicl.data.writing import FORMATS

    if flags.output in ("-", "/dev/stdout"):
        return None, flags.format or "csv"
    formats = FORMATS | {f".{name}": name for name in flags.formats}
    path = Path(os.path.realpath(flags.output) if os.path.islink(flags.output) else flags.output)
    file_format = flags.format or formats.get(Path(flags.output).suffix.lower())
    if not file_format:
        raise ValueError(f"The name of {path} must end in one of {', '.join(formats)}, or else pass --format.")
    if os.environ.get("RANK", "0") == "0":  # other processes write nothing
        _check_writable(path)
        _check_is_no_input(path, flags)
    return path, file_format


def _check_writable(path: Path) -> None:
    is_other_than_file = path.exists() and not path.is_file()
    if is_other_than_file or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"Cannot write {path}: it must be a file in an existing, writable folder.")


def _check_is_no_input(path: Path, flags: Namespace) -> None:
    """Refuse an output that is one of the files that the flags name, or that exists in a data set's folder."""
    from batchicl.data.reading import split_source

    if not path.exists():
        return
    places = [path, *path.resolve().parents]
    names = [flags.examples, *flags.input, flags.unlabelled, flags.off_topic, flags.calibration, flags.descriptions]
    names.append(getattr(flags, "schema", None))
    for name in filter(None, names):
        source = split_source(str(name))[0]
        if os.path.exists(source) and any(place.samefile(source) for place in places):
            raise ValueError(f"The output {path} would overwrite an input file. Choose another name.")


PREDICT = Command(
    "Classify the rows of a file.",
    "--model router --input tickets.csv --output routed.csv",
    "model input output examples text_column label_column unlabelled probabilities min_confidence agreement",
    add_predict_flags,
    run_predict,
)
GENERATE = Command(
    "Write an answer for each row of a file.",
    "--examples solved.jsonl --input new.csv --output answers.csv",
    "model input output examples text_column label_column instruction schema field_columns",
    add_generate_flags,
    partial(run_job, method="generate"),
)
EXTRACT = Command(
    "Find the spans in each row of a file.",
    "--examples spans.jsonl --input documents --output found.csv",
    "model input output examples text_column min_confidence",
    add_extract_flags,
    partial(run_job, method="extract"),
)
