"""The parts that a summary of classes and a summary of topics both need."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from batchicl.app.summaries.grouping.groups import Groups
from batchicl.app.summaries.topics.clusters import Topic
from batchicl.task.markup import without_markup
from batchicl.task.template import Fields

Rows = Callable[[], Iterable[Fields]]
"""A function that streams a file's texts anew at each call, so that they need not fit in memory."""


def check_has_texts(rows: Rows) -> None:
    """Refuse rows that are all blank, or hold only markup."""
    if not any(value.strip() for text in rows() for value in without_markup(text)):
        raise ValueError("There are no texts.")


def tabulate_groups(groups: Groups, sizes: np.ndarray, checks: np.ndarray) -> pd.DataFrame:
    """Return the table for `Summary.groups`. `sizes` and `checks` [groups] count the rows and the checked rows."""
    names = pd.Series(groups.names, dtype=object)
    return pd.DataFrame({"group": names, "rows": sizes.astype(int), "checks": checks.astype(int)})


def count_by_group(topic: Topic, groups: Groups, sizes: np.ndarray) -> Topic:
    """Return the topic with its count and its share of each group. `sizes` [groups] counts the groups' rows."""
    if groups.names == [None]:
        return topic
    counts = np.bincount(groups.members[topic.rows], minlength=len(groups.names))
    shares = counts / sizes.clip(1)
    return replace(
        topic,
        by_group={name: int(count) for name, count in zip(groups.names, counts, strict=True) if count},
        shares=dict(zip(groups.names, shares.tolist(), strict=True)),
    )


def note_empty_rows(count: int) -> list[str]:
    """Return a note that so many rows have no text, or no note if there are none."""
    return [f"Rows with no text are left out: {count:,}."] if count else []
