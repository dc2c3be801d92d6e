"""`Student`, the entry point that needs no LM."""

import os
import sys
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from typing import Any, Self, cast

from batchicl.app.teaching.labelled_texts import LabelledTexts
from batchicl.app.teaching.student_predictor import StudentPredictor
from batchicl.options import DEFAULT_MODEL, LoadOptions
from batchicl.prediction.model import Model, Texts
from batchicl.saved import writing
from batchicl.saved.folder import SavedFolder, locate
from batchicl.task.task import Task
from batchicl.utils.feature_cache import FeatureCache
from batchicl.utils.progress import no_bars


class Student(Model):
    """A small model from `AutoBatchICL.distill` or `from_labels`. It answers with neither torch nor transformers."""

    @classmethod
    def from_labels(
        cls,
        texts: Texts,
        labels: Iterable[Any],
        *,
        base_model: str | os.PathLike[str] | Model = DEFAULT_MODEL,
        fine_tune: bool = True,
        progress: bool = True,
    ) -> Self:
        """Teach a student from up to a million labelled texts, whoever labelled them. No LM reads the texts.

        The order of the rows changes nothing. Copies of a text become one row, whose target is the mean of their
        labels. Making a student needs torch, though using one does not.

        Args:
            texts: The texts, in any form that `AutoBatchICL.fit` takes. At least 20 must differ.
            labels: Each text's label, or its list of labels. A row whose label is None is skipped.
            base_model: The LM whose tokenizer and input embeddings the student starts from: a Hub name, a folder, or a
                loaded `AutoBatchICL`.
            fine_tune: Whether to fine-tune the default encoder, which is slower, where a linear model is under 95%.
            progress: Whether to show progress bars, and to print the accuracy at the end.

        Returns:
            A `Student`. Its `agreement_` is its accuracy on held-out rows, against their labels.

        Example:
            >>> Student.from_labels(texts, labels, base_model=model).predict(["My card was declined."])
        """
        labelled = LabelledTexts.parse(texts, labels)
        teaching = import_module("batchicl.app.teaching.from_labels")  # it needs torch, which this module must not
        model = teaching.load_base_model(base_model, fine_tune, progress)
        with nullcontext() if progress else no_bars():
            student = cls(teaching.learn_labels(model, labelled, fine_tune, frees_lm=model is not base_model))
        student.predictor_.progress = progress
        if progress:
            print(student, file=sys.stderr)
        return student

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

        `include_examples` keeps a hash of each example and correction, by which those texts get their labels. It
        also keeps a hash of each labelled text that was learned from, so that `calibrate` can leave those texts out.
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
                "The hashes of the examples, corrections and labelled texts were not uploaded, so those texts are "
                "treated like any other. To keep the hashes, pass include_examples=True (--push-examples).",
                stacklevel=2,
            )
        return url

    @property
    def predictor_(self) -> StudentPredictor:
        """The predictor, which holds the student's tables and gives its answers."""
        return cast(StudentPredictor, super().predictor_)

    @property
    def agreement_(self) -> float:
        """The share of held-out texts on which the student gave their label, or else its teacher's answer."""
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
        sources = []
        if record.labelled_texts:
            sources.append(f"{record.labelled_texts:,} labelled texts")
        if record.teacher_answers:
            sources.append(f"{record.teacher_answers:,} of the LM's answers")
        return f"A {kind} student from {' and '.join(sources)}. {record.describe_figure()}"
