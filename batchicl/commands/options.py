"""Flags that several subcommands share."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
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
    group.add_argument("--quiet", action="store_true", help="show no progress bars")


def model_options(flags: Namespace) -> dict[str, Any]:
    """Keywords for `AutoBatchICL.from_pretrained`."""
    names = ("revision", "device", "dtype", "route", "chat", "batch_tokens")
    return {name: getattr(flags, name) for name in names} | {"progress": not flags.quiet}
