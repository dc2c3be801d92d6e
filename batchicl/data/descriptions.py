"""The file of --descriptions, which says what each label means."""

from batchicl.data.columns import LABEL_NAMES, has_columns, label_columns, named_column
from batchicl.data.labelled import texts_of
from batchicl.data.reading import read_table
from batchicl.data.table import Table
from batchicl.task.spelling import plain, shorten


def read_descriptions(source: str, encoding: str | None) -> dict[str, str]:
    """Read label descriptions from the columns `label` and `description`, or one JSON object. Blanks are skipped."""
    table = read_table(source, [LABEL_NAMES[0], "description"], encoding)
    described: dict[str, tuple[str, str]] = {}  # by the label's plain spelling
    for label, text in _read_pairs(table, is_json=source.lower().endswith(".json")):
        if not text:
            continue
        if not label:
            raise ValueError(f"In {table.name}, the description {shorten(text)!r} has no label.")
        _, first_text = described.setdefault(plain(label), (label, text))
        if first_text != text:
            raise ValueError(f"In {table.name}, the label {shorten(label)!r} has two descriptions.")
    if not described:
        raise ValueError(f"{table.name} has no descriptions.")
    return dict(described.values())


def _read_pairs(table: Table, is_json: bool) -> list[list[str]]:
    """Return each label together with its description."""
    if has_columns(table, ["description"]):
        text_at = named_column(table, "description", "--descriptions")
        label_at = 1 - text_at if len(table.columns) == 2 else label_columns(table, None, ["description"])[0]
        return [texts_of(row, [label_at, text_at], table) for row in table.rows()]
    if table.count == 1 and is_json:
        cells = texts_of(next(table.rows()), range(len(table.columns)), table)
        return [[title.strip(), cell] for title, cell in zip(table.columns, cells, strict=True)]
    shown = list(map(shorten, table.columns))
    raise ValueError(f"{table.name} needs the columns 'label' and 'description', but has {shown}.")
