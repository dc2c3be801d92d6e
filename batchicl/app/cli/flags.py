"""Flags that several subcommands share."""

import re
from argparse import Action, ArgumentError, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from batchicl.options import DEFAULT_MODEL, LoadOptions


class Command(NamedTuple):
    """Heavy imports wait until it runs, so that `--help` is instant."""

    summary: str
    example: str
    main_flags: str
    """The names of those that `--help` shows, in order."""
    add_flags: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], None]


class OneFile(Action):
    """Refuses a second name for a flag of one file, folder or repo, where argparse would silently drop the first."""

    def __call__(self, parser: ArgumentParser, flags: Namespace, name: Any, option_string: str | None = None) -> None:
        # The flag's own value cannot tell whether it was given, since a user may type the default.
        given = vars(flags).setdefault("_given_files", {})
        if (earlier := given.setdefault(self.dest, name)) != name:
            raise ArgumentError(self, f"it takes one file or folder, but got {earlier} and {name}. Name only one.")
        setattr(flags, self.dest, name)


def add_model_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model", action=OneFile, default=DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)"
    )
    for option in fields(LoadOptions):
        keywords = dict(option.metadata)
        if flag := keywords.pop("name", "--" + option.name.replace("_", "-")):
            if keywords.pop("is_path", False):
                keywords["action"] = OneFile
            elif option.type == bool | None:
                keywords["action"] = BooleanOptionalAction
            elif option.default is True:
                keywords |= {"action": "store_false", "help": f"do without {keywords['help']}"}
            elif option.default is False:
                keywords["action"] = "store_true"
            group.add_argument(flag, dest=option.name, default=option.default, **keywords)


def add_column_flags(parser: ArgumentParser) -> Any:
    group = parser.add_argument_group("columns, where they are not obvious")
    group.add_argument("--text-column", action="append", metavar="NAME", help="repeat it for several fields")
    group.add_argument("--label-column", action="append", metavar="NAME", help="repeat it for columns of 0s and 1s")
    group.add_argument("--label-separator", metavar="TEXT", help="between a row's several labels, or none")
    return group


def add_example_flags(parser: ArgumentParser) -> None:
    """The defaults are for the flags that `InputFiles` reads, and that only some commands have."""
    wording = "kind", "instruction", "template", "list_labels", "label_order", "descriptions", "schema"
    files = "input", "unlabelled", "off_topic", "calibration"
    parser.set_defaults(
        **dict.fromkeys((*wording, *files, "prior", "precision", "reading_time")),
        new_class=[],
        no_promise=False,
        add=False,
    )
    parser.add_argument(
        "--examples", action=OneFile, help="labelled rows: a file or a data set (default: those saved with --model)"
    )
    parser.add_argument(
        "--aggregator", default="auto", help="a registered name, or module:Class (default: %(default)s)"
    )
    columns = add_column_flags(parser)
    columns.add_argument(
        "--input-text-column", action="append", metavar="NAME", help="if that of unlabelled rows differs"
    )
    columns.add_argument(
        "--missing-label",
        action="append",
        default=[],
        metavar="VALUE",
        help="such as -1, if it means no label; repeat it for several, and none makes the rest classes",
    )
    columns.add_argument("--encoding", help="of text files, such as cp1250 (default: detected)")


def add_any_task_flags(parser: ArgumentParser) -> None:
    """For a command that takes a task of any kind."""
    add_example_flags(parser)
    parser.add_argument(
        "--kind",
        choices=["classification", "multi_label", "spans", "generation"],
        help="(default: as saved, or else as the labels show)",
    )
    add_classification_flags(parser).add_argument(
        "--schema", action=OneFile, type=Path, metavar="FILE", help="for generation"
    )


def add_classification_flags(parser: ArgumentParser) -> Any:
    wording = add_wording_flags(parser)
    wording.add_argument("--list-labels", action=BooleanOptionalAction, help="list the labels in the instruction")
    add_order_flag(wording)
    wording.add_argument(
        "--descriptions", action=OneFile, metavar="FILE", help="columns label and description; needs no examples"
    )
    wording.add_argument(
        "--new-class",
        action="append",
        default=[],
        metavar="LABEL",
        help="a described class that only looks like another",
    )
    traffic = parser.add_argument_group("real traffic")
    traffic.add_argument(
        "--unlabelled",
        action=OneFile,
        metavar="FILE",
        help="rows to learn from, or none (default: the rows of --examples that have no label; for fit and quality, "
        "the file that they were chosen from; for distill, the input)",
    )
    traffic.add_argument("--reading-time", type=float, metavar="SECONDS", help="to spend on those (default: 180)")
    traffic.add_argument("--off-topic", action=OneFile, metavar="FILE", help="rows that no class fits")
    add_prior_flag(traffic)
    traffic.add_argument(
        "--calibration", action=OneFile, metavar="FILE", help="labelled real rows; with no label where no class fits"
    )
    traffic.add_argument("--precision", type=float, metavar="P", help="to promise with --calibration (default: 0.95)")
    return wording


def add_wording_flags(parser: ArgumentParser) -> Any:
    group = parser.add_argument_group("wording")
    group.add_argument("--instruction", help="what the task is, in a sentence")
    group.add_argument("--template", help=r"such as 'Ticket: {text}\nTeam: {label}'; its fields name columns")
    return group


def add_order_flag(group: Any) -> None:
    group.add_argument(
        "--label-order", nargs="+", action="extend", metavar="LABEL", help="of ratings or severities, lowest first"
    )


def add_labelling_flags(parser: ArgumentParser) -> None:
    parser.add_argument("input", help="the rows to choose from: a file or a data set. It is never changed.")
    parser.add_argument(
        "--output", action=OneFile, required=True, metavar="FILE", help="the labels so far, which it adds to"
    )
    parser.add_argument("--check", action="store_true", help="draw rows at random, for the intervals of summarise")
    kinds = ["classification", "multi_label", "spans"]
    parser.add_argument("--kind", choices=kinds, help="which the file then states (default: as the labels show)")
    parser.add_argument("--text-column", action="append", metavar="NAME", help="repeat it for several fields")
    parser.add_argument("--encoding", help="of text files, such as cp1250 (default: detected)")


def add_push_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--push", action=OneFile, metavar="REPO", help="upload it to the Hub, as a private repo if that is new"
    )
    parser.add_argument("--push-examples", action="store_true", help="upload the examples too, or a student's hashes")
    parser.add_argument("--public", dest="private", action="store_false", default=None, help="allow a public repo")


def add_prior_flag(group: Any) -> None:
    group.add_argument(
        "--prior",
        nargs="+",
        action="extend",
        metavar="SHARES",
        help="balanced, examples, unlabelled, or LABEL=SHARE for each (default: balanced)",
    )


def add_label_flags(answers: Any) -> None:
    answers.add_argument("--top-k", type=int, default=0, metavar="K", help="add the K likeliest labels")
    answers.add_argument("--probabilities", action="store_true", help="add every label's probability")
    answers.add_argument("--in-scope", action="store_true", help="add the probability that any class fits")
    answers.add_argument("--explain", action="store_true", help="add the nearest example and its label")
    answers.add_argument("--uncertainty", action="store_true", help="add entropies over resampled examples")
    answers.add_argument("--min-confidence", type=float, default=0.0, metavar="P", help="abstain under this")
    answers.add_argument("--no-promise", action="store_true", help="answer every row, even if the model is calibrated")


def add_generation_flags(answers: Any) -> None:
    answers.add_argument("--max-new-tokens", type=int, metavar="N", help="(default: until the answer ends)")
    answers.add_argument("--confidence", action="store_true", help="add the probability of a generated answer")
    answers.add_argument("--offsets", action="store_true", help="add the place and score of each copied value")
    answers.add_argument("--field-columns", action="store_true", help="add a column for each field of JSON answers")


def prior_of(flags: Namespace) -> Any:
    """A name, a dict from labels as they were typed, or None."""
    if not flags.prior or (len(flags.prior) == 1 and "=" not in flags.prior[0]):
        return flags.prior and flags.prior[0].lower().replace("unlabeled", "unlabelled")
    pairs = (pair for given in flags.prior for pair in re.findall(r"(?s)(.+?(?:=[\d.e-]+(?=[,;]|$)|$))[,;]? ?", given))
    try:
        return {label: float(share) for label, share in (pair.rsplit("=", 1) for pair in pairs)}
    except ValueError as error:
        raise ValueError(f"Write --prior as one name, or like spam=0.05 ordinary=0.95, not {flags.prior}.") from error


def check_destination(flags: Namespace) -> None:
    if not (flags.save or flags.push):
        raise ValueError("Name a folder with --save, or a repo with --push.")
    if flags.save and flags.save.exists() and not flags.save.is_dir():
        raise ValueError(f"{flags.save} is a file. --save takes a folder.")


def output_options(flags: Namespace) -> Any:
    from batchicl.app.answering.columns import OutputOptions

    return OutputOptions(
        **{option.name: getattr(flags, option.name) for option in fields(OutputOptions) if option.name in flags}
    )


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
    add_order_flag(add_wording_flags(parser))


def task_sources(flags: Namespace) -> list[Any]:
    from batchicl.data.tasks import TaskSource

    given = {"fields": flags.text_column, "label": flags.label_column, "instruction": flags.instruction}
    given |= {"label_separator": flags.label_separator, "label_order": flags.label_order}
    return [replace(TaskSource.parse(task), **given, template=template_of(flags)) for task in flags.tasks]


def model_options(flags: Namespace) -> dict[str, Any]:
    """Keywords for `AutoBatchICL.from_pretrained`. Under --quiet, it also silences the bars of transformers."""
    if not flags.progress:
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
    return load_options(flags)


def load_options(flags: Namespace) -> dict[str, Any]:
    return {option.name: getattr(flags, option.name, option.default) for option in fields(LoadOptions)}
