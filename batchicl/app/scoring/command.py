"""The `score` command, which scores saved models as they are on a labelled file."""

import gc
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from batchicl.app.cli.flags import Command, OneFile, add_column_flags, add_model_flags, add_reading_flags
from batchicl.options import DEFAULT_MODEL

if TYPE_CHECKING:
    from batchicl.app.scoring.comparison import Comparison


class FailedCheck(Exception):
    """The model was scored, and is not good enough. That is no error, so it has an exit status of its own."""


def add_flags(parser: ArgumentParser) -> None:
    """Add the flags of `score`."""
    parser.add_argument("gold", help="labelled rows that are new to the model: a file or a data set")
    parser.add_argument(
        "--against", action=OneFile, metavar="MODEL", help="an older model; exit with 1 if --model is clearly worse"
    )
    parser.add_argument("--against-revision", metavar="REVISION", help="as --revision, which is for --model alone")
    parser.add_argument(
        "--against-subfolder", action=OneFile, metavar="FOLDER", help="as --subfolder, which is for --model alone"
    )
    parser.add_argument("--min-score", type=float, metavar="SHARE", help="exit with 1 under this score, such as 0.9")
    parser.add_argument(
        "--report",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="also write an .html, a .json, or the rows as .csv or .xlsx",
    )
    add_reading_flags(add_column_flags(parser))
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    """Score the models, write and print the comparison, and fail if the new model is not good enough."""
    from batchicl.app.scoring.building import attempt, compare_attempts
    from batchicl.app.scoring.saves import Save
    from batchicl.data.examples import ColumnChoice
    from batchicl.data.gold import read_gold

    # Whatever can be refused is refused before an LM is loaded.
    _check_flags(flags)
    saves = {name: Save.open(own_flags) for name, own_flags in _flags_by_model(flags).items()}
    choice = ColumnChoice(flags.text_column, flags.label_column, flags.label_separator, flags.missing_label)
    gold = read_gold(flags.gold, {name: save.candidate for name, save in saves.items()}, choice, flags.encoding)

    attempts = {}
    for name, save in saves.items():
        attempts[name] = attempt(name, save.load(), gold)
        gc.collect()  # an LM is in reference cycles, and must leave memory before the next is loaded
    comparison = compare_attempts(gold, attempts)
    for path in flags.report:
        comparison.save(path)
    print(comparison)
    _check_score(comparison, flags.min_score)


def _check_flags(flags: Namespace) -> None:
    from batchicl.app.scoring.saving import check_report

    if flags.model == DEFAULT_MODEL:
        raise ValueError("Name the saved model or the student to score, as --model FOLDER.")
    if flags.min_score is not None and not 0 <= flags.min_score <= 1:
        raise ValueError(f"--min-score is a fraction from 0 to 1, such as 0.9, not {flags.min_score:g}.")
    if flags.against == "":  # as from a variable that CI left unset, which must not pass unnoticed
        raise ValueError("--against is empty. Name the older model, or leave the flag out.")
    if (flags.against_revision or flags.against_subfolder) and not flags.against:
        raise ValueError("--against-revision and --against-subfolder need --against.")
    for path in flags.report:
        check_report(path)
        if path.resolve() == Path(flags.gold).resolve():
            raise ValueError(f"The report {path} would overwrite the labelled file. Choose another name.")


def _flags_by_model(flags: Namespace) -> dict[str, Namespace]:
    """Return the flags that load each model, under its name in the report. The older model comes first."""
    if not flags.against:
        return {_name_of(flags): flags}
    place = {"model": flags.against, "revision": flags.against_revision, "subfolder": flags.against_subfolder}
    old_flags = Namespace(**vars(flags) | place)
    old_name = _name_of(old_flags)
    if old_name == _name_of(flags):
        old_name += " (--against)"
    return {old_name: old_flags, _name_of(flags): flags}


def _name_of(flags: Namespace) -> str:
    name = f"{flags.model}/{flags.subfolder}" if flags.subfolder else flags.model
    return f"{name}@{flags.revision}" if flags.revision else name


def _check_score(comparison: "Comparison", min_score: float | None) -> None:
    names = list(comparison.models)
    model = comparison.models[names[-1]]
    failures = []
    if model.is_clearly_worse:
        failures.append(f"{names[-1]} is clearly worse than {names[0]}.")
    if min_score is not None and model.score.value < min_score:
        failures.append(f"{names[-1]} scores {model.score.value:g}, which is under --min-score {min_score:g}.")
    if failures:
        raise FailedCheck(" ".join(failures))


SCORE = Command(
    "Score a saved model on a labelled file, and compare it with an older one.",
    "gold.csv --model v2 --against v1 --report change.html",
    "gold model against min_score report text_column label_column",
    add_flags,
    run,
)
