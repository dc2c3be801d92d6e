"""A student as a `Predictor`, and its files."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save
from scipy.special import expit
from tokenizers import Tokenizer

from batchicl.format.folder import ENCODER_TOKENIZER, STUDENT, STUDENT_ENCODER, STUDENT_TOKENIZER, Found
from batchicl.format.schema import ModelRecord, PromiseRecord, Settings, StudentRecord, TaskRecord, current_tables
from batchicl.prediction.abstention import AbstentionThreshold
from batchicl.prediction.calibration import CalibrationSet
from batchicl.prediction.passages import PassageSelector
from batchicl.prediction.predictions import Scores
from batchicl.prediction.predictor import Predictor
from batchicl.prediction.rules import ExactMatches
from batchicl.prediction.splitting import Splitter
from batchicl.student.encoder import EncoderModel
from batchicl.student.linear import LinearModel
from batchicl.task.inputs import listed
from batchicl.task.options import TaskOptions
from batchicl.task.prior import stated_shares
from batchicl.task.task import Task
from batchicl.task.template import Fields, default_template
from batchicl.utils.hashing import ROW_DIGITS, digest_of, row_digest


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
        self.model, self.base_model, self.label_threshold = model, base_model, record.label_threshold
        self.encoder = encoder
        self.record = record
        self._matches = record.exact_matches | dict(zip(map(match_key, task.texts), task.members, strict=True))
        self.passages = PassageSelector([], Splitter(tuple(record.usual_lengths)))
        self.exact_matches = ExactMatches(self._matches.items(), match_key)
        self.trained_rows = frozenset([*record.trained_rows, *map(row_digest, task.texts)])
        if promise := record.promise:
            # The threshold was set under the teacher's prior.
            threshold = AbstentionThreshold(**promise.model_dump()) if task.prior is None else None
            self.calibration = CalibrationSet(promise.precision, threshold=threshold)

    @classmethod
    def load(cls, found: Found) -> "StudentPredictor":
        saved = found.saved
        if not (saved and saved.config.student and saved.config.task):
            raise ValueError(f"{found.location} is not a student. Load it with AutoBatchICL, and call distill.")
        tokenizer = Tokenizer.from_buffer(saved.content(STUDENT_TOKENIZER))
        model = LinearModel(current_tables(saved.tensors(STUDENT, "numpy")), tokenizer, tokenizer.get_vocab_size())
        encoder = None
        if saved.config.student.encoder_share:
            encoder = EncoderModel(
                saved.content(STUDENT_ENCODER), Tokenizer.from_buffer(saved.content(ENCODER_TOKENIZER))
            )
        return cls(model, saved.config.student, task_of(saved.config.task), saved.config.base_model, encoder)

    def write(self, folder: Path, include_examples: bool) -> dict[str, Any]:
        """See `saved.writing.Writer`."""
        threshold = self.abstention_threshold()
        promise = threshold and PromiseRecord(**asdict(threshold))
        (folder / STUDENT).write_bytes(save({name: np.ascontiguousarray(a) for name, a in self.model.arrays.items()}))
        (folder / STUDENT_TOKENIZER).write_text(self.model.tokenizer.to_str(), encoding="utf-8")
        if self.encoder:
            (folder / STUDENT_ENCODER).write_bytes(self.encoder.graph)
            (folder / ENCODER_TOKENIZER).write_text(self.encoder.tokenizer.to_str(), encoding="utf-8")
        changes: dict[str, Any] = {"promise": promise}
        if not include_examples:
            changes |= {"exact_matches": {}, "trained_rows": []}
        return dict.fromkeys(["tokenizer", "encoder", "aggregator"]) | {
            "base_model": self.base_model,
            "settings": Settings(),
            "task": bare_record(self.task),
            "student": self._corrected_record().model_copy(update=changes),
        }

    def with_task(self, task: Task) -> "StudentPredictor":
        """With other corrections, or another prior."""
        self.check(task)
        other = StudentPredictor(self.model, self.record, task, self.base_model, self.encoder)
        other.progress = self.progress
        return other.with_calibration(self.calibration, other.trained_rows) if task.prior == self.task.prior else other

    def check(self, task: Task) -> None:
        if new := [label for label in task.classes if label not in self.task.classes]:
            raise ValueError(f"A student cannot learn a new class ({listed(new)}). Add it to the teacher, and distill.")

    def saved_labels(self, text: Fields) -> Any:
        return self.record.exact_matches.get(match_key(text))

    def identity(self) -> dict[str, Any]:
        dense = self.model.arrays["dense"].tolist()
        return self.task.identity() | {"the model": digest_of(self._corrected_record().model_dump(), dense)}

    def score(self, texts: Sequence[Fields], details: bool = False) -> Scores:
        outputs = self.model(texts)
        logits, share = outputs[:, :-1], self.record.encoder_share
        if self.encoder:
            logits = (1 - share) * logits + share * self.encoder(texts)
        return Scores(logits - self.record.log_prior, expit(outputs[:, -1]))

    def by_passages(self, texts: Sequence[Fields], score: Callable[[Sequence[Fields]], Scores]) -> Scores:
        logits, scope = np.empty((len(texts), len(self.task.classes))), np.empty(len(texts))
        split = np.array([self._is_split(text) for text in texts])
        for rows, by_passage in ((np.flatnonzero(split), True), (np.flatnonzero(~split), False)):
            if part := [texts[row] for row in rows.tolist()]:
                logits[rows], scope[rows], _ = super().by_passages(part, score) if by_passage else score(part)
        return Scores(logits, scope)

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


def bare_record(task: Task) -> TaskRecord:
    """Of the user's wording, only the names of the classes and of the fields."""
    return TaskRecord(
        kind=task.kind.name,
        instruction="",
        template=default_template(task.template.fields, task.kind.answer_title),
        list_labels=None,
        classes=list(task.classes),
        label_names=[],
        schema=None,
    )


def task_of(record: TaskRecord) -> Task:
    """Its classes are numbered in place of wordings and descriptions, which it has no use for."""
    names = {label: f"class {number}" for number, label in enumerate(record.classes)}
    kind: Any = record.kind
    return Task([], [], TaskOptions(kind, None, record.template, names, descriptions=names), new_classes=None)
