"""`Student`, the entry point that needs no LM, with its predictor and its files."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from safetensors.numpy import save
from tokenizers import Tokenizer

from batchicl.app.teaching.encoder import EncoderModel
from batchicl.app.teaching.linear import LinearModel
from batchicl.options import LoadOptions
from batchicl.prediction.calibration import AbstentionThreshold, CalibrationSet
from batchicl.prediction.model import Model
from batchicl.prediction.passages import PassageSelector
from batchicl.prediction.predictions import Scores
from batchicl.prediction.predictor import Predictor, Request
from batchicl.prediction.rules import ExactMatches
from batchicl.prediction.splitting import Splitter
from batchicl.saved import writing
from batchicl.saved.folder import ENCODER_TOKENIZER, STUDENT, STUDENT_ENCODER, STUDENT_TOKENIZER, SavedFolder, locate
from batchicl.saved.migrate import migrate_tables
from batchicl.saved.schema import PrecisionTargetRecord, StudentRecord
from batchicl.task.inputs import format_list
from batchicl.task.languages import LanguageWatch
from batchicl.task.non_answers import NonAnswer, forms_among
from batchicl.task.prior import stated_shares
from batchicl.task.spec import TaskSpec
from batchicl.task.task import Task
from batchicl.task.template import Fields, default_template
from batchicl.utils.hashing import ROW_DIGITS, digest_of, row_digest
from batchicl.utils.location import ModelRecord


class StudentPredictor(Predictor):
    """The `task` has no examples but corrections. Those hold for their exact texts, and change no table."""

    def __init__(
        self,
        model: LinearModel,
        record: StudentRecord,
        task: Task,
        base_model: ModelRecord,
        encoder: EncoderModel | None = None,
    ) -> None:
        super().__init__(task, passages=False)
        self.model = model
        self.base_model = base_model
        self.label_threshold = record.label_threshold
        self.encoder = encoder
        self.record = record
        corrections = task.as_shown.texts
        self._matches = record.exact_matches | dict(zip(map(match_key, corrections), task.members, strict=True))
        # Without the notes of `with_notes_from`, it cannot know that "no" has no class, or what language is new.
        taught = NonAnswer(int(model.arrays.get("non_answers", [NonAnswer.EMPTY.value])[0]))
        self.non_answers = taught & ~forms_among(compress(corrections, task.members))
        self.languages = LanguageWatch(bytes(model.arrays.get("languages", b"")).decode().split)
        self.passages = PassageSelector([], Splitter(tuple(record.usual_lengths)))
        self.exact_matches = ExactMatches(self._matches.items(), match_key)
        self.trained_rows = frozenset([*record.trained_rows, *map(row_digest, task.texts)])
        if target := record.precision_target:
            # The threshold was set under the teacher's prior.
            threshold = AbstentionThreshold(**target.model_dump()) if task.prior is None else None
            self.calibration = CalibrationSet(target.precision, threshold=threshold)

    @classmethod
    def load(cls, saved: SavedFolder) -> "StudentPredictor":
        assert saved.config.student and saved.task is not None
        tokenizer = Tokenizer.from_buffer(saved.content(STUDENT_TOKENIZER))
        model = LinearModel(migrate_tables(saved.tensors(STUDENT, "numpy")), tokenizer, tokenizer.get_vocab_size())
        encoder = None
        if saved.config.student.encoder_share:
            encoder = EncoderModel(
                saved.content(STUDENT_ENCODER), Tokenizer.from_buffer(saved.content(ENCODER_TOKENIZER))
            )
        return cls(model, saved.config.student, saved.task, saved.config.base_model, encoder)

    def write(self, folder: Path, include_examples: bool) -> dict[str, Any]:
        """See `saved.writing.Writer`."""
        threshold = self.abstention_threshold()
        target = threshold and PrecisionTargetRecord(**asdict(threshold))
        (folder / STUDENT).write_bytes(save({name: np.ascontiguousarray(a) for name, a in self.model.arrays.items()}))
        (folder / STUDENT_TOKENIZER).write_text(self.model.tokenizer.to_str(), encoding="utf-8")
        if self.encoder:
            (folder / STUDENT_ENCODER).write_bytes(self.encoder.graph)
            (folder / ENCODER_TOKENIZER).write_text(self.encoder.tokenizer.to_str(), encoding="utf-8")
        changes: dict[str, Any] = {"precision_target": target}
        if not include_examples:
            changes |= {"exact_matches": {}, "trained_rows": []}
        return {
            "base_model": self.base_model,
            "task": bare_spec(self.task),
            "student": self._corrected_record().model_copy(update=changes),
        }

    def with_notes_from(self, teacher: Predictor) -> "StudentPredictor":
        """Keep, beside the tables, what only the teacher's examples show: their languages, and what has no content."""
        notes = {
            "non_answers": np.array([teacher.non_answers.value]),
            "languages": np.array(list(" ".join(teacher.languages.known).encode()), np.uint8),
        }
        model = LinearModel({**self.model.arrays, **notes}, self.model.tokenizer, self.model.vocabulary)
        other = StudentPredictor(model, self.record, self.task, self.base_model, self.encoder)
        other.progress = self.progress
        return other.with_calibration(self.calibration)

    def refit(self, task: Task) -> "StudentPredictor":
        """With other corrections, or another prior."""
        self.check_task(task)
        other = StudentPredictor(self.model, self.record, task, self.base_model, self.encoder)
        other.progress = self.progress
        other.languages = self.languages
        return other

    def check_task(self, task: Task) -> None:
        if new := [label for label in task.classes if label not in self.task.classes]:
            raise ValueError(
                f"A student cannot learn a new class ({format_list(new)}). Add it to the teacher, and distill."
            )

    def identity(self) -> dict[str, Any]:
        dense = self.model.arrays["dense"].tolist()
        return self.task.identity() | {"the model": digest_of(self._corrected_record().model_dump(), dense)}

    def score(self, texts: Sequence[Fields], details: bool = False) -> Scores:
        scores = self.model(texts, details)
        logits, limit, share = scores.logits, self.record.encoder_margin, self.record.encoder_share
        if self.encoder:
            margins = self._table(scores, Request()).margins
            if unsure := np.flatnonzero(margins < (np.inf if limit is None else limit)).tolist():
                logits[unsure] = (1 - share) * logits[unsure] + share * self.encoder([texts[row] for row in unsure])
        return scores._replace(logits=logits - self.record.log_prior)

    def score_by_passages(self, texts: Sequence[Fields], details: bool = False) -> Scores:
        split = np.array([self._is_split(text) for text in texts])
        parts = []
        for rows, by_passage in ((np.flatnonzero(split), True), (np.flatnonzero(~split), False)):
            if part := [texts[row] for row in rows.tolist()]:
                parts.append(super().score_by_passages(part, details) if by_passage else self.score(part, details))
        return Scores.join(parts, np.argsort(np.argsort(~split, kind="stable")))

    @cached_property
    def log_prior(self) -> np.ndarray:
        if self.task.kind.single_label and self.task.prior == "examples":
            sizes = dict(zip(self.task.classes, np.maximum(self.record.class_sizes, 1), strict=True))
            return np.log(np.array(stated_shares("examples", sizes)))
        return super().log_prior if self.task.prior else np.array(self.record.log_prior)

    def _corrected_record(self) -> StudentRecord:
        corrected = {"exact_matches": self._matches, "trained_rows": sorted(self.trained_rows)}
        return self.record.model_copy(update=corrected)

    def _is_split(self, text: Fields) -> bool:
        """Judging the sentences of one short line would cost ten times as much as scoring it."""
        assert self.passages is not None
        return any("\n" in value for value in text) or self.passages.splitter.is_long(text)


def match_key(text: Fields) -> str:
    return digest_of(text)[:ROW_DIGITS]


def bare_spec(task: Task) -> TaskSpec:
    """Of the user's wording, only the names of the classes, the fields and the columns."""
    template = default_template(task.template.fields, task.kind.answer_title)
    return TaskSpec(task.kind.name, "", template, {}, classes=task.classes, columns=task.spec.columns)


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
        """Save it, with no text in its files. An earlier student in the folder is replaced.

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
        """As for any `Model`."""
        return cast(StudentPredictor, super().predictor_)

    @property
    def agreement_(self) -> float:
        """The share of held-out texts on which it gave its teacher's answer."""
        return self.predictor_.record.agreement

    def fit_task(self, task: Task) -> Self:
        """As for any `Model`. Corrections change no table, so they keep the threshold."""
        earlier = self.predictor_
        self._predictor = earlier.refit(task)
        return self.set_calibration(earlier.calibration) if task.prior == earlier.task.prior else self

    def __repr__(self) -> str:
        record = self.predictor_.record
        kind = "fine-tuned" if record.encoder_share else "linear"
        return (
            f"A {kind} student from {record.teacher_answers:,} of the LM's answers. It agrees with the LM on "
            f"{record.agreement:.1%} of {record.held_out:,} held-out texts."
        )
