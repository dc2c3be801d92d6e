"""What `summarise` finds, as a few lines, a page or a table."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from tabulate import tabulate

from batchicl.analysis.pages import as_page, tag
from batchicl.data.writing import FORMATS, write_table
from batchicl.prediction.topics import Topic
from batchicl.task.spelling import shorten
from batchicl.utils.files import drafting

SHOWN_CHANGES, SHOWN_ROWS = 12, 60
# With more groups than this, the page has a small chart for each class.
FEW_GROUPS = 3
_STYLE = """
svg { display: block; width: 100%; overflow: visible }
.bar { height: 1.2em; min-width: 6em } td:has(.bar) { width: 40% }
rect, polygon { fill: #4c8dd666 } line, polyline { stroke: #1b3f6b; stroke-width: 2; fill: none }
polyline { vector-effect: non-scaling-stroke } td { vertical-align: middle } td small { white-space: nowrap }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(15em, 1fr)); gap: 1.5em }
.charts svg { height: 6em; border: solid #8884; border-width: 1px 0 }
.ends { display: flex; justify-content: space-between }
"""


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """What `summarise` finds. It prints as a table."""

    shares: pd.DataFrame
    """`label`; the `count` of the model's answers; and as fractions, `share` and its 90% interval, `low` to `high`.
    With `by`, `group` too. Without checks, the share is the count's, and the interval NaN. None is no class."""
    changes: pd.DataFrame
    """From the group `before` to the next `group`: each `label`'s `change`, `low` and `high`. Of those marked
    `is_real`, about one in ten at most is chance."""
    unfamiliar: list[Topic]
    """Topics that no class fits, and that are in no class's count. Each has `rows`, `size`, `typical` and `words`."""
    rows: int
    checks: int = 0
    accuracy: tuple[float, float, float] | None = None
    """The model's on these texts, with its 90% interval."""
    more_checks: int = 0
    """About how many would halve the widest interval."""
    notes: list[str] = field(default_factory=list)
    source: str = "the texts"
    next_step: str | None = None
    """A command fills in these two."""

    def findings(self) -> list[str]:
        if self.shares.empty:
            return [f"The {self.rows:,} rows of {self.source} fall into {len(self.unfamiliar)} topics.", *self.notes]
        if not self.checks:
            counted = f"These are counts of the model's answers for {self.rows:,} rows of {self.source}."
            remedy = "" if self.next_step else " Pass checked=, or see batchicl label --check."
            return [f"{counted} They may be far off: an interval needs some checked rows.{remedy}", *self.notes]
        lines = [f"Shares of {self.rows:,} rows of {self.source}, with 90% intervals, from {self.checks:,} checks."]
        if self.accuracy:
            lines.append("The model is right on {:.0%} of the rows ({:.0%} to {:.0%}).".format(*self.accuracy))
        if self.more_checks:
            lines.append(f"About {self.more_checks:,} more checks would halve the widest interval.")
        return lines + self.notes

    def describe_changes(self) -> list[str]:
        if not self.checks or self.changes.empty:
            return []
        real = self.changes[self.changes["is_real"]].sort_values("change", key=abs, ascending=False)
        return [
            f"{_name(row.label)} is {abs(100 * row.change):.0f} points {'higher' if row.change > 0 else 'lower'} in "
            f"{row.group} than in {row.before} ({100 * row.low:+.0f} to {100 * row.high:+.0f})."
            for row in real.head(SHOWN_CHANGES).itertuples()
        ] or ["No change is clear from these checks."]

    def __repr__(self) -> str:
        titles, *rows = self._cells(self.shares.head(SHOWN_ROWS))
        table = [tabulate(rows, titles, disable_numparse=True)] if rows else []
        if more := len(self.shares) - len(rows):
            table.append(f"... and {more:,} more rows, which a report has")
        topics = [
            f"{self._describe_topic(topic)}\n" + "\n".join(f"  {shorten(text, 100)!r}" for text in topic.typical[:3])
            for topic in self.unfamiliar
        ]
        ending = [f"Next: {self.next_step}"] if self.next_step else []
        parts = self.findings(), table, self.describe_changes(), topics, ending
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page, or the table, by the ending of the name: .html, or such as .csv or .xlsx."""
        check_report(path := Path(path))
        with drafting(path) as draft:
            if path.suffix.lower() == ".html":
                draft.write_text(as_page("Summary", self._parts(), _STYLE), "utf-8", "replace")
                return
            table = self._table()
            rows = table.astype(object).where(table.notna(), None).to_numpy().tolist()
            write_table(draft, FORMATS[path.suffix.lower()], list(table), [None] * table.shape[1], rows.__iter__, True)

    def _table(self) -> pd.DataFrame:
        table = self.shares.assign(label=self.shares["label"].map(_name))
        if "group" in table and not self.changes.empty:
            changes = self.changes.set_axis(table.index[-len(self.changes) :])[["change", "low", "high", "is_real"]]
            table = table.join(changes.rename(columns={"low": "change_low", "high": "change_high"}))
        topics = [
            {"label": f"topic: {', '.join(topic.words)}", "count": topic.size, "share": topic.size / self.rows}
            for topic in self.unfamiliar
        ]
        return pd.DataFrame([*table.to_dict("records"), *topics], columns=table.columns).round(4)

    def _cells(self, table: pd.DataFrame) -> list[list[str]]:
        titles = ["label", "share", "90% interval", "model's count"] if self.checks else ["label", "count", "share"]
        rows = [["group"] * ("group" in table) + titles]
        for row in table.to_dict("records"):
            count, share = f"{row['count']:,}", f"{row['share']:.1%}"
            figures = [share, f"{row['low']:.1%} to {row['high']:.1%}", count] if self.checks else [count, share]
            rows.append([shorten(str(row[key])) for key in row if key == "group"] + [_name(row["label"]), *figures])
        return rows

    def _describe_topic(self, topic: Topic) -> str:
        kind = "Topic" if self.shares.empty else "Unfamiliar topic"
        places = [f"{count:,} in {group}" for group, count in topic.by_group.items()][-6:]
        where = f"; {', '.join(places)}" if places else ""
        return f"{kind} of {topic.size:,} rows ({topic.size / self.rows:.0%}{where}): {', '.join(topic.words)}"

    def _parts(self) -> Iterator[str]:
        yield from (tag("h1", f"What is in {self.source}"), *(tag("p", line) for line in self.findings()))
        if changes := self.describe_changes():
            yield from (tag("h2", "Changes"), *(tag("p", line) for line in changes))
        if not self.shares.empty:
            yield tag("h2", "Shares" if self.checks else "Counts")
            yield from self._draw_shares()
        if self.unfamiliar:
            yield tag("h2", "Topics" if self.shares.empty else "Topics that no class fits")
        for topic in self.unfamiliar:
            yield from ("<p>", tag("b", self._describe_topic(topic)))
            yield from (tag("q", shorten(text, 300)) for text in topic.typical)

    def _draw_shares(self) -> Iterator[str]:
        table = self.shares.assign(label=self.shares["label"].map(_name))
        top = max(table[["share", "high"]].max().max(), 0.01)
        classes = sorted(table.groupby("label", sort=False), key=lambda pair: -pair[1]["share"].mean())
        if len(classes[0][1]) > FEW_GROUPS:
            yield from ('<div class="charts">', *(_draw_line(label, rows, top) for label, rows in classes), "</div>")
            yield "<p>" + tag(
                "small", f"Each chart runs from 0 to {top:.0%}." + " Bands are 90% intervals." * bool(self.checks)
            )
            return
        yield "<table>"
        for label, rows in classes:
            for at, row in enumerate(rows.to_dict("records")):
                detail = f"{row['low']:.0%} to {row['high']:.0%}" if self.checks else f"{row['count']:,} rows"
                yield from ("<tr>", tag("th", "" if at else label), tag("td", row["group"]) if "group" in row else "")
                yield f"<td>{_draw_bar(row, top)}<td>{row['share']:.0%} {tag('small', detail)}"
        yield "</table>"


def check_report(path: Path) -> None:
    if path.suffix.lower() not in (".html", *FORMATS) or not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: it must be an .html, a .csv or an .xlsx file, in an existing folder.")


def _name(label: Any) -> str:
    return "(no class)" if label is None else shorten(str(label), 80)


def _draw_bar(row: dict[str, Any], top: float) -> str:
    share, low, high = (f"{row[name] / top:.1%}" for name in ("share", "low", "high"))
    interval = "" if math.isnan(row["low"]) else f'<line x1="{low}" x2="{high}" y1="50%" y2="50%"/>'
    return f'<svg class="bar"><rect width="{share}" height="100%"/>{interval}</svg>'


def _draw_line(label: str, rows: pd.DataFrame, top: float) -> str:
    def points(column: str) -> list[str]:
        return [f"{at},{1 - value / top:.3f}" for at, value in enumerate(rows[column].fillna(rows["share"]))]

    shapes = f'<polygon points="{" ".join(points("low") + points("high")[::-1])}"/>'
    shapes += f'<polyline points="{" ".join(points("share"))}"/>'
    ends = "".join(tag("small", f"{row.group}: {row.share:.0%}") for row in rows.iloc[[0, -1]].itertuples())
    chart = f'<svg viewBox="0 0 {len(rows) - 1} 1" preserveAspectRatio="none">{shapes}</svg>'
    return f'<div>{tag("b", label)}{chart}<div class="ends">{ends}</div></div>'
