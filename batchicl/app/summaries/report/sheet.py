"""A summary as one table, for a spreadsheet or a program. The column "Kind" says what each row is."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from batchicl.app.summaries.report.series import Figure, as_key, class_series, has_groups, list_groups, topic_series
from batchicl.app.summaries.report.wording import SHARED_OUT
from batchicl.app.summaries.summary import NO_ANSWER, Summary
from batchicl.data.writing import ColumnStyle, write_table
from batchicl.task.spelling import shorten

UNCHECKED = "The group has no checks of its own: this is the model's count, corrected by the other groups' checks."
# A column is at most this many characters wide. Excel shows the rest of a longer cell when it is selected.
WIDEST_COLUMN = 60
# A topic's typical text is cut to this many characters.
TYPICAL_LENGTH = 300

Record = dict[str, Any]


class _Column(NamedTuple):
    key: str
    title: str
    unit: str
    """The unit is "text", "rows", "percent" or "points". Records hold the last two as fractions."""
    needs_groups: bool = False


_COLUMNS = [
    _Column("group", "Group", "text", needs_groups=True),
    _Column("kind", "Kind", "text"),
    _Column("label", "Label", "text"),
    _Column("share", "Share", "percent"),
    _Column("low", "Share at least", "percent"),
    _Column("high", "Share at most", "percent"),
    _Column("count", "Model's count", "rows"),
    _Column("rows", "Rows in all", "rows"),
    _Column("checks", "Rows checked", "rows"),
    _Column("before", "Compared with", "text", needs_groups=True),
    _Column("change", "Change", "points", needs_groups=True),
    _Column("change_low", "Change at least", "points", needs_groups=True),
    _Column("change_high", "Change at most", "points", needs_groups=True),
    _Column("is_real", "Change is clear", "text", needs_groups=True),
    _Column("note", "Note", "text"),
]
_TYPES = {"text": pa.string(), "rows": pa.int64(), "percent": pa.float64(), "points": pa.float64()}
_NUMBER_FORMATS = {"rows": "#,##0", "percent": "0.0%", "points": "+0.0;-0.0;0.0"}


def write_sheet(summary: Summary, path: Path, file_format: str) -> None:
    """Write the table. Excel gets fractions that it shows as percentages, and other formats get numbers of 0 to 100."""
    is_excel, is_grouped = file_format == "xlsx", has_groups(summary)
    columns = [column for column in _COLUMNS if is_grouped or not column.needs_groups]
    records = [*_class_records(summary), *_trend_records(summary), *_topic_records(summary)]
    rows = [[_cell(record.get(column.key), column.unit, is_excel) for column in columns] for record in records]
    titles = [_title(column, is_excel) for column in columns]
    styles = [
        ColumnStyle(_width(cells), _NUMBER_FORMATS.get(column.unit))
        for column, cells in zip(columns, zip(titles, *rows, strict=True), strict=True)
    ]
    types = [_TYPES[column.unit] for column in columns]
    write_table(path, file_format, titles, types, lambda: rows, bom=True, styles=styles)


def _class_records(summary: Summary) -> Iterator[Record]:
    classes = class_series(summary)
    changes = {(row["group"], as_key(row["label"])): row for row in summary.changes.to_dict("records")}
    for place, group in enumerate(list_groups(summary)):
        for label, series in classes.items():
            kind = {None: "no class", NO_ANSWER: "no answer"}.get(label, "class")
            record = {"kind": kind, "label": series.name} | _figure_fields(series.figures[place])
            if not series.has_shares:
                yield record | {"note": SHARED_OUT}
                continue
            if change := changes.get((group.key, label)):
                record |= _change_fields(change)
            yield record | {"note": UNCHECKED if group.is_unchecked else None}


def _trend_records(summary: Summary) -> Iterator[Record]:
    classes = class_series(summary)
    for row in summary.trends.to_dict("records"):
        series = classes.get(as_key(row["label"]))
        if series and series.has_shares:
            yield {"group": row["group"], "kind": row["kind"], "label": series.name} | _change_fields(row)


def _topic_records(summary: Summary) -> Iterator[Record]:
    kind = "topic" if summary.shares.empty else "new topic"
    for topic, series in zip(summary.unfamiliar, topic_series(summary), strict=True):
        typical = [f"A typical text: {shorten(text, TYPICAL_LENGTH)}" for text in topic.typical[:1]]
        note = " ".join([*topic.reasons, *typical]) or None
        for figure in series.figures:
            yield {"kind": kind, "label": series.name, "note": note} | _figure_fields(figure)


def _figure_fields(figure: Figure) -> Record:
    group = figure.group
    shares = {"share": figure.share, "low": figure.low, "high": figure.high}
    return {"group": group.key, "rows": group.rows, "checks": group.checks, "count": figure.count} | shares


def _change_fields(row: Record) -> Record:
    verdict = {True: "yes", False: "no", None: None}[as_key(row["is_real"])]
    interval = {"change_low": row["low"], "change_high": row["high"]}
    return {"before": row["before"], "change": row["change"], "is_real": verdict} | interval


def _title(column: _Column, is_excel: bool) -> str:
    if column.unit == "points":
        return f"{column.title} (% points)"
    return f"{column.title} (%)" if column.unit == "percent" and not is_excel else column.title


def _cell(value: Any, unit: str, is_excel: bool) -> Any:
    if as_key(value) is None:
        return None
    if unit == "text":
        return str(value)
    if unit == "rows":
        return value
    return round(value, 4) if unit == "percent" and is_excel else round(100 * value, 2)


def _width(cells: tuple[Any, ...]) -> int:
    longest = max(len(str(cell)) for cell in cells if cell is not None)
    return min(longest + 2, WIDEST_COLUMN)
