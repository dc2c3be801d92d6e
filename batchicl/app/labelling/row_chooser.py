"""The one way in which Python, the page and the commands ask a model which rows to label next."""

from collections.abc import Collection, Sequence

import numpy as np

from batchicl.app.common import sample_latents
from batchicl.app.labelling import search, selection
from batchicl.app.labelling.selection import Suggestion
from batchicl.app.summaries.topics import new_topics
from batchicl.app.summaries.topics.clusters import Topic
from batchicl.lm_model import LMModel
from batchicl.task.kinds import LABELLING
from batchicl.task.task import Task
from batchicl.task.template import Fields

# More picks at a time would not fit in the sample of `selection`, or in the shortlist of `search`.
MAX_COUNT = min(selection.MAX_ROWS // 2, search.MAX_CANDIDATES // search.ROWS_PER_PICK)


class RowChooser:
    """A chooser picks rows with a model's LM. The labels so far are passed in as a task, so a file may keep them."""

    def __init__(self, model: LMModel) -> None:
        self._model = model

    def choose_rows(
        self,
        texts: Sequence[Fields],
        count: int,
        task: Task | None,
        skipped: Collection[Fields] = (),
        sample_rows: int = selection.SAMPLE_ROWS,
        topics: Sequence[Topic] = (),
    ) -> list[Suggestion]:
        """Choose rows that cover the texts or are in doubt, and some at random. Rows of the `topics` come first."""
        _check_count(count)
        return selection.suggest(self._model, texts, count, task, skipped, sample_rows, topics)

    def find_new_topics(
        self, texts: Sequence[Fields], task: Task | None, skipped: Collection[Fields] = ()
    ) -> list[Topic]:
        """Find the topics that no class fits, for `choose_rows`, if the task's examples are from another file."""
        if task is None or not selection.is_new_file(texts, task, skipped):
            return []
        model = self._model
        if not (model.is_fitted and model.predictor_.task is task):
            model = model.with_aggregator(model.aggregator).fit_task(task)  # a copy, so the caller's stays as it is
        return new_topics.search_texts(model.predictor_, texts, selection.TOPIC_ROWS)

    def search_rows(
        self, texts: Sequence[Fields], label: object, count: int, skipped: Collection[Fields] = ()
    ) -> list[Suggestion]:
        """Choose the rows that are likeliest to have a label, by the fitted model. None is drawn at random."""
        model = self._model.require(*LABELLING)
        _check_count(count)
        rows = search.search(model, texts, label, count, skipped)
        return [Suggestion(row, is_random=False) for row in rows]

    def embed_sample(self, texts: Sequence[Fields]) -> np.ndarray:
        """Return embeddings [texts, width] in which to look for topics. This needs no fit."""
        return sample_latents.embed(self._model, texts)


def _check_count(count: int) -> None:
    if not 0 < count <= MAX_COUNT:
        raise ValueError(f"From 1 to {MAX_COUNT:,} rows can be suggested at a time, not {count}.")
