"""Classify the rows of a file, given a file of labelled examples."""

import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchicl.commands.options import add_model_flags, model_options
from batchicl.template import Template

if TYPE_CHECKING:
    import pandas as pd


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--examples", type=Path, required=True, help="labelled rows: CSV, TSV or JSON Lines")
    parser.add_argument("--input", type=Path, required=True, help="rows to classify")
    parser.add_argument("--output", type=Path, required=True, help="the input's columns, prediction and confidence")
    parser.add_argument(
        "--text-column", action="append", metavar="NAME", help="repeat it for several fields (default: text)"
    )
    parser.add_argument("--label-column", default="label", metavar="NAME", help="(default: %(default)s)")
    parser.add_argument("--instruction", help="what the task is, in a sentence")
    parser.add_argument("--template", help=r"such as 'Ticket: {text}\nTeam: {label}'; its fields name columns")
    parser.add_argument("--list-labels", action=BooleanOptionalAction, help="list the labels in the instruction")
    parser.add_argument("--aggregator", default="auto", help="a registered name (default: %(default)s)")
    add_model_flags(parser)


def run(flags: Namespace) -> None:
    from batchicl import tables
    from batchicl.task import Task, TaskOptions

    template = flags.template and flags.template.replace("\\n", "\n")
    columns = _columns(template, flags.text_column)
    examples = tables.read_table(flags.examples, [*columns.values(), flags.label_column])
    queries = tables.read_table(flags.input, list(columns.values()))
    tables.check_output(flags.output, [flags.examples, flags.input])
    texts, new_texts = _texts(examples, columns, flags.examples), _texts(queries, columns, flags.input)
    label_column = tables.find_column(examples, flags.label_column, flags.examples, "Name it with --label-column.")
    labels = [label.strip() if isinstance(label, str) else label for label in examples[label_column]]
    options: dict[str, Any] = {"instruction": flags.instruction, "template": template, "list_labels": flags.list_labels}
    try:
        task = Task(texts, labels, TaskOptions(**options))  # bad input is refused before a model is downloaded
    except (ValueError, TypeError) as error:
        raise ValueError(f"In {flags.examples}, counting rows from 0 below the header: {error}") from error
    _check_spellings(task.classes, flags.examples)
    task.read_texts(new_texts)

    from batchicl import AutoBatchICL

    model = AutoBatchICL.from_pretrained(flags.model, flags.aggregator, **model_options(flags))
    probabilities = model.fit(texts, labels, **options).predict_proba(new_texts)
    queries[tables.unused_name(queries, "prediction")] = model.classes_[probabilities.argmax(1)]
    queries[tables.unused_name(queries, "confidence")] = probabilities.max(1).round(4)
    tables.write_table(queries, flags.output)
    print(
        f"Wrote {len(queries)} rows to {flags.output} ({len(texts)} examples, {len(model.classes_)} classes, "
        f"{model.aggregator_.name} aggregator, {model.route} route).",
        file=sys.stderr,
    )


def _columns(template: str | None, named: list[str] | None) -> dict[str, str]:
    """The column for each template field."""
    if template is None:
        return {name: name for name in named} if named and len(named) > 1 else {"text": (named or ["text"])[0]}
    fields = Template(template).fields
    if named and len(named) != len(fields):
        raise ValueError(f"Give one --text-column for each of the template's fields {list(fields)}, or none.")
    return dict(zip(fields, named if named and set(named) != set(fields) else fields, strict=True))


def _texts(table: "pd.DataFrame", columns: dict[str, str], path: Path) -> list[dict[str, Any]]:
    from batchicl.tables import find_column

    found = [find_column(table, name, path, "Name it with --text-column.") for name in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in table[found].fillna("").itertuples(index=False)]


def _check_spellings(classes: tuple[Any, ...], path: Path) -> None:
    spellings: dict[str, Any] = {}
    for label in classes:
        if (other := spellings.setdefault(str(label).casefold(), label)) != label:
            raise ValueError(f"{path} has the labels {other!r} and {label!r}, which differ only in case. Use one.")
