"""A comparison as it is printed."""

from tabulate import tabulate

from batchicl.app.scoring.comparison import Comparison
from batchicl.app.scoring.wording import Cell, RowList, class_table, findings, model_table, row_lists, shown_answer
from batchicl.app.summaries.report.wording import visible
from batchicl.data.labels_sheet import QUOTED_CHARACTERS
from batchicl.task.spelling import shorten

# The printed report has this many classes, and this many rows of each list. Both are rough choices that keep it short.
SHOWN_CLASSES = 12
SHOWN_ROWS = 5


def as_text(comparison: Comparison) -> str:
    """Return the scores, the findings, the classes and the first changed rows."""
    sentences = [*findings(comparison), *comparison.notes]
    blocks = [_aligned(model_table(comparison)), "\n".join(map(visible, sentences))]
    titles, *classes = class_table(comparison)
    if classes:
        blocks.append(_aligned([titles, *classes[:SHOWN_CLASSES]]))
    lists = row_lists(comparison)
    blocks += map(_listed, lists)
    if len(classes) > SHOWN_CLASSES or any(len(each.rows) > SHOWN_ROWS for each in lists):
        blocks.append("A saved report (--report FILE) has the other classes and rows.")
    return "\n\n".join(blocks)


def _aligned(table: list[list[Cell]]) -> str:
    titles, *rows = ([_written(cell) for cell in row] for row in table)
    return str(tabulate(rows, titles, disable_numparse=True))


def _written(cell: Cell) -> str:
    main = visible(shorten(cell.main, QUOTED_CHARACTERS))
    return f"{main} ({cell.detail})" if cell.detail else main


def _listed(row_list: RowList) -> str:
    heading, rows, names = row_list
    count = f"{SHOWN_ROWS} of {len(rows):,}" if len(rows) > SHOWN_ROWS else len(rows)
    lines = [f"{heading} ({count}):"]
    for row in rows[:SHOWN_ROWS]:
        answers = [("label", row.label), *((name, row.answers[name]) for name in names)]
        lines.append(f"  {row.place}, {shorten(row.text, QUOTED_CHARACTERS)!r}")
        lines.append(
            "    " + " | ".join(f"{who}: {shorten(shown_answer(each), QUOTED_CHARACTERS)}" for who, each in answers)
        )
    return "\n".join(map(visible, lines))
