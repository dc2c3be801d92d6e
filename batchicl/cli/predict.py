"""Classify the rows of a file, given a file of labelled examples."""

import os
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import asdict, fields, replace
from pathlib import Path

from batchicl.cli.flags import add_column_flags, add_model_flags, add_wording_flags


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--examples", help="labelled rows: a file or a data set (default: those saved with --model)")
    parser.add_argument("--input", required=True, help="rows to classify: a file or a data set")
    parser.add_argument("--unlabelled", metavar="FILE", help="rows like those to classify, such as the input itself")
    parser.add_argument("--output", default="-", help="a .csv, .tsv, .jsonl or .parquet (default: standard output)")
    parser.add_argument("--format", choices=["csv", "tsv", "jsonl", "parquet"], help="(default: by name, else csv)")
    parser.add_argument("--restart", action="store_true", help="discard an unfinished job for this output")
    parser.add_argument("--aggregator", default="auto", help="a registered name (default: %(default)s)")
    columns = add_column_flags(parser)
    columns.add_argument("--input-text-column", action="append", metavar="NAME", help="if the input's differs")
    columns.add_argument("--encoding", help="of text files, such as cp1250 (default: detected)")
    wording = add_wording_flags(parser)
    wording.add_argument("--list-labels", action=BooleanOptionalAction, help="list the labels in the instruction")
    answers = parser.add_argument_group("answers")
    answers.add_argument("--top-k", type=int, default=0, metavar="K", help="add the K likeliest labels")
    answers.add_argument("--probabilities", action="store_true", help="add every label's probability")
    answers.add_argument("--uncertainty", action="store_true", help="add entropies over resampled examples")
    answers.add_argument("--min-confidence", type=float, default=0.0, metavar="P", help="abstain under this")
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    from batchicl.cli.predict_inputs import Inputs

    output, kind = _output(flags)
    inputs = Inputs.read(flags)  # bad files are refused before a model is downloaded

    from batchicl.aggregators.base import identity_of
    from batchicl.aggregators.registry import check_choice
    from batchicl.auto import AutoBatchICL, learner_of, load_unfitted
    from batchicl.cli.jobs.answers import Answerer, AnswerOptions
    from batchicl.cli.jobs.job import Job
    from batchicl.cli.jobs.team import joined
    from batchicl.fingerprint import digest_of

    check_choice(flags.aggregator)
    options = AnswerOptions(**{field.name: getattr(flags, field.name) for field in fields(AnswerOptions)})
    with joined(flags.device) as team:
        shown = flags.progress and team.rank == 0
        source = replace(inputs.source, options=replace(inputs.source.options, device=team.device, progress=shown))
        learner = learner_of(load_unfitted(AutoBatchICL, source, flags.aggregator))
        identity = {
            "the input": [inputs.table.digest, inputs.columns],
            "the examples": inputs.examples_digest,
            "the unlabelled texts": digest_of(inputs.task.unlabelled),
            "the wording": repr(inputs.task.options),
            **learner.identity(),
            "the aggregator": [identity_of(learner.aggregator_for("classification")), learner.saved_choices],
            "the answer options": asdict(options),
        }

        def prepare() -> Answerer:
            fit = learner.fit(inputs.task) if flags.examples else learner.fit_saved(inputs.task)
            if shown:
                print(inputs.summary, file=sys.stderr)
            return Answerer(fit, options)

        Job(inputs.table, inputs.columns, output, kind, identity, flags.restart, shown).run(team, prepare)


def _output(flags: Namespace) -> tuple[Path | None, str]:
    from batchicl.data.reading import split_source
    from batchicl.data.writing import FORMATS

    if flags.output in ("-", "/dev/stdout"):
        return None, flags.format or "csv"
    path = Path(os.path.realpath(flags.output) if os.path.islink(flags.output) else flags.output)
    if not (kind := flags.format or FORMATS.get(Path(flags.output).suffix.lower())):
        raise ValueError(f"The name of {path} must end in one of {', '.join(FORMATS)}, or else pass --format.")
    if os.environ.get("RANK", "0") == "0":  # other nodes write nothing
        if (path.exists() and not path.is_file()) or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"Cannot write {path}: it must be a file in an existing, writable folder.")
        sources = [split_source(source)[0] for source in (flags.examples, flags.input, flags.unlabelled) if source]
        places = [path, *path.resolve().parents] if path.exists() else []  # a source may be a data set's folder
        if any(os.path.exists(source) and place.samefile(source) for source in sources for place in places):
            raise ValueError(f"The output {path} would overwrite an input file. Choose another name.")
    return path, kind
