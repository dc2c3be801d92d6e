"""A comparison as a page that loads nothing."""

from batchicl.app.common.pages import as_page, folded, tag
from batchicl.app.scoring.comparison import Comparison, ScoredRow
from batchicl.app.scoring.wording import Cell, RowList, class_table, findings, model_table, row_lists, shown_answer
from batchicl.task.spelling import shorten

# A list shows this many rows at once, and folds the rest away up to the second number. Both are rough choices, which
# keep the page quick to read and to open.
OPEN_ROWS = 10
MOST_ROWS = 500
# The page quotes this much of a text or an answer.
QUOTED_CHARACTERS = 400
# A table that is wider than a phone scrolls, rather than break its figures.
_STYLE = """
h1 { font-size: 1.5em } .table { overflow-x: auto } td:first-child { min-width: 6em }
td + td { white-space: nowrap } td small, th small { display: block; font-weight: normal } .worse { color: #b3261e }
ul { list-style: none; padding: 0 } li { border-bottom: 1px solid #8884; padding-bottom: .6em } q { opacity: 1 }
dl { display: grid; grid-template-columns: fit-content(40%) 1fr; gap: 0 .8em; margin: .2em 0 0 }
dt { opacity: .7 } dd { margin: 0 } summary { cursor: pointer }
@media (max-width: 30em) { table { font-size: .85em } td, th { padding: .3em .25em } }
"""
_CLASS_MEASURES = {
    "accuracy": "Recall is the share of a class's rows that the model gets right.",
    "F1": "F1 balances the labels or spans that are missed against those that are wrongly given.",
}


def as_html(comparison: Comparison) -> str:
    """Return the whole page."""
    first, *others = comparison.models
    title = f"{', '.join(others)} against {first}" if others else f"The score of {first}"
    parts = [tag("h1", title), _table(model_table(comparison))]
    parts += [tag("p", line) for line in findings(comparison)]
    parts += [f"<p>{tag('small', note)}</p>" for note in comparison.notes]
    classes = class_table(comparison)
    if len(classes) > 1:
        explanation = _CLASS_MEASURES[comparison.measure]
        if others:
            explanation += " A change is in points, and may be chance if its interval includes 0."
        parts += [tag("h2", "Classes"), _table(classes), f"<p>{tag('small', explanation)}</p>"]
    for row_list in row_lists(comparison):
        parts += _section(row_list)
    return as_page(title, parts, _STYLE)


def _table(table: list[list[Cell]]) -> str:
    titles, *rows = table
    lines = ["".join(_cell("th", cell) for cell in titles)]
    lines += ["".join(_cell("td", cell) for cell in row) for row in rows]
    return f'<div class="table"><table><tr>{"<tr>".join(lines)}</table></div>'


def _cell(name: str, cell: Cell) -> str:
    opening = f'<{name} class="worse">' if cell.is_worse else f"<{name}>"
    main = tag("span", cell.main).replace("_", "_<wbr>")  # an underscore stands between words
    detail = tag("small", cell.detail) if cell.detail else ""
    return f"{opening}{main}{detail}</{name}>"


def _section(row_list: RowList) -> list[str]:
    heading, rows, names = row_list
    items = [_list_item(row, names) for row in rows[:MOST_ROWS]]
    parts = [tag("h2", f"{heading} ({len(rows):,})"), "<ul>", *items[:OPEN_ROWS], "</ul>"]
    if rest := items[OPEN_ROWS:]:
        parts.append(folded(f"{len(rest):,} more", ["<ul>", *rest, "</ul>"]))
    if len(rows) > MOST_ROWS:
        parts.append(tag("p", f"These are the first {MOST_ROWS}. A .csv or an .xlsx report has every row."))
    return parts


def _list_item(row: ScoredRow, names: list[str]) -> str:
    answers = [("label", shown_answer(row.label))]
    for name in names:
        mark = "\N{CHECK MARK}" if row.right[name] else "\N{BALLOT X}"
        answers.append((name, f"{mark} {shown_answer(row.answers[name])}"))
    listed = "".join(tag("dt", who) + tag("dd", shorten(answer, QUOTED_CHARACTERS)) for who, answer in answers)
    return f"<li>{tag('b', row.place)}{tag('q', shorten(row.text, QUOTED_CHARACTERS))}<dl>{listed}</dl></li>"
