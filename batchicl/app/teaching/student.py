"""`Student`, the entry point that needs no LM."""

import os
import warnings
from functools import partial
from typing import Self, cast

from batchicl.app.teaching.student_predictor import StudentPredictor
from batchicl.options import LoadOptions
from batchicl.prediction.model import Model
from batchicl.saved import writing
from batchicl.saved.folder import SavedFolder, locate
from batchicl.task.task import Task
from batchicl.utils.feature_cache import FeatureCache


class Student(Model):
    """A small model that `AutoBatchICL.distill` has taught. It needs neither torch nor transformers."""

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
        saved = SavedFolder.find(locate(name, options))
        if not (saved and saved.is_student):
            raise ValueError(f"{name} is not a student. Load it with AutoBatchICL, and call distill.")
        return cls(StudentPredictor.load(saved))

    def save_pretrained(self, folder: str | os.PathLike[str], *, include_examples: bool = True) -> None:
        """Save the student, with no text in its files. An earlier student in the folder is replaced.

        `include_examples` keeps a hash of each example and correction, by which those texts get their labels.
        """
        writing.save(folder, partial(self.predictor_.write, include_examples=include_examples))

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
        write = partial(self.predictor_.write, include_examples=include_examples)
        url = writing.push(repo_id, write, private, token, commit_message)
        if not include_examples:
            warnings.warn(
                "The hashes of the examples and corrections were not uploaded, so those texts are answered like any "
                "other. To keep their labels, pass include_examples=True (--push-examples).",
                stacklevel=2,
            )
        return url

    @property
    def predictor_(self) -> StudentPredictor:
        """The predictor, which holds the student's tables and gives its answers."""
        return cast(StudentPredictor, super().predictor_)

    @property
    def agreement_(self) -> float:
        """The share of held-out texts on which the student gave its teacher's answer."""
        return self.predictor_.record.agreement

    def fit_task(self, task: Task, cache: FeatureCache | None = None) -> Self:
        """Take on a task's corrections and prior, and return this student.

        Corrections change no table, so the threshold for abstaining is kept unless the prior changes.
        """
        earlier = self.predictor_
        self._predictor = earlier.refit(task)
        if task.prior == earlier.task.prior:
            self.set_calibration(earlier.calibration)
        return self

    def __repr__(self) -> str:
        record = self.predictor_.record
        kind = "fine-tuned" if record.encoder_share else "linear"
        return (
            f"A {kind} student from {record.teacher_answers:,} of the LM's answers. It agrees with the LM on "
            f"{record.agreement:.1%} of {record.held_out:,} held-out texts."
        )
