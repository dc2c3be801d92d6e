"""What `summarise` finds. The modules in `report` show it as text, as a page and as a sheet."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pandas as pd

from batchicl.app.summaries.topics.clusters import Topic

# The label of the line for the rows that the model did not answer.
NO_ANSWER = "(no answer)"
GROUP_COLUMNS = ["group", "rows", "checks"]
CHANGE_COLUMNS = ["before", "group", "label", "change", "low", "high", "is_real"]
TREND_COLUMNS = ["kind", *CHANGE_COLUMNS]


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """What `summarise` finds. It prints as a table."""

    shares: pd.DataFrame
    """`label`; the `count` of the model's answers; and as fractions, `share` and its 90% interval, `low` to `high`.
    With `by`, `group` too. Without checks, the share is the count's, and the interval NaN. None is no class.
    "(no answer)" is the rows that the model did not answer. Checks share them out among the classes, and that line
    then has only a count."""
    changes: pd.DataFrame
    """From the group `before` to the next `group`: each `label`'s `change`, `low` and `high`. Of those marked
    `is_real`, about one in ten at most is chance. Without checks, `is_real` is NA."""
    unfamiliar: list[Topic]
    """Topics that no class fits, or with no labels, all the topics. Each has `rows`, `size`, `typical` and `words`;
    its counts `by_group` and its `shares` of the groups; and the `reasons` why it is thought new."""
    rows: int
    checks: int = 0
    accuracy: tuple[float, float, float] | None = None
    """The model's in the groups that have checks, with its 90% interval."""
    more_checks: int = 0
    """About how many would halve the widest interval."""
    notes: list[str] = field(default_factory=list)
    source: str = "the texts"
    next_step: str | None = None
    """One whole shell command on each line. A command fills in this and `source`."""
    groups: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=GROUP_COLUMNS))
    """Each `group`, with its `rows` and `checks`. Without `by`, the one group is None."""
    group_kind: Literal["dates", "sequence", "categories"] = "categories"
    """A sequence has an order but no calendar, as several files have."""
    trends: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=TREND_COLUMNS))
    """As `changes`, over three or more ordered groups. The `kind` is "trend", the rise of a fitted straight line from
    the first group to the last, or "first to last"."""

    # The modules that show a summary import this one, so the methods import them when they are called.

    def findings(self) -> list[str]:
        from batchicl.app.summaries.report.wording import describe_basis, describe_quality

        return describe_basis(self) + describe_quality(self)

    def describe_changes(self) -> list[str]:
        from batchicl.app.summaries.report.changes import describe_changes

        changes, remarks = describe_changes(self)
        return [f"{change.name} {change.predicate}" for change in changes] + remarks

    def __repr__(self) -> str:
        from batchicl.app.summaries.report.text import as_text

        return as_text(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page, or the table, by the ending of the name: .html, or such as .csv or .xlsx."""
        from batchicl.app.summaries.report.saving import write_report

        write_report(self, Path(path))
