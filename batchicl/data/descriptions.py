"""A file that says what each label means."""

from typing import Any

from batchicl.data.columns import LABEL_NAMES, has_columns, label_columns, named_column
from batchicl.data.labelled import texts_of
from batchicl.data.reading import read_table
from batchicl.task.spelling import plain, shortened


def read_descriptions(source: str, encoding: str | None) -> dict[Any, str]:
    """Read label descriptions from the columns `label` and `description`, or one JSON object. Blanks are skipped."""
    table = read_table(source, [LABEL_NAMES[0], "description"], encoding)
    if has_columns(table, ["description"]):
        at = named_column(table, "description", "--descriptions")
        label = 1 - at if len(table.columns) == 2 else label_columns(table, None, ["description"])[0]
        pairs = [texts_of(row, [label, at], table) for row in table.rows()]
    elif table.count == 1 and source.lower().endswith(".json"):
        cells = texts_of(next(table.rows()), range(len(table.columns)), table)
        pairs = [[title.strip(), cell] for title, cell in zip(table.columns, cells, strict=True)]
    else:
        shown = list(map(shortened, table.columns))
        raise ValueError(f"{table.name} needs the columns 'label' and 'description', but has {shown}.")
    described: dict[str, tuple[str, str]] = {}
    for name, text in pairs:
        if text and not name:
            raise ValueError(f"In {table.name}, the description {shortened(text)!r} has no label.")
        if text and described.setdefault(plain(name), (name, text))[1] != text:
            raise ValueError(f"In {table.name}, the label {shortened(name)!r} has two descriptions.")
    if not described:
        raise ValueError(f"{table.name} has no descriptions.")
    return dict(described.values())
