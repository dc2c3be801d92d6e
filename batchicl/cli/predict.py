"""Classify the rows of a file, given a file of labelled examples."""

import os
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import asdict, fields, replace
from pathlib import Path

from batchicl.cli.flags import add_column_flags, add_model_flags, add_prior_flag, add_wording_flags


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--examples", help="labelled rows: a file or a data set (default: those saved with --model)")
    parser.add_argument("--input", required=True, help="rows to classify: a file or a data set")
    parser.add_argument("--output", default="-", help="a .csv, .tsv, .jsonl or .parquet (default: standard output)")
    parser.add_argument("--format", choices=["csv", "tsv", "jsonl", "parquet"], help="(default: by name, else csv)")
    parser.add_argument("--restart", action="store_true", help="discard an unfinished job for this output")
    parser.add_argument("--aggregator", default="auto", help="a registered name (default: %(default)s)")
    columns = add_column_flags(parser)
    columns.add_argument("--input-text-column", action="append", metavar="NAME", help="if the input's differs")
    columns.add_argument("--encoding", help="of text files, such as cp1250 (default: detected)")
    wording = add_wording_flags(parser)
    wording.add_argument("--list-labels", action=BooleanOptionalAction, help="list the labels in the instruction")
    wording.add_argument("--descriptions", metavar="FILE", help="columns label and description; needs no examples")
    traffic = parser.add_argument_group("real traffic")
    traffic.add_argument("--unlabelled", metavar="FILE", help="rows like those to classify, such as the input itself")
    traffic.add_argument("--off-topic", metavar="FILE", help="rows that no class fits")
    add_prior_flag(traffic)
    traffic.add_argument("--calibration", metavar="FILE", help="labelled real rows; with no label where no class fits")
    traffic.add_argument("--precision", type=float, metavar="P", help="to promise with --calibration (default: 0.95)")
    answers = parser.add_argument_group("answers")
    answers.add_argument("--top-k", type=int, default=0, metavar="K", help="add the K likeliest labels")
    answers.add_argument("--probabilities", action="store_true", help="add every label's probability")
    answers.add_argument("--in-scope", action="store_true", help="add the probability that any class fits")
    answers.add_argument("--explain", action="store_true", help="add the nearest example and its label")
    answers.add_argument("--uncertainty", action="store_true", help="add entropies over resampled examples")
    answers.add_argument("--min-confidence", type=float, default=0.0, metavar="P", help="abstain under this")
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    from batchicl.cli.predict_inputs import Inputs

    output, kind = _output(flags)
    inputs = Inputs.read(flags)  # bad files are refused before a model is downloaded

    from batchicl.aggregators.base import identity_of
    from batchicl.aggregators.registry import resolve
    from batchicl.auto import AutoBatchICL, learner_of, load_unfitted
    from batchicl.cli.jobs.answers import Answerer, AnswerOptions
    from batchicl.cli.jobs.job import Job
    from batchicl.cli.jobs.team import joined
    from batchicl.fingerprint import digest_of

    task, calibration = inputs.task, inputs.calibration
    options = AnswerOptions(**{field.name: getattr(flags, field.name) for field in fields(AnswerOptions)})
    options = replace(options, in_scope=options.in_scope or bool(flags.off_topic))
    saved_aggregator = inputs.source.aggregator() if flags.aggregator == "auto" else None
    options.check(task, resolve(saved_aggregator or flags.aggregator, task.kind, task.extras))
    with joined(flags.device) as team:
        shown = flags.progress and team.rank == 0
        source = replace(inputs.source, options=replace(inputs.source.options, device=team.device, progress=shown))
        learner = learner_of(load_unfitted(AutoBatchICL, source, flags.aggregator))
        identity = {
            "the input": [inputs.table.digest, inputs.columns],
            "the examples": inputs.examples_digest,
            "the unlabelled texts": digest_of(task.unlabelled),
            "the off-topic texts": digest_of(task.off_topic),
            "the prior": repr(task.prior),
            "the calibration": calibration.digest() if calibration else repr(inputs.as_saved and learner.saved_promise),
            "the wording": repr(task.options),
            **learner.identity(),
            "the aggregator": [identity_of(learner.aggregator_for(task.kind)), learner.saved_choices],
            "the answer options": asdict(options),
        }

        def prepare() -> Answerer:
            fit = learner.fit(task) if flags.examples else learner.fit_saved(task)
            if calibration:
                fit = fit.promising(calibration.promise(fit.verdicts(calibration.texts, assessed=True)))
            elif not inputs.as_saved:
                fit = fit.promising(None)
            if shown:
                print(inputs.summary, *[fit.promise] * bool(fit.promise), file=sys.stderr)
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
        named = flags.examples, flags.input, flags.unlabelled, flags.off_topic, flags.calibration, flags.descriptions
        sources = [split_source(source)[0] for source in named if source]
        places = [path, *path.resolve().parents] if path.exists() else []  # a source may be a data set's folder
        if any(os.path.exists(source) and place.samefile(source) for source in sources for place in places):
            raise ValueError(f"The output {path} would overwrite an input file. Choose another name.")
    return path, kind
