"""The thread that fits the model to the labels so far, chooses the next rows, and judges it."""

import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from batchicl.cli.labelling.labels_file import Record
from batchicl.cli.labelling.session import Session
from batchicl.data.labels_sheet import RANDOM
from batchicl.task.kinds import KINDS
from batchicl.task.options import TaskOptions
from batchicl.task.task import Task
from batchicl.task.template import as_given
from batchicl.utils.hashing import row_digest

if TYPE_CHECKING:
    from batchicl.learner import Learner
    from batchicl.lm_predictor import LMPredictor

ROWS_AHEAD, UNLABELLED_ROWS = 16, 48
# The sample to choose from grows by this much each round, so that the first guesses need not wait for all of it.
SAMPLE_STEP = 200


class BackgroundLearner(threading.Thread):
    def __init__(
        self, session: Session, model: str, options: Callable[[], dict[str, Any]], instruction: str | None
    ) -> None:
        super().__init__(daemon=True)
        self._session, self._model, self._options, self._instruction = session, model, options, instruction
        self._predictor: LMPredictor | None = None
        self._sample_rows = 0

    def run(self) -> None:
        from batchicl.learner import Learner  # here, so that the page does not wait for torch
        from batchicl.options import LoadOptions
        from batchicl.saved.source import Source

        session, learner, learned = self._session, None, -1
        while True:
            with session.lock:
                session.lock.wait_for(lambda learned=learned: session.version != learned)  # type: ignore[misc]
                learned, records = session.version, session.file.records
            try:
                learner = learner or Learner.load(Source.find(self._model, LoadOptions(**self._options())))
                self._learn(learner, records)
            except Exception as error:  # labelling can go on without a model
                session.status = f"The model has stopped, so rows come at random: {error}"
                if not isinstance(error, ValueError | OSError | MemoryError):
                    traceback.print_exc()

    def _learn(self, learner: "Learner", records: list[Record]) -> None:
        from batchicl import selection
        from batchicl.analysis.estimates import quality_of

        session, file, task = self._session, self._session.file, self._task(records)
        rows, texts = list(file.texts), list(file.texts.values())
        session.status = (
            "Choosing rows" if self._predictor else "Reading a sample of the file. You can go on labelling."
        )
        self._sample_rows = min(self._sample_rows + SAMPLE_STEP, selection.SAMPLE_ROWS)
        picks = selection.suggest(learner, texts, ROWS_AHEAD, task, list(map(file.text_of, records)), self._sample_rows)
        with session.lock:
            shown = {} if (row := session.current()) is None else {row: session.queue[row]}
            session.queue = shown | {rows[at]: is_random for at, is_random in picks} | shown
            ahead = list(session.queue)
        if task is None:
            session.status, session.quality = "The model starts to learn once there are two classes.", {}
            return
        session.status = f"Learning from {len(task)} labels"
        predictor = self._predictor = learner.fit(task, earlier=self._predictor)
        table, names = predictor.predict([file.texts[row] for row in ahead]), task.class_array().tolist()
        guesses = (
            table.spans
            if table.spans is not None
            else [dict(zip(names, row.tolist(), strict=True)) for row in np.nan_to_num(table.probabilities)]
        )
        session.guesses = dict(zip(ahead, guesses, strict=True))
        found = quality_of(learner, predictor, texts[-UNLABELLED_ROWS:])
        if found.rows:
            session.quality = {
                name: getattr(found, name)
                for name in ("measure", "accuracy", "interval", "rows", "gain", "is_too_early")
            }
        session.status = f"Learned from {len(task)} labels"

    def _task(self, records: list[Record]) -> Task | None:
        file, kind = self._session.file, KINDS[self._session.kind]
        records = [record for record in records if record["label"] is not None]
        texts, labels = list(map(file.text_of, records)), [kind.kept_form(record["label"]) for record in records]
        if len({name for label in labels for name in kind.names_in(label)}) < 2 - kind.has_spans:
            return None
        prior: Any = "balanced" if kind.single_label else None  # picked rows say nothing of the shares
        task = Task(
            [as_given(file.fields, text) for text in texts],
            labels,
            TaskOptions(kind.name, self._instruction),
            prior=prior,
            new_classes=None,
        )
        return task.with_picked(
            {row_digest(text) for text, record in zip(texts, records, strict=True) if not record[RANDOM]}
        )
