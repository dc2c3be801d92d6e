"""The LM's answers, kept on disk so that interrupted work resumes with no pass repeated."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from batchicl.prediction.predictions import Predictions
from batchicl.prediction.predictor import Predictor
from batchicl.task.template import Fields
from batchicl.utils.disk_cache import DiskCache
from batchicl.utils.files import writing
from batchicl.utils.hashing import digest_of
from batchicl.utils.progress import progress_bar

BATCH_TEXTS = 50


class Teacher:
    """`identity` is all that the predictor's answers depend on. The file has their hashes, and no text."""

    def __init__(self, predictor: Predictor, identity: Any, cache: DiskCache) -> None:
        self.predictor = predictor
        self.asked: set[Fields] = set()
        """In this run, so the same whatever was on disk."""
        folder = cache.open_folder("answers")
        self._path = folder and folder / f"{digest_of(identity, repr(predictor.task.classes))}.jsonl"
        self._rows: dict[str, list[float]] = {}  # the probabilities, the scope and the seconds
        for line in self._path.read_bytes().splitlines() if self._path and self._path.exists() else ():
            with suppress(ValueError):  # a kill tore it
                self._rows |= json.loads(line)

    @property
    def seconds_per_text(self) -> float:
        return float(np.mean([row[-1] for row in self._rows.values()] or [0]))

    def __call__(self, texts: Sequence[Fields]) -> Predictions:
        """A text that the LM cannot read has NaN."""
        predictor, keys = self.predictor, list(map(digest_of, texts))
        missing = list({key: text for key, text in zip(keys, texts, strict=True) if key not in self._rows}.items())
        with progress_bar(len(missing), "Asking the LM", "text", enabled=predictor.progress) as bar:
            for batch in (dict(missing[at : at + BATCH_TEXTS]) for at in range(0, len(missing), BATCH_TEXTS)):
                start, table = time.perf_counter(), predictor.predict(list(batch.values()), scope=True)
                seconds = np.full(len(batch), (time.perf_counter() - start) / len(batch))
                assert table.scope is not None
                rows = dict(
                    zip(batch, np.column_stack([table.probabilities, table.scope, seconds]).tolist(), strict=True)
                )
                if self._path:  # a text that failed, as for lack of memory, may not fail next time
                    answered = {key: row for key, row in rows.items() if not np.isnan(row).any()}
                    with writing(self._path), self._path.open("a") as file:
                        file.write("\n" + json.dumps(answered))  # the break comes first, to end any torn line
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
