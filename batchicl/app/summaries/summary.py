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
    """A table with each `label`, the `count` of the model's answers, and as fractions, its `share` and the 90% interval
    from `low` to `high`. With `by`, it also has `group`. Without checks, the share is the count's, and the interval is
    NaN. The label None is no class, and "(no answer)" is the rows that the model did not answer. Checks share those
    out among the classes, and their line then has only a count."""
    changes: pd.DataFrame
    """A table of each `label`'s `change` from the group `before` to the next `group`, with `low` and `high`. Of those
    marked `is_real`, about one in ten at most is chance. Without checks, `is_real` is NA."""
    unfamiliar: list[Topic]
    """Topics that no class fits, or with no labels, all the topics. Each has `rows`, `size`, `typical` and `words`;
    its counts `by_group` and its `shares` of the groups; and the `reasons` why it is thought new."""
    rows: int
    """The number of rows that were counted."""
    checks: int = 0
    """The number of checks that the shares rest on."""
    accuracy: tuple[float, float, float] | None = None
    """The model's accuracy in the groups that have checks, with its 90% interval."""
    more_checks: int = 0
    """About how many more checks would halve the widest interval."""
    notes: list[str] = field(default_factory=list)
    source: str = "the texts"
    next_step: str | None = None
    """What to run next, with one whole shell command on each line. A command fills in this and `source`."""
    groups: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=GROUP_COLUMNS))
    """A table of each `group`, with its `rows` and `checks`. Without `by`, the one group is None."""
    group_kind: Literal["dates", "sequence", "categories"] = "categories"
    """The kind of the groups. A sequence has an order but no calendar, as several files have."""
    trends: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=TREND_COLUMNS))
    """A table like `changes`, over three or more ordered groups. The `kind` is "trend", the rise of a fitted straight
    line from the first group to the last, or "first to last"."""

    # The modules that show a summary import this one, so the methods import them when they are called.

    def findings(self) -> list[str]:
        """Return sentences on what the figures rest on, and on how good the model is."""
        from batchicl.app.summaries.report.wording import describe_basis, describe_quality

        return describe_basis(self) + describe_quality(self)

    def describe_changes(self) -> list[str]:
        """Return a sentence for each of the clearest changes between groups, and then any remarks on them."""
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
