"""The flags that several commands share, and the functions that turn their values into the library's arguments."""

import re
from argparse import Action, ArgumentError, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from batchicl.options import DEFAULT_MODEL, LoadOptions

if TYPE_CHECKING:
    from batchicl.app.answering.columns import OutputOptions
    from batchicl.data.tasks import TaskSource

FlagGroup = Any
"""A parser or one of its groups of flags, for which argparse has no public type."""

# This finds each LABEL=SHARE in a value of --prior. A label may hold commas and equals signs, so a pair ends only at a
# share that a comma, a semicolon or the end follows. Any rest is found too, so that it is refused.
_PRIOR_PAIR = re.compile(r"(?s)(.+?(?:=[\d.e-]+(?=[,;]|$)|$))[,;]? ?")


class Command(NamedTuple):
    """One command of `batchicl`. Its module leaves heavy imports until it runs, so that `--help` is instant."""

    summary: str
    example: str
    main_flags: str
    """The names of the flags that `--help` shows, in order, with spaces between them."""
    add_flags: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], None]


class OneFile(Action):
    """The action of a flag for one file, folder or repo.

    It refuses a second name, where argparse would silently drop the first.
    """

    def __call__(self, parser: ArgumentParser, flags: Namespace, name: Any, option_string: str | None = None) -> None:
        # The flag's own value cannot tell whether it was given, since a user may type the default.
        given = vars(flags).setdefault("_given_files", {})
        earlier = given.setdefault(self.dest, name)
        if earlier != name:
            raise ArgumentError(self, f"it takes one file or folder, but got {earlier} and {name}. Name only one.")
        setattr(flags, self.dest, name)


def add_model_flags(parser: ArgumentParser) -> None:
    """Add --model, and a flag for each field of `LoadOptions`, whose metadata holds argparse's keywords."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model", action=OneFile, default=DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)"
    )
    for option in fields(LoadOptions):
        keywords = dict(option.metadata)
        flag = keywords.pop("name", "--" + option.name.replace("_", "-"))
        if not flag:  # the option is for Python alone
            continue
        if keywords.pop("is_path", False):
            keywords["action"] = OneFile
        elif option.type == bool | None:
            keywords["action"] = BooleanOptionalAction
        elif option.default is True:
            keywords |= {"action": "store_false", "help": f"do without {keywords['help']}"}
        elif option.default is False:
            keywords["action"] = "store_true"
        group.add_argument(flag, dest=option.name, default=option.default, **keywords)


def add_column_flags(parser: ArgumentParser) -> FlagGroup:
    """Add the flags that name the columns of texts and labels, and return their group."""
    group = parser.add_argument_group("columns, where they are not obvious")
    group.add_argument("--text-column", action="append", metavar="NAME", help="repeat it for several fields")
    group.add_argument(
        "--label-column", action="append", metavar="NAME", help="repeat it for levels, or for columns of 0s and 1s"
    )
    group.add_argument("--label-separator", metavar="TEXT", help="between a row's several labels, or none")
    return group


def add_example_flags(parser: ArgumentParser) -> None:
    """Add the flags that name a file of examples, and say how to read it and learn from it."""
    # `InputFiles` reads these flags too, and only some commands have them.
    wording = "kind", "instruction", "template", "list_labels", "label_order", "descriptions", "schema"
    files = "input", "unlabelled", "off_topic", "calibration"
    parser.set_defaults(
        **dict.fromkeys((*wording, *files, "prior", "precision", "reading_time", "rename_class", "retire_class")),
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
    add_reading_flags(columns)


def add_reading_flags(columns: Any) -> None:
    """Add the flags that say how a labelled file is read, to the group that `add_column_flags` returned."""
    columns.add_argument(
        "--missing-label",
        action="append",
        default=[],
        metavar="VALUE",
        help="such as -1, if it means no label; repeat it for several, and none makes the rest classes",
    )
    columns.add_argument("--encoding", help="of text files, such as cp1250 (default: detected)")


def add_any_task_flags(parser: ArgumentParser) -> None:
    """Add the flags of a command that takes a task of any kind."""
    add_example_flags(parser)
    parser.add_argument(
        "--kind",
        choices=["classification", "multi_label", "spans", "generation"],
        help="(default: as saved, or else as the labels show)",
    )
    wording = add_classification_flags(parser)
    wording.add_argument("--schema", action=OneFile, type=Path, metavar="FILE", help="for generation")


def add_classification_flags(parser: ArgumentParser) -> FlagGroup:
    """Add the flags for the wording of classes and for real texts to learn from. Return the group of wording flags."""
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
    wording.add_argument(
        "--rename-class", action="append", metavar="OLD=NEW", help="repeat it; classes with one new name are merged"
    )
    wording.add_argument("--retire-class", action="append", metavar="LABEL", help="no class then fits its rows")
    real_texts = parser.add_argument_group("real texts")
    real_texts.add_argument(
        "--unlabelled",
        action=OneFile,
        metavar="FILE",
        help="rows to learn from, or none (default: the rows of --examples that have no label; for fit and quality, "
        "the file that they were chosen from; for distill, the input)",
    )
    real_texts.add_argument("--reading-time", type=float, metavar="SECONDS", help="to spend on those (default: 180)")
    real_texts.add_argument("--off-topic", action=OneFile, metavar="FILE", help="rows that no class fits")
    add_prior_flag(real_texts)
    real_texts.add_argument(
        "--calibration", action=OneFile, metavar="FILE", help="labelled real rows; with no label where no class fits"
    )
    real_texts.add_argument("--precision", type=float, metavar="P", help="the target for --calibration (default: 0.95)")
    return wording


def add_wording_flags(parser: ArgumentParser) -> FlagGroup:
    """Add the flags that word the prompt, and return their group."""
    group = parser.add_argument_group("wording")
    group.add_argument("--instruction", help="what the task is, in a sentence")
    group.add_argument("--template", help=r"such as 'Ticket: {text}\nTeam: {label}'; its fields name columns")
    return group


def add_order_flag(group: FlagGroup) -> None:
    """Add the flag that gives the classes an order."""
    group.add_argument(
        "--label-order", nargs="+", action="extend", metavar="LABEL", help="of ratings or severities, lowest first"
    )


def add_labelling_flags(parser: ArgumentParser) -> None:
    """Add the flags that `label` and `suggest` share."""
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
    """Add the flags that upload a model to the Hub."""
    parser.add_argument(
        "--push", action=OneFile, metavar="REPO", help="upload it to the Hub, as a private repo if that is new"
    )
    parser.add_argument("--push-examples", action="store_true", help="upload the examples too, or a student's hashes")
    parser.add_argument("--public", dest="private", action="store_false", default=None, help="allow a public repo")


def add_prior_flag(group: FlagGroup) -> None:
    """Add the flag for the classes' shares, which `prior_of` reads."""
    group.add_argument(
        "--prior",
        nargs="+",
        action="extend",
        metavar="SHARES",
        help="balanced, examples, unlabelled, or LABEL=SHARE for each (default: balanced)",
    )


def add_label_flags(answers: FlagGroup) -> None:
    """Add the flags that choose the columns of a classifier's answers."""
    answers.add_argument("--top-k", type=int, default=0, metavar="K", help="add the K likeliest labels")
    answers.add_argument("--probabilities", action="store_true", help="add every label's probability")
    answers.add_argument("--in-scope", action="store_true", help="add the probability that any class fits")
    answers.add_argument("--explain", action="store_true", help="add the nearest example and its label")
    answers.add_argument("--uncertainty", action="store_true", help="add entropies over resampled examples")
    answers.add_argument("--min-confidence", type=float, default=0.0, metavar="P", help="abstain under this")
    answers.add_argument("--no-promise", action="store_true", help="answer every row, even if the model is calibrated")


def add_generation_flags(answers: FlagGroup) -> None:
    """Add the flags that choose the length and the columns of generated answers."""
    answers.add_argument("--max-new-tokens", type=int, metavar="N", help="(default: until the answer ends)")
    answers.add_argument("--confidence", action="store_true", help="add the probability of a generated answer")
    answers.add_argument("--offsets", action="store_true", help="add the place and score of each copied value")
    answers.add_argument("--field-columns", action="store_true", help="add a column for each field of JSON answers")


def prior_of(flags: Namespace) -> Any:
    """Return --prior as a name, as a dict of shares by the labels as they were typed, or as None if it is not given."""
    if not flags.prior:
        return None
    if len(flags.prior) == 1 and "=" not in flags.prior[0]:
        return flags.prior[0].lower().replace("unlabeled", "unlabelled")
    pairs = [pair.rsplit("=", 1) for given in flags.prior for pair in _PRIOR_PAIR.findall(given)]
    try:
        return {label: float(share) for label, share in pairs}
    except ValueError as error:
        raise ValueError(f"Write --prior as one name, or like spam=0.05 ordinary=0.95, not {flags.prior}.") from error


def check_destination(flags: Namespace) -> None:
    """Refuse flags that give a new model nowhere to go."""
    if not (flags.save or flags.push):
        raise ValueError("Name a folder with --save, or a repo with --push.")
    if flags.save and flags.save.exists() and not flags.save.is_dir():
        raise ValueError(f"{flags.save} is a file. --save takes a folder.")


def output_options(flags: Namespace) -> "OutputOptions":
    """Return the options for the columns of answers. An option whose flag the command lacks keeps its default."""
    from batchicl.app.answering.columns import OutputOptions

    given = {option.name: getattr(flags, option.name) for option in fields(OutputOptions) if option.name in flags}
    return OutputOptions(**given)


def template_of(flags: Namespace) -> str | None:
    """Return --template, in which a typed backslash and n stand for a new line."""
    return None if flags.template is None else flags.template.replace("\\n", "\n")


def add_task_flags(parser: ArgumentParser, count: int | str = "+") -> None:
    """Add the labelled tasks to evaluate on, and the flags for reading them. `count` is argparse's `nargs`."""
    parser.add_argument(
        "tasks",
        nargs=count,
        metavar="TASK",
        help="a task folder, a labelled file, or a data set as NAME or NAME:SUBSET",
    )
    add_column_flags(parser)
    add_order_flag(add_wording_flags(parser))


def task_sources(flags: Namespace) -> list["TaskSource"]:
    """Return the tasks that the flags name, each with the flags' columns and wording."""
    from batchicl.data.tasks import TaskSource

    given = {
        "fields": flags.text_column,
        "label": flags.label_column,
        "label_separator": flags.label_separator,
        "label_order": flags.label_order,
        "instruction": flags.instruction,
        "template": template_of(flags),
    }
    return [replace(TaskSource.parse(task), **given) for task in flags.tasks]


def model_options(flags: Namespace) -> dict[str, Any]:
    """Return the keywords for `AutoBatchICL.from_pretrained`. Under --quiet, also silence the bars of transformers."""
    if not flags.progress:
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
    return load_options(flags)


def load_options(flags: Namespace) -> dict[str, Any]:
    """Return the value of each named option of `from_pretrained`, without importing transformers."""
    return {name: getattr(flags, name, default) for name, default in LoadOptions.defaults().items()}
