"""The thread that fits the model to the labels so far, chooses the next rows, and judges it."""

import threading
import traceback
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from batchicl.cli.labelling.labels_file import Record
from batchicl.cli.labelling.session import Session

ROWS_AHEAD, UNLABELLED_ROWS = 16, 48
# The sample to choose from grows by this much each round, so that the first guesses need not wait for all of it.
SAMPLE_STEP = 200


class BackgroundLearner(threading.Thread):
    def __init__(self, session: Session, load_model: Callable[[], Any], instruction: str | None) -> None:
        """The model is loaded in the thread, so that the page does not wait for torch."""
        super().__init__(daemon=True)
        self._session = session
        self._load_model = cache(load_model)
        self._instruction = instruction
        self._sample_rows = 0

    def run(self) -> None:
        session = self._session
        learned = -1
        while True:
            with session.lock:
                session.lock.wait_for(lambda learned=learned: session.version != learned)  # type: ignore[misc]
                learned = session.version
                records = session.file.records
            try:
                self._learn(self._load_model(), records)
            except Exception as error:  # labelling can go on without a model
                session.status = f"The model has stopped, so rows come at random: {error}"
                if not isinstance(error, ValueError | OSError | MemoryError):
                    traceback.print_exc()

    def _learn(self, model: Any, records: list[Record]) -> None:
        from batchicl import analysis, selection

        session = self._session
        file = self._session.file
        with warnings.catch_warnings(action="ignore"):  # each would be given again at every answer
            task = file.read_task(self._instruction)
        rows = list(file.texts)
        texts = list(file.texts.values())
        session.status = (
            "Choosing rows" if self._sample_rows else "Reading a sample of the file. You can go on labelling."
        )
        self._sample_rows = min(self._sample_rows + SAMPLE_STEP, selection.SAMPLE_ROWS)
        picks = model.choose_rows(texts, ROWS_AHEAD, task, list(map(file.text_of, records)), self._sample_rows)
        with session.lock:
            shown = {} if (row := session.current()) is None else {row: session.queue[row]}
            session.queue = shown | {rows[at]: is_random for at, is_random in picks} | shown
            ahead = list(session.queue)
        if task is None:
            session.status = "The model starts to learn once there are two classes."
            session.quality = {}
            return
        session.status = f"Learning from {len(task)} labels"
        # Picked rows say nothing of the classes' shares.
        predictor = model.fit_task(task.with_traffic(prior="balanced" if task.kind.single_label else None)).predictor_
        table = predictor.predict([file.texts[row] for row in ahead])
        names = task.class_array().tolist()
        guesses = (
            table.spans
            if table.spans is not None
            else [dict(zip(names, row.tolist(), strict=True)) for row in np.nan_to_num(table.probabilities)]
        )
        session.guesses = dict(zip(ahead, guesses, strict=True))
        found = analysis.quality(model, texts[-UNLABELLED_ROWS:])
        if found.rows:
            session.quality = {
                name: getattr(found, name)
                for name in ("measure", "accuracy", "interval", "rows", "gain", "is_too_early")
            }
        session.status = f"Learned from {len(task)} labels"
