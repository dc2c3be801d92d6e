"""A summary as a page that leads with what changed and what is new. Whatever would make it long is folded away."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from batchicl.app.common.pages import as_page, folded, tag
from batchicl.app.summaries.report import charts
from batchicl.app.summaries.report.changes import describe_changes
from batchicl.app.summaries.report.series import (
    Figure,
    Group,
    Series,
    class_series,
    has_groups,
    list_groups,
    topic_series,
)
from batchicl.app.summaries.report.wording import (
    NO_CHECKS,
    counted,
    describe_basis,
    describe_quality,
    describe_size,
    figure_cells,
    figure_titles,
    percent,
    visible,
)
from batchicl.app.summaries.summary import NO_ANSWER, Summary
from batchicl.app.summaries.topics.clusters import Topic
from batchicl.task.spelling import shorten

# Fewer dates than this read better as bars.
FEWEST_DATES = 4
# This many line charts, bars and new topics are open at first. Each comes to about two screens of a phone.
OPEN_LINES = 8
OPEN_BARS = 44
OPEN_TOPICS = 3
# This many are open in a single list of bars, whose long names may take several lines each.
OPEN_NAMES = 15
# More folded charts than this are folded once more, under one line.
LISTED_CHARTS = 10
# A topic is shown with this many of its texts, each cut to so many characters.
SHOWN_TEXTS = 3
TEXT_LENGTH = 200

_STYLE = """
h1 { font-size: 1.5em; line-height: 1.2 } h2 { font-size: 1.25em; margin: 1.4em 0 .4em }
h3 { font-size: 1em; margin: 0 0 .2em } p { margin: .5em 0 } ul { padding-inline-start: 1.2em } q { margin: .3em 0 }
summary { cursor: pointer; padding: .5em 0 } summary small { white-space: nowrap }
details { border-top: 1px solid #8884 } details[open] { padding-bottom: .6em }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22em, 100%), 1fr)); gap: 1em 2.5em }
.charts { margin: 1em 0 } .charts > div { display: flex; flex-direction: column } .charts .plot { margin-top: auto }
details > .bars, details > .plot { max-width: 40em }
.topic { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(20em, 100%), 1fr)); gap: .5em 2em }
.topic { border-inline-start: 3px solid #d68a2e; padding-inline-start: .7em; margin: 1em 0 }
table { font-size: .85em; max-width: 46em; font-variant-numeric: tabular-nums }
td, th { padding: .3em .25em } td + td, th + th { text-align: end } td + td, td small { white-space: nowrap }
td:first-child { min-width: 5.5em }
@media (max-width: 34em) {
  table.long tr { display: flex; flex-wrap: wrap; border-bottom: 1px solid #8884 }
  table.long :is(td, th) { flex: 1; border: 0; padding: .15em 0; white-space: nowrap }
  table.long tr > :first-child { flex-basis: 100%; white-space: normal } table.long tr > :nth-child(2) { flex: 0 4em }
}
"""


class _Row(NamedTuple):
    """A row of a table of exact figures."""

    name: str
    cells: list[str]
    is_unchecked: bool = False


def as_html(summary: Summary) -> str:
    """Return a summary as a whole page, which loads nothing."""
    title = f"What is in {visible(summary.source)}"
    parts = [tag("h1", title), *(tag("p", line) for line in describe_basis(summary))]
    parts += _topic_sections(summary) if summary.shares.empty else _class_sections(summary)
    if quality := describe_quality(summary):
        parts += [tag("h2", "About these figures"), *(tag("p", line) for line in quality)]
    parts += _exact_figures(summary)
    return as_page(title, parts, charts.STYLE + _STYLE)


def _class_sections(summary: Summary) -> Iterator[str]:
    changes, remarks = describe_changes(summary)
    if changes or remarks:
        yield tag("h2", "Differences" if summary.group_kind == "categories" else "Changes")
        items = [f"<li>{tag('b', change.name)} {tag('span', change.predicate)}" for change in changes]
        yield f"<ul>{''.join(items)}</ul>" if items else ""
        yield tag("p", " ".join(remarks)) if remarks else ""
    if summary.unfamiliar:
        yield from _new_topics(summary)

    yield tag("h2", "Shares" if summary.checks else "Counts")
    classes = _rank_classes(summary, [change.label for change in changes])
    yield _explain_charts(summary, bool(summary.checks))
    if has_groups(summary):
        yield from _chart_each(summary, classes, "classes")
    else:
        yield from _chart_together([each.name for each in classes], [each.figures[0] for each in classes], "classes")


def _rank_classes(summary: Summary, changed: list[Any]) -> list[Series]:
    """Put the classes that changed first, then the others by size, and the lines that are no class last."""
    classes = {label: series for label, series in class_series(summary).items() if series.has_shares}

    def rank(label: Any) -> tuple[int, bool, float]:
        place = changed.index(label) if label in changed else len(changed)
        size = sum(figure.share for figure in classes[label].figures if figure.share > 0)
        return place, label in (None, NO_ANSWER), -size

    return [classes[label] for label in sorted(classes, key=rank)]


def _new_topics(summary: Summary) -> Iterator[str]:
    yield tag("h2", "New topics")
    yield tag("p", "No class seems to fit these rows.")
    pairs = zip(summary.unfamiliar, topic_series(summary), strict=True)
    cards = [_new_topic(summary, topic, series) for topic, series in pairs]
    yield from cards[:OPEN_TOPICS]
    if others := cards[OPEN_TOPICS:]:
        yield folded(counted(len(others), "more new topic"), others)


def _new_topic(summary: Summary, topic: Topic, series: Series) -> str:
    size = " ".join([describe_size(series, summary.rows), *map(visible, topic.reasons)])
    words = f"<div>{tag('h3', visible(series.name))}{tag('p', size)}{''.join(_quote(topic))}</div>"
    if not has_groups(summary):
        return f'<div class="topic">{words}</div>'
    # A topic's figures are plain counts, with checks or without.
    chart = _draw(summary, series, charts.find_top(series.figures), marks_unchecked=False)
    if not _has_lines(summary) and len(series.figures) > OPEN_BARS // OPEN_TOPICS:
        chart = folded("Its share of each group", [chart])
    return f'<div class="topic">{words}<div>{chart}</div></div>'


def _topic_sections(summary: Summary) -> Iterator[str]:
    """Yield the content where there are no labels: the topics' sizes, their shares by group, and their texts."""
    topics = topic_series(summary)
    if not topics:
        return
    yield tag("h2", "Topics")
    sizes = [Figure(Group(None), topic.size, topic.size / summary.rows) for topic in summary.unfamiliar]
    yield from _chart_together([series.name for series in topics], sizes, "topics")
    if has_groups(summary):
        yield tag("h2", "Topics over time" if summary.group_kind == "dates" else "Topics by group")
        yield _explain_charts(summary, has_intervals=False)
        yield from _chart_each(summary, topics, "topics")
    yield tag("h2", "Typical texts")
    for topic, series in zip(summary.unfamiliar, topics, strict=True):
        yield folded(tag("bdi", visible(series.name)), _quote(topic))


def _has_lines(summary: Summary) -> bool:
    periods = sum(not group.is_blank for group in list_groups(summary))
    return summary.group_kind == "dates" and periods >= FEWEST_DATES


def _explain_charts(summary: Summary, has_intervals: bool) -> str:
    if not _has_lines(summary):
        return (
            "<p><small>The dark lines and the figures in brackets are 90% intervals.</small>" if has_intervals else ""
        )
    sentences = ["Each chart has its own scale."]
    if has_intervals:
        sentences.append("Bands are 90% intervals.")
    if any(group.is_unchecked for group in list_groups(summary)):
        sentences.append("A hollow dot is a period with no checks of its own.")
    return f"<p>{tag('small', ' '.join(sentences))}"


def _chart_together(names: Sequence[str], figures: Sequence[Figure], plural: str) -> Iterator[str]:
    """Yield one bar for each class or topic."""
    top = charts.find_top(figures)
    # Folding away one or two saves no room.
    shown = OPEN_NAMES if len(names) > OPEN_NAMES + 2 else len(names)
    yield charts.draw_bars(names[:shown], figures[:shown], top)
    if others := names[shown:]:
        yield folded(f"{len(others):,} more {plural}", [charts.draw_bars(others, figures[shown:], top)])


def _chart_each(summary: Summary, all_series: Sequence[Series], plural: str) -> Iterator[str]:
    """Yield a chart of the groups for each class or topic."""
    top = charts.find_top([figure for series in all_series for figure in series.figures])
    # A chart's title takes about the room of two bars.
    shown = OPEN_LINES if _has_lines(summary) else OPEN_BARS // (len(list_groups(summary)) + 2)
    yield '<div class="charts">'
    for series in all_series[:shown]:
        yield f"<div>{tag('h3', visible(series.name))}{_draw(summary, series, top)}</div>"
    yield "</div>"
    others = [folded(_name_with_range(series), [_draw(summary, series, top)]) for series in all_series[shown:]]
    if len(others) > LISTED_CHARTS and shown:
        yield folded(f"{len(others):,} more {plural}", others)
    else:
        yield from others


def _draw(summary: Summary, series: Series, top: float, marks_unchecked: bool = True) -> str:
    if _has_lines(summary):
        return charts.draw_line(series.figures, marks_unchecked)
    names = [str(figure.group.key) for figure in series.figures]
    return charts.draw_bars(names, series.figures, top, marks_unchecked)


def _name_with_range(series: Series) -> str:
    shares = [figure.share for figure in series.figures]
    spread = f"lowest {percent(min(shares))}, highest {percent(max(shares))}"
    return f"{tag('b', visible(series.name))} {tag('small', spread)}"


def _exact_figures(summary: Summary) -> Iterator[str]:
    yield tag("h2", "Exact figures")
    if classes := list(class_series(summary).values()):
        yield folded("Classes", _tabulate_series(summary, classes, "class", bool(summary.checks)))
    if topics := topic_series(summary):
        yield folded("Topics", _tabulate_series(summary, topics, "topic", has_intervals=False))
    if groups := [group for group in list_groups(summary) if group.key is not None and group.rows is not None]:
        rows = [_Row(str(group.key), [f"{group.rows:,}", f"{group.checks:,}"]) for group in groups]
        yield folded("Rows and checks of each group", [_table(["group", "rows", "checks"], rows)])


def _tabulate_series(summary: Summary, all_series: Sequence[Series], noun: str, has_intervals: bool) -> list[str]:
    """Return one table, or where there are groups, a folded table for each class or topic."""
    titles = figure_titles(has_intervals)
    if not has_groups(summary):
        rows = [_Row(each.name, figure_cells(each.figures[0], has_intervals)) for each in all_series]
        return [_table([noun, *titles], rows)]
    tables = []
    for series in all_series:
        rows = [
            _Row(str(figure.group.key), figure_cells(figure, has_intervals), figure.group.is_unchecked)
            for figure in series.figures
        ]
        tables.append(folded(tag("b", visible(series.name)), [_table(["group", *titles], rows)]))
    return tables


def _table(titles: Sequence[str], rows: Sequence[_Row]) -> str:
    """Lay out exact figures. On a phone, long names get a line of their own above them."""
    lines = ["".join(tag("th", title) for title in titles)]
    for row in rows:
        mark = f" {tag('small', NO_CHECKS)}" if row.is_unchecked else ""
        lines.append(f"<td>{tag('bdi', visible(row.name))}{mark}</td>" + "".join(tag("td", cell) for cell in row.cells))
    opening = '<table class="long">' if any(len(row.name) > charts.SHORT_NAME for row in rows) else "<table>"
    return f"{opening}<tr>{'<tr>'.join(lines)}</table>"


def _quote(topic: Topic) -> list[str]:
    return [tag("q", visible(shorten(text, TEXT_LENGTH))) for text in topic.typical[:SHOWN_TEXTS]]
