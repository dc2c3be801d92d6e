"""The LM's answers, kept on disk so that interrupted work resumes with no pass repeated."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from batchicl.prediction.predictions import Predictions
from batchicl.task.kinds import LABELLING
from batchicl.task.template import Fields
from batchicl.utils.hashing import digest_of
from batchicl.utils.log import Log
from batchicl.utils.progress import progress_bar

if TYPE_CHECKING:
    from batchicl.lm_model import LMModel

BATCH_TEXTS = 50


class Teacher:
    """The file is for all that the predictor's answers depend on. It has their hashes, and no text."""

    def __init__(self, model: "LMModel") -> None:
        self.model = model
        self.predictor = predictor = model.require(*LABELLING).predictor_
        self.asked: set[Fields] = set()
        """In this run, so the same whatever was on disk."""
        folder = model.disk_cache.open_folder("answers")
        identity = predictor.identity(), predictor.choices
        self._log = folder and Log(folder / f"{digest_of(identity, repr(predictor.task.classes))}.jsonl")
        # For each text: the probabilities, the scope and the seconds.
        self._rows: dict[str, list[float]] = {key: row for rows in self._log or () for key, row in rows.items()}

    @property
    def seconds_per_text(self) -> float:
        return float(np.mean([row[-1] for row in self._rows.values()] or [0]))

    def __call__(self, texts: Sequence[Fields]) -> Predictions:
        """A text that the LM cannot read has NaN."""
        predictor = self.predictor
        keys = list(map(digest_of, texts))
        missing = list({key: text for key, text in zip(keys, texts, strict=True) if key not in self._rows}.items())
        with progress_bar(len(missing), "Asking the LM", "text", enabled=predictor.progress) as bar:
            for batch in (dict(missing[at : at + BATCH_TEXTS]) for at in range(0, len(missing), BATCH_TEXTS)):
                start = time.perf_counter()
                table = predictor.predict(list(batch.values()), scope=True)
                seconds = np.full(len(batch), (time.perf_counter() - start) / len(batch))
                assert table.scope is not None
                rows = dict(
                    zip(batch, np.column_stack([table.probabilities, table.scope, seconds]).tolist(), strict=True)
                )
                if self._log:  # a text that failed, as for lack of memory, may not fail next time
                    self._log.append({key: row for key, row in rows.items() if not np.isnan(row).any()})
                self._rows |= rows
                bar.update(len(batch))
        self.asked.update(texts)
        found = np.array([self._rows[key] for key in keys]).reshape(len(keys), len(predictor.task.classes) + 2)
        return Predictions(
            found[:, :-2], predictor.label_threshold if predictor.task.kind.multilabel else None, found[:, -2]
        )


def agrees(first: Predictions, second: Predictions) -> np.ndarray:
    """[texts] Boolean. A text with no answer agrees with nothing."""
    return (first.chosen == second.chosen).all(1) & ~np.isnan(first.probabilities + second.probabilities).any(1)
