"""`Student`, the entry point that needs no LM."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from batchicl.format.folder import Found
from batchicl.options import LoadOptions
from batchicl.prediction.calibration import CalibrationSet
from batchicl.prediction.predictions import Predictions
from batchicl.saved import writing
from batchicl.student.predictor import StudentPredictor
from batchicl.task.inputs import warn_of_errors

Texts = Iterable[str | Mapping[str, Any] | Sequence[str]]


class Student:
    """A small model that `AutoBatchICL.distill` has taught. It needs neither torch nor transformers."""

    def __init__(self, predictor: StudentPredictor) -> None:
        self.predictor = predictor

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        subfolder: str | None = None,
        local_files_only: bool = False,
    ) -> Self:
        """Load a saved student from a folder or the Hub. The keywords are those of `AutoBatchICL.from_pretrained`."""
        options = LoadOptions(
            revision=revision, token=token, cache_dir=cache_dir, subfolder=subfolder, local_files_only=local_files_only
        )
        return cls(StudentPredictor.load(Found.at(name, options)))

    def save_pretrained(self, folder: str | os.PathLike[str], *, include_examples: bool = True) -> None:
        """Save it, with no text in its files. An earlier student in the folder is replaced.

        `include_examples` keeps a hash of each example and correction, by which those texts get their labels.
        """
        writing.save(folder, partial(self.predictor.write, include_examples=include_examples))

    def push_to_hub(
        self,
        repo_id: str,
        *,
        include_examples: bool = False,
        private: bool | None = None,
        token: str | bool | None = None,
        commit_message: str = "Upload a batchicl student",
    ) -> str:
        """Upload what `save_pretrained` writes, and return the commit's URL. A public repo needs `private=False`."""
        write = partial(self.predictor.write, include_examples=include_examples)
        url = writing.push(repo_id, write, private, token, commit_message, is_personal=True)
        if not include_examples:
            warnings.warn(
                "The hashes of the examples and corrections were not uploaded, so those texts are answered like any "
                "other. To keep their labels, pass include_examples=True (--push-examples).",
                stacklevel=2,
            )
        return url

    @property
    def classes_(self) -> np.ndarray:
        """The teacher's."""
        return self.predictor.task.class_array()

    @property
    def agreement_(self) -> float:
        """The share of held-out texts on which it gave its teacher's answer."""
        return self.predictor.record.agreement

    def predict(self, texts: Texts, *, abstain: bool = False) -> Any:
        """As `AutoBatchICL.predict`."""
        return self._predictions(texts, abstain=abstain).labels(self.classes_)

    def predict_proba(self, texts: Texts) -> np.ndarray:
        """As `AutoBatchICL.predict_proba`."""
        return self._predictions(texts).probabilities

    def in_scope(self, texts: Texts) -> np.ndarray:
        """As `AutoBatchICL.in_scope`."""
        return np.asarray(self._predictions(texts, scope=True).scope)

    def calibrate(self, texts: Texts, labels: Iterable[Any], precision: float = 0.95) -> float:
        """As `AutoBatchICL.calibrate`. A save keeps the threshold, and not the rows."""
        predictor, trained = self.predictor, self.predictor.trained_rows
        predictor = predictor.with_calibration(
            CalibrationSet.read(predictor.task, texts, labels, precision, trained), trained
        )
        threshold = predictor.abstention_threshold()
        assert threshold is not None
        self.predictor = predictor
        return threshold.answered

    def add_examples(self, texts: Texts, labels: Iterable[Any]) -> Self:
        """Correct the answers to exactly these texts. To learn from them, add them to the teacher and distill."""
        self.predictor = self.predictor.with_task(self.predictor.task.corrected(texts, labels, ()))
        return self

    def __repr__(self) -> str:
        record = self.predictor.record
        kind = "fine-tuned" if record.encoder_share else "linear"
        return (
            f"A {kind} student from {record.teacher_answers:,} of the LM's answers. It agrees with the LM on "
            f"{record.agreement:.1%} of {record.held_out:,} held-out texts."
        )

    def _predictions(self, texts: Texts, **wanted: Any) -> Predictions:
        predictions = self.predictor.predict(texts, **wanted)
        warn_of_errors(predictions.errors, len(predictions))
        return predictions
