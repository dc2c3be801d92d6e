"""Flags that several subcommands share."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import replace
from typing import Any

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M"


def add_model_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", default=DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)")
    group.add_argument("--revision", help="a branch, tag or commit on the Hub")
    group.add_argument("--device", help="such as cpu, cuda:1 or mps (default: the best at hand)")
    group.add_argument("--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto")
    group.add_argument("--route", choices=["auto", "packed", "cached", "plain"], default="auto")
    group.add_argument("--chat", action=BooleanOptionalAction, help="use the chat template (default: if there is one)")
    group.add_argument("--batch-tokens", type=int, help="the most tokens in a batch; lower it to save memory")
    group.add_argument(
        "--no-saved-wording",
        dest="saved_wording",
        action="store_false",
        help="word new examples without a saved model's",
    )
    group.add_argument("--quiet", action="store_true", help="show no progress bars")


def add_column_flags(parser: ArgumentParser) -> Any:
    group = parser.add_argument_group("columns, where they are not obvious")
    group.add_argument("--text-column", action="append", metavar="NAME", help="repeat it for several fields")
    group.add_argument("--label-column", metavar="NAME")
    return group


def add_wording_flags(parser: ArgumentParser) -> Any:
    group = parser.add_argument_group("wording")
    group.add_argument("--instruction", help="what the task is, in a sentence")
    group.add_argument("--template", help=r"such as 'Ticket: {text}\nTeam: {label}'; its fields name columns")
    return group


def template_of(flags: Namespace) -> str | None:
    return flags.template and flags.template.replace("\\n", "\n")


def add_task_flags(parser: ArgumentParser, count: int | str = "+") -> None:
    parser.add_argument(
        "tasks",
        nargs=count,
        metavar="TASK",
        help="a task folder, a labelled file, or a data set as NAME or NAME:SUBSET",
    )
    add_column_flags(parser)
    add_wording_flags(parser)


def task_sources(flags: Namespace) -> list[Any]:
    from batchicl.task_data import TaskSource

    given = {"fields": flags.text_column, "label": flags.label_column, "instruction": flags.instruction}
    return [replace(TaskSource.parse(task), **given, template=template_of(flags)) for task in flags.tasks]


def model_options(flags: Namespace) -> dict[str, Any]:
    """Keywords for `AutoBatchICL.from_pretrained`. Under --quiet, it also silences the bars of transformers."""
    if flags.quiet:
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
    names = ("revision", "device", "dtype", "route", "chat", "batch_tokens", "saved_wording")
    return {name: getattr(flags, name) for name in names} | {"progress": not flags.quiet}
