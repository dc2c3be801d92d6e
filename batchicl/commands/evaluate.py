"""Compare aggregators and plain prompting on labelled tasks."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from batchicl.commands.options import add_model_flags, model_options


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "tasks", nargs="+", metavar="TASK", help="a task folder, a labelled file, or a data set as NAME or NAME:SUBSET"
    )
    parser.add_argument(
        "--methods",
        nargs="+",
        metavar="NAME",
        help="aggregators, reader:CONTEXT, zero_shot, prompt, prompt_calibrated or parallel_logits "
        "(default: auto and those four baselines)",
    )
    parser.add_argument(
        "--wrong-labels", type=float, default=0.0, metavar="SHARE", help="mislabel this share of the examples"
    )
    parser.add_argument("--shots", type=int, nargs="+", default=[8], help="examples a class (default: 8)")
    parser.add_argument("--draws", type=int, default=3, help="draws of examples (default: %(default)s)")
    parser.add_argument("--rows", type=int, default=200, help="test rows a task (default: %(default)s)")
    parser.add_argument("--orders", type=int, default=3, help="orders of the plain prompt (default: %(default)s)")
    parser.add_argument("--max-new-tokens", type=int, default=64, help="for generation (default: %(default)s)")
    parser.add_argument("--output", type=Path, default=Path("runs/evaluate"), help="(default: %(default)s)")
    parser.add_argument("--text-column", action="append", metavar="NAME", help="(default: a data set's text columns)")
    parser.add_argument("--label-column", default="label", metavar="NAME", help="(default: %(default)s)")
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    from dataclasses import replace

    from batchicl.analysis.evaluation import DEFAULT_METHODS, evaluate
    from batchicl.task_data import TaskSource

    tasks = [
        replace(TaskSource.parse(task), fields=flags.text_column, label=flags.label_column) for task in flags.tasks
    ]
    names = ("shots", "draws", "rows", "orders", "max_new_tokens", "wrong_labels", "output")
    settings, methods = {name: getattr(flags, name) for name in names}, flags.methods or DEFAULT_METHODS
    print(evaluate(tasks, flags.model, methods, **settings, **model_options(flags)).table())
    print(f"\nThe table, JSON and a plot are in {flags.output}.")
