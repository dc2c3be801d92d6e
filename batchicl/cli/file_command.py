"""What `predict`, `generate` and `extract` share: their flags, and the way from those to a finished job."""

import os
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from pathlib import Path

from batchicl.cli.flags import add_example_flags


def add_file_flags(parser: ArgumentParser, *formats: str) -> None:
    """`formats` are those beside the tables'."""
    add_example_flags(parser)
    parser.set_defaults(formats=formats)
    parser.add_argument("--input", required=True, nargs="+", help="files, a folder of documents or a data set")
    parser.add_argument("--output", default="-", help="a .csv, .tsv, .xlsx, .jsonl or .parquet (default: stdout)")
    parser.add_argument(
        "--format", choices=["csv", "tsv", "xlsx", "jsonl", "parquet", *formats], help="(default: by name, else csv)"
    )
    parser.add_argument("--restart", action="store_true", help="discard an unfinished job for this output")


def run_job(flags: Namespace) -> None:
    from batchicl.cli.models import read_inputs
    from batchicl.cli.output import OutputColumns, OutputOptions

    options = OutputOptions.of(flags)
    output, kind = _output(flags)
    inputs = read_inputs(flags)  # bad files are refused before a model is downloaded

    from batchicl.cli.cascading import Cascading, hint_for
    from batchicl.cli.jobs.job import PAGE_ROWS, STUDENT_PAGE_ROWS, Job
    from batchicl.cli.jobs.processes import joined
    from batchicl.cli.student_inputs import StudentInputs
    from batchicl.data.writing import check_fits_sheet
    from batchicl.utils.disk_cache import DiskCache

    inputs.check(flags, options)
    _, table, columns, _ = inputs.traffic
    assert table is not None
    if kind == "xlsx" and not inputs.task.kind.has_spans:
        check_fits_sheet(row.cells for row in table.rows())
    is_student = isinstance(inputs, StudentInputs)
    cascading = Cascading.read(flags, inputs) if getattr(flags, "agreement", None) is not None else None
    with joined(flags.device) as group:
        shown = flags.progress and group.rank == 0
        loaded = inputs.load(flags, device=group.device, progress=shown)
        identity = loaded.identity() | {
            "the input": [table.digest, columns],
            "the labels": repr(loaded.task.classes),
            "the calibration": loaded.calibration and loaded.calibration.digest(),
            "the answer options": asdict(options),
            "the cascade": cascading and cascading.identity(),
        }

        def prepare() -> OutputColumns:
            threshold = (predictor := loaded.fit()).abstention_threshold()
            if shown:
                print(inputs.summary, *[threshold] * bool(threshold), file=sys.stderr)
            return cascading.output(loaded, predictor, options) if cascading else OutputColumns(predictor, options)

        job = Job(table, columns, output, kind, identity, flags.restart, shown, loaded.task.kind.has_spans)
        page_rows, hint = (STUDENT_PAGE_ROWS, None) if is_student else (PAGE_ROWS, hint_for(flags))
        replace(job, page_rows=page_rows, hint=hint, cache=DiskCache(flags.cache_dir, flags.disk_cache)).run(
            group, prepare
        )


def _output(flags: Namespace) -> tuple[Path | None, str]:
    from batchicl.data.reading import split_source
    from batchicl.data.writing import FORMATS

    if flags.output in ("-", "/dev/stdout"):
        return None, flags.format or "csv"
    formats = FORMATS | {f".{name}": name for name in flags.formats}
    path = Path(os.path.realpath(flags.output) if os.path.islink(flags.output) else flags.output)
    if not (kind := flags.format or formats.get(Path(flags.output).suffix.lower())):
        raise ValueError(f"The name of {path} must end in one of {', '.join(formats)}, or else pass --format.")
    if os.environ.get("RANK", "0") == "0":  # other nodes write nothing
        if (path.exists() and not path.is_file()) or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"Cannot write {path}: it must be a file in an existing, writable folder.")
        named = flags.examples, *flags.input, flags.unlabelled, flags.off_topic, flags.calibration, flags.descriptions
        sources = [split_source(str(source))[0] for source in (*named, getattr(flags, "schema", None)) if source]
        places = [path, *path.resolve().parents] if path.exists() else []  # a source may be a data set's folder
        if any(os.path.exists(source) and place.samefile(source) for source in sources for place in places):
            raise ValueError(f"The output {path} would overwrite an input file. Choose another name.")
    return path, kind
