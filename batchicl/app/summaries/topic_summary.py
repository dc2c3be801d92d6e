"""The summary of a file for which there are no classes yet: its rows are divided into topics."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from batchicl.app.summaries.grouping.groups import Groups
from batchicl.app.summaries.summary import Summary
from batchicl.app.summaries.tables import Rows, check_has_texts, count_by_group, note_empty_rows, tabulate_groups
from batchicl.app.summaries.topics import clusters

if TYPE_CHECKING:
    from batchicl.lm_model import LMModel


def summarise_topics(model: "LMModel", rows: Rows, groups: Groups) -> Summary:
    """Divide the rows into topics by the latents of a model's LM. The model needs no examples."""
    from batchicl.app.common import sample_latents  # which needs torch

    check_has_texts(rows)
    topics = clusters.discover(list(rows()), partial(sample_latents.embed, model))
    in_topics = [row for topic in topics for row in topic.rows]
    sizes = np.bincount(groups.members[in_topics], minlength=len(groups.names))
    return Summary(
        shares=pd.DataFrame(columns=["label", "count", "share", "low", "high"]),
        changes=pd.DataFrame(),
        unfamiliar=[count_by_group(topic, groups, sizes) for topic in topics],
        rows=len(in_topics),
        notes=note_empty_rows(len(groups.members) - len(in_topics)),
        groups=tabulate_groups(groups, sizes, checks=np.zeros_like(sizes)),
        group_kind=groups.kind,
    )
