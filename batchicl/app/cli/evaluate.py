"""The `evaluate` command, which compares aggregators and plain prompting on labelled tasks."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from batchicl.app.cli.flags import (
    Command,
    OneFile,
    add_model_flags,
    add_prior_flag,
    add_task_flags,
    model_options,
    prior_of,
    task_sources,
)

# This many examples of each class are drawn, unless --shots says otherwise.
DEFAULT_SHOTS = 8
# Each of these flags is passed on as the keyword of the same name.
_KEYWORDS = (
    "draws",
    "rows",
    "orders",
    "max_new_tokens",
    "wrong_labels",
    "shuffled_labels",
    "output",
    "unlabelled",
    "off_topic",
    "descriptions",
    "precision",
)


def add_flags(parser: ArgumentParser) -> None:
    """Add the flags of `evaluate`."""
    add_task_flags(parser)
    parser.add_argument(
        "--methods",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="aggregators, reader:CONTEXT, frozen, zero_shot, prompt, prompt_calibrated or parallel_logits "
        "(default: auto and those four baselines)",
    )
    parser.add_argument(
        "--wrong-labels", type=float, default=0.0, metavar="SHARE", help="mislabel this share of the examples"
    )
    parser.add_argument("--shuffled-labels", action="store_true", help="add a control with labels dealt at random")
    parser.add_argument(
        "--unlabelled", type=int, default=0, metavar="N", help="give the aggregators N training texts without labels"
    )
    parser.add_argument("--off-topic", type=int, default=0, metavar="N", help="give the reader N off-topic texts")
    add_prior_flag(parser)
    parser.add_argument("--descriptions", action="store_true", help="give the reader the task's label descriptions")
    parser.add_argument(
        "--precision", type=float, metavar="P", help="measure what is answered at this target precision"
    )
    parser.add_argument(
        "--shots",
        type=count_or_all,
        nargs="+",
        action="extend",
        help=f"examples a class, or all (default: {DEFAULT_SHOTS})",
    )
    parser.add_argument("--draws", type=int, default=3, help="draws of examples (default: %(default)s)")
    parser.add_argument("--rows", type=int, default=200, help="test rows a task (default: %(default)s)")
    parser.add_argument("--orders", type=int, default=3, help="orders of the plain prompt (default: %(default)s)")
    parser.add_argument("--max-new-tokens", type=int, help="for generation (default: enough, and at least 64)")
    parser.add_argument(
        "--output", action=OneFile, type=Path, default=Path("runs/evaluate"), help="(default: %(default)s)"
    )
    add_model_flags(parser)


def count_or_all(text: str) -> int | str:
    """Parse one value of --shots."""
    return text if text == "all" else int(text)


def run(flags: Namespace) -> None:
    """Evaluate the methods on the tasks, and print the table of results."""
    from batchicl.studies.evaluation import DEFAULT_METHODS, evaluate

    settings = {name: getattr(flags, name) for name in _KEYWORDS}
    settings["prior"] = prior_of(flags)
    shots = flags.shots or [DEFAULT_SHOTS]  # argparse would add the given numbers to a default of its own
    if "all" in shots and len(shots) > 1:
        raise ValueError("--shots takes numbers, or all by itself.")
    settings["shots"] = "all" if "all" in shots else shots
    methods = flags.methods or DEFAULT_METHODS
    report = evaluate(task_sources(flags), flags.model, methods, **settings, **model_options(flags))
    print(report.table())
    print(f"\nThe results are in {flags.output}.", file=sys.stderr)


EVALUATE = Command(
    "Compare aggregators and plain prompting, by fitting each anew on labelled tasks.",
    "labelled.csv --methods auto prompt --shots 2 8",
    "tasks methods shots draws rows model text_column label_column output",
    add_flags,
    run,
)
