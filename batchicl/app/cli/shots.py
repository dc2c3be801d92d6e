"""The `shots` command, which measures how many examples a task needs."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from batchicl.app.cli.flags import Command, OneFile, add_model_flags, add_task_flags, model_options, task_sources
from batchicl.utils import drawing


def add_flags(parser: ArgumentParser) -> None:
    """Add the flags of `shots`."""
    add_task_flags(parser, count=1)
    parser.add_argument(
        "--method", default="auto", help="as in evaluate (default: auto; reader:zero_shot is by far the quickest)"
    )
    parser.add_argument(
        "--shots", type=int, nargs="+", action="extend", help="examples a class (default: 1 2 4 8 16 32)"
    )
    parser.add_argument("--draws", type=int, default=3, help="draws of each size (default: %(default)s)")
    parser.add_argument("--rows", type=int, default=100, help="test rows (default: %(default)s)")
    parser.add_argument(
        "--tau", type=float, default=0.05, help="the divergence that counts as agreeing (default: 0.05)"
    )
    parser.add_argument("--xi", type=float, default=0.1, help="the share of rows that may disagree (default: 0.1)")
    parser.add_argument(
        "--output", action=OneFile, type=Path, default=Path("runs/shots"), help="(default: %(default)s)"
    )
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    """Measure the task's learning curve, print it with what it shows, and save it."""
    from tabulate import tabulate

    from batchicl.studies.shot_counts import DEFAULT_SHOTS, shots_needed

    flags.output.mkdir(parents=True, exist_ok=True)
    settings = {name: getattr(flags, name) for name in ("draws", "rows", "tau", "xi")} | model_options(flags)
    settings |= {"shots": flags.shots or DEFAULT_SHOTS, "plot": drawing.if_possible(flags.output / "shots.png")}
    result = shots_needed(task_sources(flags)[0], flags.model, flags.method, **settings)
    (flags.output / "shots.json").write_text(json.dumps(result, indent=1))
    print(tabulate(result["curve"], "keys", "pipe", floatfmt=("", "", ".2f", ".1f")), end="\n\n")
    print(*_findings(result, 1 - flags.xi), sep="\n")
    print(f"\nThe results are in {flags.output}.", file=sys.stderr)


def _describe_stability(result: dict[str, Any], goal: float) -> list[str]:
    """Say from how many examples on two draws agree on the `goal` share of the rows."""
    agree = f"two draws agree on {goal:.0%} of the rows"
    curve = result["curve"]
    sizes, agreement, accuracy = curve["examples"], curve["agreement"], curve["accuracy"]
    if not result["stable"]:
        return [f"At no size up to {sizes[-1]} do {agree}."]
    at = sizes.index(result["stable"])
    lines = [f"At {sizes[at]} examples, {agree}, and accuracy is {accuracy[at]:.0f}%."]
    # With very few examples, draws agree by being equally unsure, which is no reason to stop labelling.
    if at < len(sizes) - 1:
        lines.append(f"At {sizes[-1]}, accuracy is {accuracy[-1]:.0f}%.")
    lapses = [size for size, share in zip(sizes[at:], agreement[at:], strict=True) if share < goal]
    if lapses:
        lines.append(f"That agreement is lost again at {lapses[0]} examples, so go by the accuracy.")
    return lines


def _findings(result: dict[str, Any], goal: float) -> list[str]:
    """Put the result of `shots_needed` into sentences."""
    lines = _describe_stability(result, goal)
    if result["knee"]:
        lines.append(f"The accuracy curve bends at {result['knee']} examples.")
    spectral = result["spectral"]
    if spectral:
        bound = f"asks for {spectral['bound']:,}" if spectral["bound"] else f"gives no answer: {spectral['reason']}"
        lines.append(f"The spectral heuristic, which has done worse than a constant, guesses {spectral['estimate']}.")
        lines.append(f"Its two-stage bound {bound}.")
    low, high = result["interval"]
    lines.append(
        f"Each accuracy rests on {result['rows']} test rows. The last has a 90% interval of {low:.0f}% to {high:.0f}%."
    )
    if result["all_labels"]:
        lines.append(" ".join(result["all_labels"]))
    return lines


SHOTS_COMMAND = Command(
    "Measure how many examples a task needs.",
    "labelled.csv",
    "tasks shots draws rows model text_column label_column output",
    add_flags,
    run,
)
