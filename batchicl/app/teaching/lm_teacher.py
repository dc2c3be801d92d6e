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

# Answers are written to disk after this many texts, which is the most that an interruption loses. It is a rough choice.
BATCH_TEXTS = 50


class LMTeacher:
    """A teacher asks a fitted model about texts, and keeps the answers in the disk cache.

    The cache's file is named by all that the model's answers depend on. It holds the texts' hashes, and no text.
    """

    def __init__(self, model: "LMModel") -> None:
        self.model = model
        self.predictor = predictor = model.require(*LABELLING).predictor_
        self.asked: set[Fields] = set()
        """The texts that were asked about in this run, whether or not their answers were on disk already."""
        folder = model.disk_cache.open_folder("answers")
        identity = predictor.identity(), predictor.choices
        self._log = folder and Log(folder / f"{digest_of(identity, repr(predictor.task.classes))}.jsonl")
        # Each text's hash maps to its probabilities, then its scope, and last the seconds that the answer took.
        self._rows: dict[str, list[float]] = {}
        for rows in self._log or ():
            self._rows.update(rows)

    @property
    def seconds_per_text(self) -> float:
        """The mean time that the LM took for an answer, or 0 if it has given none."""
        seconds = [row[-1] for row in self._rows.values()]
        return float(np.mean(seconds)) if seconds else 0.0

    def __call__(self, texts: Sequence[Fields]) -> Predictions:
        """Return the LM's answers for the texts. A text that the LM cannot read has NaN."""
        predictor = self.predictor
        keys = list(map(digest_of, texts))
        missing = list({key: text for key, text in zip(keys, texts, strict=True) if key not in self._rows}.items())
        with progress_bar(len(missing), "Asking the LM", "text", enabled=predictor.progress) as bar:
            for start in range(0, len(missing), BATCH_TEXTS):
                batch = dict(missing[start : start + BATCH_TEXTS])
                self._ask(batch)
                bar.update(len(batch))
        self.asked.update(texts)

        width = len(predictor.task.classes) + 2
        rows = np.array([self._rows[key] for key in keys]).reshape(len(keys), width)
        probabilities, scope = rows[:, :-2], rows[:, -2]
        threshold = predictor.label_threshold if predictor.task.kind.multilabel else None
        return Predictions(probabilities, threshold, scope)

    def _ask(self, batch: dict[str, Fields]) -> None:
        """Ask the LM about some texts, which are given by their hashes, and keep the answers."""
        start = time.perf_counter()
        table = self.predictor.predict(list(batch.values()), scope=True)
        seconds = np.full(len(batch), (time.perf_counter() - start) / len(batch))
        assert table.scope is not None
        values = np.column_stack([table.probabilities, table.scope, seconds])
        rows = dict(zip(batch, values.tolist(), strict=True))
        if self._log:  # a text that failed, as for lack of memory, may not fail next time
            self._log.append({key: row for key, row in rows.items() if not np.isnan(row).any()})
        self._rows |= rows


def agrees(first: Predictions, second: Predictions) -> np.ndarray:
    """Mark the texts [texts] that have the same labels in both tables. A text with no answer agrees with nothing."""
    is_same = (first.chosen == second.chosen).all(1)
    lacks_answer = np.isnan(first.probabilities + second.probabilities).any(1)
    return is_same & ~lacks_answer
