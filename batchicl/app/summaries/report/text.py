"""A summary as text for a terminal. What to act on comes last, where it stays in view."""

import textwrap

from tabulate import tabulate

from batchicl.app.summaries.report.series import Series, class_series, has_groups, list_groups, topic_series
from batchicl.app.summaries.report.wording import (
    counted,
    describe_size,
    figure_cells,
    figure_titles,
    name_group,
    percent,
    visible,
)
from batchicl.app.summaries.summary import Summary
from batchicl.app.summaries.topics.clusters import Topic
from batchicl.task.spelling import shorten

# This many lines are enough for a year of months with eight classes, and the lines for no class and no answer.
SHOWN_ROWS = 120
# Each topic is shown with this many groups, which is two years of months.
SHOWN_GROUPS = 24
# Longer names are wrapped, and never cut, since two may begin alike.
NAME_WIDTH = 40
# A topic is shown with this many of its texts, each cut to so many characters.
SHOWN_TEXTS = 3
TEXT_WIDTH = 100


def as_text(summary: Summary) -> str:
    """Return a summary as it is printed."""
    paragraphs = [summary.findings(), _tabulate_shares(summary), summary.describe_changes()]
    for topic, series in zip(summary.unfamiliar, topic_series(summary), strict=True):
        paragraphs.append(_describe_topic(summary, topic, series))
    if summary.next_step:
        paragraphs.append(["Next:", *map(visible, summary.next_step.splitlines())])
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _tabulate_shares(summary: Summary) -> list[str]:
    classes = class_series(summary).values()
    if not classes:
        return []
    is_grouped, has_intervals = has_groups(summary), bool(summary.checks)
    places, omission = _choose_groups(summary, max(SHOWN_ROWS // len(classes), 1))
    rows = []
    for place in places:
        for series in classes:
            figure = series.figures[place]
            names = [name_group(figure.group), visible(series.name)] if is_grouped else [visible(series.name)]
            rows.append([textwrap.fill(name, NAME_WIDTH) for name in names] + figure_cells(figure, has_intervals))
    name_titles = ["group", "label"] if is_grouped else ["label"]
    titles = figure_titles(has_intervals)
    alignment = ["left"] * len(name_titles) + ["right"] * len(titles)
    return [tabulate(rows, name_titles + titles, disable_numparse=True, colalign=alignment), *omission]


def _choose_groups(summary: Summary, most: int) -> tuple[range, list[str]]:
    """Return the places of the groups to show, and a line on any others. Where there is an order, they are the last."""
    groups = list_groups(summary)
    if len(groups) <= most:
        return range(len(groups)), []
    omission = [f"... and {counted(len(groups) - most, 'other group')}, which a report has"]
    if summary.group_kind == "categories":
        return range(most), omission
    end = len(groups) - groups[-1].is_blank
    return range(end - most, end), omission


def _describe_topic(summary: Summary, topic: Topic, series: Series) -> list[str]:
    kind = "Topic" if summary.shares.empty else "New topic"
    details = [" ".join([describe_size(series, summary.rows), *map(visible, topic.reasons)])]
    details += [repr(shorten(text, TEXT_WIDTH)) for text in topic.typical[:SHOWN_TEXTS]]
    if has_groups(summary):
        places, omission = _choose_groups(summary, SHOWN_GROUPS)
        figures = [series.figures[place] for place in places]
        rows = [[visible(each.group.key), counted(each.count, "row"), percent(each.share)] for each in figures]
        table = tabulate(rows, tablefmt="plain", disable_numparse=True, colalign=["left", "right", "right"])
        details += [*table.splitlines(), *omission]
    return [f"{kind}: {visible(series.name)}", *(f"  {line}" for line in details)]
