"""A summary's figures, arranged for showing: each class or topic as a series over the groups."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from batchicl.app.summaries.changes import is_stub
from batchicl.app.summaries.grouping.groups import BLANK
from batchicl.app.summaries.summary import NO_ANSWER, Summary
from batchicl.app.summaries.topics.clusters import Topic

NO_CLASS = "(no class)"


@dataclass(frozen=True)
class Group:
    """One group of rows. Without `by` there is only one, and its `key` is None."""

    key: Any
    rows: int | None = None
    checks: int | None = None
    is_unchecked: bool = False
    """Whether other groups have checks and this one has none."""
    is_stub: bool = False
    """Whether it has so few rows, beside the others, that its shares say little."""

    @property
    def is_blank(self) -> bool:
        """Whether this is the group of the rows that have no value."""
        return self.key == BLANK


@dataclass(frozen=True)
class Figure:
    """How much of one group a class or a topic is. What is unknown is NaN."""

    group: Group
    count: int
    share: float
    low: float = math.nan
    high: float = math.nan

    @property
    def has_interval(self) -> bool:
        """Whether the share has an interval, which needs checks."""
        return not math.isnan(self.low)


@dataclass(frozen=True)
class Series:
    """A class or a topic, with its figure for each group, in the groups' order."""

    name: str
    figures: list[Figure]

    @property
    def has_shares(self) -> bool:
        """Whether any group has a share.

        That is false for unanswered rows that the checks have shared out among the classes.
        """
        return not all(math.isnan(figure.share) for figure in self.figures)


def as_key(value: Any) -> Any:
    """Restore the None of a label or a group, which pandas turns into NaN in a column of strings."""
    return None if pd.isna(value) is True else value


def has_groups(summary: Summary) -> bool:
    """Tell whether a summary's rows are divided into groups."""
    return any(group.key is not None for group in list_groups(summary))


def list_groups(summary: Summary) -> list[Group]:
    """Return a summary's groups, in their order."""
    if summary.groups.empty:
        keys = summary.shares.get("group", [None])
        return [Group(key) for key in dict.fromkeys(keys)]
    usual_rows = summary.groups["rows"].median()
    return [
        Group(
            as_key(row["group"]),
            int(row["rows"]),
            int(row["checks"]),
            is_unchecked=bool(summary.checks and row["rows"] and not row["checks"]),
            is_stub=is_stub(row["rows"], usual_rows),
        )
        for row in summary.groups.to_dict("records")
    ]


def class_series(summary: Summary) -> dict[Any, Series]:
    """Map each label to its series. Lines for no class and no answer are left out where they hold nothing."""
    groups = {group.key: group for group in list_groups(summary)}
    found: dict[Any, Series] = {}
    for row in summary.shares.to_dict("records"):
        label, group = as_key(row["label"]), groups[as_key(row.get("group"))]
        series = found.setdefault(label, Series(NO_CLASS if label is None else str(label), []))
        series.figures.append(Figure(group, int(row["count"]), row["share"], row["low"], row["high"]))
    for label in (None, NO_ANSWER):
        if label in found and not any(figure.count or figure.share > 0 for figure in found[label].figures):
            del found[label]
    return found


def topic_series(summary: Summary) -> list[Series]:
    """Return a series for each of `summary.unfamiliar`, named by its words."""
    groups = list_groups(summary)
    return [
        Series(", ".join(topic.words) or f"topic {number}", [_topic_figure(summary, topic, group) for group in groups])
        for number, topic in enumerate(summary.unfamiliar, 1)
    ]


def _topic_figure(summary: Summary, topic: Topic, group: Group) -> Figure:
    if group.key is None:
        return Figure(group, topic.size, topic.size / summary.rows)
    count = topic.by_group.get(group.key, 0)
    counted_share = count / group.rows if group.rows else math.nan
    return Figure(group, count, topic.shares.get(group.key, counted_share))
